"""`draftline.generate`: generation as one stage of the caller's own Ray Data pipeline."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray

from draftline.actors.pool import await_pool, plan_pool
from draftline.actors.worker import Loader, Worker
from draftline.actors.worker_ledger import start_ledger
from draftline.actors.worker_rows import Row, RowEncoder
from draftline.configs import JobConfig
from draftline.console import say
from draftline.engine.arrow_records import as_records, record_values
from draftline.errors import RowError
from draftline.pipelines.execute import actor_pool
from draftline.pipelines.input.columns import (
    check_prompt_source,
    find_column,
    id_candidates,
    id_text,
    missing_column,
    prompt_candidates,
)
from draftline.pipelines.input.rows import RowReader, Source
from draftline.pipelines.output.parts import results_table
from draftline.pipelines.plan import choose, pin

_ROWS_PER_BLOCK = 128
_WAIT_FOR_ACTORS_S = 24 * 3600


def generate(dataset: "ray.data.Dataset", config: JobConfig, *, _loader: Loader | None = None) -> "ray.data.Dataset":
    """A lazy dataset with a job's output columns: one row for each candidate, or one error row, in no fixed order.

    `dataset` needs an id column, since ids key the randomness. `input.paths` and `output.path` are not used.
    """
    loader = _loader or Loader()
    columns = list(dataset.columns() or [])
    id_column = find_column(tuple(columns), id_candidates(config.input))
    if id_column is None:
        raise missing_column("generate needs an id column", columns, "add one named id, or set input.id_column")
    check_prompt_source(config.input, columns)
    source = Source("the dataset", "dataset", find_column(tuple(columns), prompt_candidates(config.input)), id_column)
    checkpoint = loader.checkpoint(config)
    RowEncoder(checkpoint, config.input)
    pool = plan_pool(config)
    if not pool.room:
        pool = await_pool(config)
    if pool.room >= pool.actors and ray.cluster_resources().get("CPU", 0) - pool.actors * pool.cpus < 1:
        pool = replace(pool, cpus=0)  # the pipeline's other stages would wait for ever for a CPU
    choice = choose(config, [], pool.hardware)
    say(f"Backend  {choice.backend}: {choice.reason}", *pool.describe())

    rows_per_block = config.output.rows_per_part or _ROWS_PER_BLOCK
    results = dataset.repartition(target_num_rows_per_block=rows_per_block)
    results.context.execution_no_progress_timeout_s = -1  # a slow model is not a stuck one
    if 1 < pool.actors <= pool.room:  # or the first to load would take every block of a small dataset
        results.context.wait_for_min_actors_s = _WAIT_FOR_ACTORS_S
    return results.map_batches(
        Generate,
        fn_constructor_args=(pin(config, checkpoint, choice), source, loader, start_ledger(pool.actors)),
        **actor_pool(pool, config, rows_per_block),
    )


class Generate:
    def __init__(self, config: JobConfig, source: Source, loader: Loader, ledger: Any) -> None:
        self._config, self._source = config, source
        self._rows = RowReader(config)
        self._worker = Worker(config, loader, ledger)

    def __call__(self, block: pa.Table) -> pa.Table:
        records = as_records(block)
        rows = [self._row(record or {}) for record in record_values(records)]
        # Ray keeps a task's id when it runs the task again.
        batch = f"{ray.get_runtime_context().get_task_id()}:{rows[0].id if rows else ''}"
        with self._worker.generating(batch, lambda: rows) as results:
            return results_table(results, records)

    def _row(self, record: dict[str, Any]) -> Row:
        row_id = id_text(record.get(self._source.id_column or ""))
        row = Row(row_id or "", f"row {row_id!r}" if row_id else "a row", self._config.decoding)
        if row_id is None:
            row.error = RowError("invalid_row", f"its {self._source.id_column} is empty")
        else:
            self._rows.fill(row, record, self._source)
        return row
