"""Jobs with no Ray: the driver and the part writer are the real ones, and a loop stands in for the pool."""

import contextlib
from types import SimpleNamespace

import pyarrow as pa

from draftline.decoding.types import Result
from draftline.engine.backends import Hardware
from draftline.errors import DraftlineError, RowError
from draftline.pipelines import part_writer
from draftline.pipelines.driver import run as job
from draftline.prompts.rows import RowEncoder


class InlineWorker:
    def __init__(self, config, loader, ledger):
        self._engine, self._encoder = loader.engine(config), RowEncoder(loader.checkpoint(config), config.input)

    @contextlib.contextmanager
    def generating(self, batch, read_rows, span=None):
        rows = read_rows()
        encoded, results = [self._encoder.encode(row) for row in rows], {}
        for row, request in zip(rows, encoded, strict=True):
            try:
                if not isinstance(request, Result):
                    self._engine.add(request)
            except RowError as error:
                results[request] = row.failed(error.code, error.message)
        while self._engine.busy:
            results |= {update.request: update.result for update in self._engine.step() if update.result}
        yield [each if isinstance(each, Result) else self._encoder.finish(each, results[each]) for each in encoded]


@contextlib.contextmanager
def _running(units, config, tasks, pool, *, retry, loader, ledger):
    writer = part_writer.PartWriter(config, tasks, retry, loader, ledger)

    def outcome(unit):
        said = part_writer.Outcome.model_validate_json(writer(pa.Table.from_pylist([unit._asdict()]))[0][0].as_py())
        if said.failure:
            raise DraftlineError(said.failure)
        return said

    yield map(outcome, units)


def run_inline(monkeypatch):
    pool = SimpleNamespace(actors=1, gpus=0, hardware=Hardware(gpu=False), describe=str, warnings=())
    monkeypatch.setattr(part_writer, "Worker", InlineWorker)
    for name, stand_in in {
        "running": _running,
        "ray_session": contextlib.nullcontext,
        "await_pool": lambda config: pool,
        "start_ledger": lambda actors: None,
        "ray": SimpleNamespace(kill=lambda actor: None),
        "JobProgress": lambda *_, **__: contextlib.nullcontext(SimpleNamespace(stored=0)),
    }.items():
        monkeypatch.setattr(job, name, stand_in)
