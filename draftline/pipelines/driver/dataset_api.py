"""`draftline.generate`: generation as one stage of the caller's own Ray Data pipeline."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import ray
import ray.data

from draftline.actors.model import Batch, Loader, Model
from draftline.actors.pool import await_pool, plan_pool
from draftline.actors.remote_ledger import RemoteLedger
from draftline.configs import InputConfig
from draftline.console import say
from draftline.engine.table import results_table
from draftline.errors import RefusedError, invalid_row
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.executors import calls_to_fill
from draftline.pipelines.driver.ray_executor import actor_pool
from draftline.pipelines.generation.images import read_images
from draftline.pipelines.generation.samples import Samples
from draftline.pipelines.input.columns import check_prompt_source
from draftline.pipelines.input.images import JobImages
from draftline.pipelines.input.source import SourceFile
from draftline.pipelines.steps.generate import Generate
from draftline.prompts.arrow_records import as_records, record_values
from draftline.prompts.columns import find_column, id_candidates, id_text, missing_column, prompt_candidates
from draftline.prompts.layouts import ends_with_assistant, final_assistant_refusal
from draftline.prompts.rows import Row

_REPEATS_IDS = "draftline_repeats_ids"  # a dataset hands its context on to those made from it
_UNIQUE_ID = "_draftline_id"
_ROWS_PER_BLOCK = 128
_WAIT_FOR_ACTORS_S = 24 * 3600


def generate(dataset: "ray.data.Dataset", config: JobConfig) -> "ray.data.Dataset":
    """A lazy dataset with a job's output columns: one row for each candidate, or one error row, in no fixed order.

    `dataset` needs an id column, since ids key the randomness. Where it holds several candidates of one row, as an
    earlier `generate` may give, their ids become `<id>/<index>`. `input.paths` and `output.path` are not used.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise RefusedError(
            f"generate takes a Ray Dataset, not a {type(dataset).__name__}; make one with ray.data.from_items or "
            "from_pandas, or use draftline.LLM, whose generate takes lists and frames"
        )
    if config.steps:
        raise RefusedError("generate is a single stage; run a recipe's steps with run_job, or call it once for each")
    return generate_with(Loader(), dataset, config)


def generate_with(loader: Loader, dataset: "ray.data.Dataset", config: JobConfig) -> "ray.data.Dataset":
    dated = config.input.model_copy(update={"date": config.input.date or datetime.now(UTC).date()})
    [step] = config.model_copy(update={"input": dated}).build_steps()
    assert isinstance(step, Generate)
    # Asking for columns that Ray does not know yet would run the earlier stages. The actors check each block too.
    columns = dataset.columns(fetch_if_missing=False)
    if columns:
        _as_file(columns, config.input)
    may_repeat = _are_results(columns) if columns else dataset.context.get_config(_REPEATS_IDS, False)
    if may_repeat and config.input.id_column in (None, "id"):
        dataset = dataset.sort("id").map_batches(_with_unique_ids, batch_size=None, batch_format="pyarrow")
    step.check(loader)
    step.image_columns(columns or [])
    images = JobImages.of(config.input)
    pool = plan_pool(step.settings)
    if not pool.room:
        pool = await_pool(step.settings)
    if pool.room >= pool.actors and ray.cluster_resources().get("CPU", 0) - pool.actors * pool.cpus < 1:
        pool = replace(pool, cpus=0)  # the pipeline's other stages would wait for ever for a CPU
    step.resolve(pool.hardware, [], loader)
    say(*step.describe(), pool.describe(), *(f"warning: {text}" for text in pool.warnings))

    rows_per_block = config.output.rows_per_part or _ROWS_PER_BLOCK
    results = dataset.repartition(target_num_rows_per_block=rows_per_block)
    results.context.execution_no_progress_timeout_s = -1  # a slow model is not a stuck one
    results.context.set_config(_REPEATS_IDS, config.decoding.n > 1 or config.decoding.strategy == "score")
    if 1 < pool.actors <= pool.room:  # or the first to load would take every block of a small dataset
        results.context.wait_for_min_actors_s = _WAIT_FOR_ACTORS_S
    return results.map_batches(
        GenerateActor,
        fn_constructor_args=(step, loader, RemoteLedger(pool.actors), images),
        batch_size=rows_per_block,
        **actor_pool(pool, calls_to_fill(config, rows_per_block)),
    )


class GenerateActor:
    def __init__(self, step: Generate, loader: Loader, ledger: RemoteLedger, images: JobImages) -> None:
        self._images = images.reader("")
        self._step, self._model = step, Model(step.settings, loader, ledger.join())

    def __call__(self, block: pa.Table) -> pa.Table:
        file = _as_file(block.column_names, self._step.settings.input)
        ids = [id_text(value) for value in block[file.id_column].to_pylist()]
        if _UNIQUE_ID in block.column_names:
            ids = [unique or own for unique, own in zip(block[_UNIQUE_ID].to_pylist(), ids, strict=True)]
            block = block.drop_columns(_UNIQUE_ID)
        elif file.id_column == "id" and _are_results(block.column_names):
            # Nothing foretold repeats, as when a row set its own `n`. Only a later candidate is sure to be one.
            ids = [
                f"{own}/{at}" if own and at else own for own, at in zip(ids, block["index"].to_pylist(), strict=True)
            ]
        records = as_records(block)
        rows = [
            self._row(row_id, record or {}, file) for row_id, record in zip(ids, record_values(records), strict=True)
        ]
        read_images(rows, [self._images] * len(rows))
        answered = sum(ends_with_assistant(row.prompt) for row in rows)
        if answered and self._step.settings.input.final_assistant is None:
            raise final_assistant_refusal(answered)
        samples = Samples(rows, self._step.encoder(self._model.source))
        # Ray keeps a task's id when it runs the task again.
        name = f"{ray.get_runtime_context().get_task_id()}:{rows[0].id if rows else ''}"
        samples.add(self._model.generate(name, lambda: Batch(samples.requests(), block.nbytes)))
        return results_table(samples.results(range(len(rows))), records)

    def _row(self, row_id: str | None, record: dict[str, Any], file: SourceFile) -> Row:
        if row_id is None:
            return Row("", "a row", self._step.settings.decoding, error=invalid_row(f"its {file.id_column} is empty"))
        return self._step.prompting.row(row_id, f"row {row_id!r}", record, file, self._step.image_columns(list(record)))


def _as_file(columns: list[str], config: InputConfig) -> SourceFile:
    id_column = find_column(tuple(columns), id_candidates(config))
    if id_column is None:
        raise missing_column("generate needs an id column", columns, "add one named id, or set input.id_column")
    check_prompt_source(config, columns)
    return SourceFile("the dataset", "dataset", find_column(tuple(columns), prompt_candidates(config)), id_column)


def _are_results(columns: list[str]) -> bool:
    return {"id", "index", "finish_reason"} <= set(columns)


def _with_unique_ids(block: pa.Table) -> pa.Table:
    """Adds `id/index` for each id that repeats. Sorting has put all the rows of one id in one block."""
    if "index" not in block.column_names:
        return block
    ids = [id_text(value) for value in block["id"].to_pylist()]
    counts = Counter(ids)
    unique = [
        f"{own}/{index}" if own and counts[own] > 1 else None
        for own, index in zip(ids, block["index"].to_pylist(), strict=True)
    ]
    return block.append_column(_UNIQUE_ID, pa.array(unique, pa.string()))
