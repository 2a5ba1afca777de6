"""An engine that costs nothing but a fixed delay for each row, and the `draftline` command on it.

python benchmarks/harness/trivial.py FOLDER DELAY_S run ...
"""

import contextlib
import json
import os
import sys
import time
import zlib
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE

from draftline import cli
from draftline.actors.model import Loader
from draftline.configs import Settings
from draftline.decoding.types import Candidate, Request, Result, Update
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver import ray_executor

ROWS_TO_BE_AT_WORK = 8
LOGPROBS = [-0.5] * 16
SLOWDOWN = 4


class ByteTokenizer:
    chat_template = bos_token_id = None
    backend_tokenizer = Tokenizer(BPE())  # it has no marker of reasoning or of calls

    def encode(self, text: str, **options: object) -> list[int]:
        return list(text.encode())


class ByteCheckpoint(Checkpoint):
    tokenizer = ByteTokenizer()


def byte_model(folder: Path, context: int = 256) -> str:
    """Writes the least that passes for a checkpoint: no weights and no tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return str(folder)


def cost_of(row_id: str) -> float:
    """A row whose id ends in `*3` takes three times the delay."""
    return float(row_id.partition("*")[2] or 1)


def tokens_for(row_id: str, index: int, prompt: list[int]) -> list[int]:
    first = zlib.crc32(f"{row_id} {index} {prompt}".encode()) % 40_000
    return list(range(first, first + len(LOGPROBS)))


class TrivialEngine:
    """It stands still while `folder` holds a file `hold`, and drops its delay once there is one named `hurry`.

    Files there also name the processes that have loaded it, and those that are at work. If there is one named
    `one-is-slow`, the first engine to load takes it, and is `SLOWDOWN` times slower than the others.
    """

    kernel_path, context_length, reproducible = "trivial", 256, True

    def __init__(self, folder: Path, delay_s: float) -> None:
        self.folder, self.delay_s = folder, delay_s
        self.waiting: deque[Request] = deque()
        self.free_at = 0.0
        self.answered = 0
        with contextlib.suppress(FileNotFoundError):
            (folder / "one-is-slow").unlink()
            self.delay_s *= SLOWDOWN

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
        due = self.count_due() if self.delay_s and not (self.folder / "hurry").exists() else len(self.waiting)
        requests = [self.waiting.popleft() for _ in range(due)]
        if self.answered < ROWS_TO_BE_AT_WORK <= self.answered + due:
            (self.folder / f"at-work-{os.getpid()}").touch()
        self.answered += due
        return [Update(request, result=self.answer(request)) for request in requests]

    def count_due(self) -> int:
        """Waits a little. Returns how many rows have then had their time, one after the other."""
        time.sleep(0.05)
        if (self.folder / "hold").exists():
            self.free_at = time.monotonic()
        for due, request in enumerate(self.waiting):
            if (ends := self.free_at + self.delay_s * cost_of(request.id)) > time.monotonic():
                return due
            self.free_at = ends
        return len(self.waiting)

    def answer(self, request: Request) -> Result:
        def candidate(index: int) -> Candidate:
            prompt = request.prompt_token_ids
            tokens = tokens_for(request.id, index, prompt)
            return Candidate(request.id, index, "An answer.", tokens, LOGPROBS, LOGPROBS, -8.0, -0.5, "stop", prompt)

        return Result(request.id, [candidate(index) for index in request.sample_indices])

    def stats(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        self.waiting.clear()


@dataclass(frozen=True)
class TrivialLoader(Loader):
    folder: Path
    delay_s: float

    def checkpoint(self, settings: Settings) -> Checkpoint:
        """A model with no tokenizer reads bytes, which spares each process the import of transformers."""
        checkpoint = super().checkpoint(settings)
        return checkpoint if (checkpoint.folder / "tokenizer.json").exists() else ByteCheckpoint.open(settings.model)

    def engine(self, settings: Settings) -> TrivialEngine:
        (self.folder / f"loaded-{os.getpid()}").touch()
        return TrivialEngine(self.folder, self.delay_s)


def command(folder: Path, delay_s: float = 0) -> list[str]:
    """What stands for `draftline` on a command line."""
    return [sys.executable, __file__, str(folder), str(delay_s)]


if __name__ == "__main__":
    ray_executor.RayExecutor = partial(
        ray_executor.RayExecutor, loader=TrivialLoader(Path(sys.argv.pop(1)), float(sys.argv.pop(1)))
    )
    cli.main()
