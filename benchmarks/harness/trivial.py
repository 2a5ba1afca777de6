"""An engine that costs nothing but a fixed delay for each row, and the `draftline` command on it.

python benchmarks/harness/trivial.py FOLDER DELAY_S run ...
"""

import os
import sys
import time
import zlib
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from draftline import JobConfig, cli
from draftline.actors.model import Loader
from draftline.decoding.types import Candidate, Request, Result, Update
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver import ray_executor

ROOT = Path(__file__).resolve().parents[2]
ROWS_TO_BE_AT_WORK = 8
LOGPROBS = [-0.5] * 16


def share_the_tests() -> None:
    """Lets this process, and any Ray that it starts, import the tests' models."""
    sys.path.append(str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))


def byte_model(folder: Path) -> str:
    from tests.pipelines.engines import write_model

    return write_model(folder)


def tokens_for(row_id: str, index: int, prompt: list[int]) -> list[int]:
    first = zlib.crc32(f"{row_id} {index} {prompt}".encode()) % 40_000
    return list(range(first, first + len(LOGPROBS)))


class TrivialEngine:
    """It stands still while `folder` holds a file `hold`, and drops its delay once there is one named `hurry`.

    Files there also name the processes that have loaded it, and those that are at work.
    """

    kernel_path, context_length = "trivial", 256

    def __init__(self, folder: Path, delay_s: float) -> None:
        self.folder, self.delay_s = folder, delay_s
        self.waiting: deque[Request] = deque()
        self.free_at = 0.0
        self.answered = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def add(self, request: Request) -> None:
        if not self.waiting:  # time spent with nothing to do is lost
            self.free_at = time.monotonic()
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        self.waiting.remove(request)

    def step(self) -> list[Update]:
        due = len(self.waiting)
        if self.delay_s and not (self.folder / "hurry").exists():
            time.sleep(max(self.delay_s, 0.05))
            if (self.folder / "hold").exists():
                self.free_at = time.monotonic()
            due = min(due, int((time.monotonic() - self.free_at) / self.delay_s))
            self.free_at += due * self.delay_s
        requests = [self.waiting.popleft() for _ in range(due)]
        if self.answered < ROWS_TO_BE_AT_WORK <= self.answered + due:
            (self.folder / f"at-work-{os.getpid()}").touch()
        self.answered += due
        return [Update(request, result=self.answer(request)) for request in requests]

    def answer(self, request: Request) -> Result:
        def candidate(index: int) -> Candidate:
            prompt = request.prompt_token_ids
            tokens = tokens_for(request.id, index, prompt)
            return Candidate(request.id, index, "An answer.", tokens, LOGPROBS, LOGPROBS, -8.0, -0.5, "length", prompt)

        return Result(request.id, [candidate(index) for index in request.sample_indices])

    def stats(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        self.waiting.clear()


@dataclass(frozen=True)
class TrivialLoader(Loader):
    folder: Path
    delay_s: float

    def checkpoint(self, config: JobConfig) -> Checkpoint:
        """A model with no tokenizer reads bytes, which spares each process the import of transformers."""
        from tests.pipelines.engines import ByteCheckpoint

        checkpoint = super().checkpoint(config)
        return checkpoint if (checkpoint.folder / "tokenizer.json").exists() else ByteCheckpoint.open(config.model)

    def engine(self, config: JobConfig) -> TrivialEngine:
        (self.folder / f"loaded-{os.getpid()}").touch()
        return TrivialEngine(self.folder, self.delay_s)


def command(folder: Path, delay_s: float = 0) -> list[str]:
    """What stands for `draftline` on a command line."""
    return [sys.executable, __file__, str(folder), str(delay_s)]


if __name__ == "__main__":
    share_the_tests()
    ray_executor.RayExecutor = partial(
        ray_executor.RayExecutor, loader=TrivialLoader(Path(sys.argv.pop(1)), float(sys.argv.pop(1)))
    )
    cli.main()
