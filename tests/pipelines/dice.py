"""An engine that costs nothing, and whose replies depend on all that a model's would."""

import os
import zlib
from dataclasses import dataclass

from draftline.decoding.types import Candidate, Result, Update
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint
from tests.pipelines.engines import Trivial


def roll(seed, row_id, index, prompt_token_ids):
    """A sample's whole length, 1 to 8 tokens, and the digit that it repeats."""
    key = zlib.crc32(f"{seed} {row_id} {index} {sum(prompt_token_ids)}".encode())
    return 1 + key % 8, key // 8 % 10


def dice_result(request):
    decoding, prompt = request.decoding, request.prompt_token_ids

    def candidate(index, tokens, text, reason, digit):
        logprobs = [-(1 + digit) / 4] * len(tokens)
        return Candidate(request.id, index, text, tokens, logprobs, None, sum(logprobs), logprobs[0], reason, prompt)

    def sample(index):
        length, digit = roll(decoding.seed, request.id, index, prompt)
        kept = min(length, decoding.max_tokens)
        return candidate(index, [digit] * kept, str(digit) * kept, "stop" if kept == length else "length", digit)

    def score(index, tokens):
        return candidate(index, tokens, "", "scored", roll(0, request.id, index, prompt)[1])

    if decoding.strategy == "score":
        return Result(request.id, [score(*each) for each in enumerate(request.continuations or [prompt[1:]])])
    return Result(request.id, [sample(index) for index in request.sample_indices])


@dataclass(frozen=True)
class Dice(Trivial):
    """Logs each candidate that it draws. A row whose id starts with `flaky` fails until the file `fixed` exists."""

    def checkpoint(self, config):
        return Checkpoint.open(config.model)

    def engine(self, config):
        self.log("loads", os.getpid())
        return DiceEngine(self)


class DiceEngine:
    kernel_path, context_length, reproducible = "dice", 0, True

    def __init__(self, loader=None):
        self._loader, self._waiting = loader, []

    def add(self, request):
        if self._loader:
            if request.id.startswith("flaky") and not self._loader.signalled("fixed"):
                raise RowError("flaky", "not yet")
            self._loader.log("drawn", [request.id, list(request.sample_indices)])
        self._waiting.append(request)

    def step(self):
        requests, self._waiting = self._waiting, []
        return [Update(request, result=dice_result(request)) for request in requests]

    def cancel(self, request):
        self._waiting.remove(request)

    @property
    def busy(self):
        return bool(self._waiting)

    def stats(self):
        return {}

    def close(self):
        pass
