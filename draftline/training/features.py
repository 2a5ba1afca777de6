"""The backbone's hidden states for each example: computed once, and kept on disk so that memory stays bounded."""

from array import array
from collections import Counter
from typing import IO, NamedTuple

import torch
from torch import Tensor

from draftline.models.decoder import Decoder
from draftline.models.runner import ModelRunner

MAX_EXAMPLE_TOKENS = 1024
"""Of a longer example, the head trains on the end."""
_CHUNK_TOKENS = 512


class Example(NamedTuple):
    id: str
    prompt: list[int]
    output: list[int]


class Features(NamedTuple):
    tokens: Tensor  # [n]
    hidden: Tensor  # [n, hidden], float32
    outputs: int
    """How many of the last tokens were generated."""


class FeatureStore:
    def __init__(self, decoder: Decoder, file: IO[bytes]) -> None:
        self.lengths: list[int] = []
        self.output_counts: Counter[int] = Counter()
        self._decoder, self._file = decoder, file
        self._entries: list[tuple[int, int]] = []  # place in the file, outputs

    def add(self, example: Example) -> None:
        tokens = example.prompt + example.output[:-1]  # nothing is drafted after the last token
        hidden = self._hidden_states(tokens)[-MAX_EXAMPLE_TOKENS:]
        self._entries.append((self._file.seek(0, 2), min(len(example.output), len(hidden)) - 1))
        self._file.write(array("i", tokens[-len(hidden) :]).tobytes() + hidden.numpy().tobytes())
        self.lengths.append(len(hidden))
        self.output_counts.update(example.output)

    def __getitem__(self, index: int) -> Features:
        (place, outputs), length = self._entries[index], self.lengths[index]
        device, width = self._decoder.kernels.device, self._decoder.architecture.hidden_size
        self._file.seek(place)
        data = bytearray(self._file.read(length * (4 + 2 * width)))
        tokens = torch.frombuffer(data, dtype=torch.int32, count=length)
        hidden = torch.frombuffer(data, dtype=torch.float16, offset=4 * length).view(length, width)
        return Features(tokens.to(device), hidden.to(device, torch.float32), outputs)

    def _hidden_states(self, tokens: list[int]) -> Tensor:
        runner = ModelRunner.for_one_sequence(self._decoder, len(tokens))
        starts = range(0, len(tokens), _CHUNK_TOKENS)
        spans = [runner.own_span(tokens[start : start + _CHUNK_TOKENS], start) for start in starts]
        return torch.cat([runner.forward([span]).hidden.to("cpu", torch.float16) for span in spans])
