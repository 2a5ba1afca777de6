"""The backbone's hidden states for each example: computed once, and kept on disk so that memory stays bounded."""

from array import array
from collections import Counter
from typing import IO, NamedTuple

import torch
from torch import Tensor

from draftline.models.decoder import Decoder
from draftline.models.runner import ModelRunner

MAX_CONTEXT_TOKENS = 8192
"""A piece sees this much of what came before it. A head drafts badly at lengths that it has not been trained on."""
PIECE_TOKENS = 512
"""A longer output is trained on in pieces, which bounds a step's memory."""
_CHUNK_TOKENS = 512


class Example(NamedTuple):
    id: str
    prompt: list[int]
    output: list[int]


class Features(NamedTuple):
    """A piece of an example's output, after its context."""

    tokens: Tensor  # [n + 1]
    hidden: Tensor  # [n, hidden], float32: of each token but the last
    outputs: int
    """How many of the last tokens are to be drafted."""


class _Piece(NamedTuple):
    tokens_offset: int
    hidden_offset: int
    length: int
    outputs: int


class FeatureStore:
    def __init__(self, decoder: Decoder, file: IO[bytes]) -> None:
        self.output_counts: Counter[int] = Counter()
        self._decoder, self._file = decoder, file
        self._row_bytes = 2 * decoder.architecture.hidden_size
        self._pieces: list[_Piece] = []

    def add(self, example: Example) -> range:
        """Store an example, and give its pieces' numbers."""
        tokens = example.prompt + example.output
        first_draft = len(example.prompt) + 1  # the first generated token comes from the prompt's own pass
        unseen = max(first_draft - MAX_CONTEXT_TOKENS, 0)
        tokens_offset = self._file.seek(0, 2) - 4 * unseen  # where token 0 would lie
        self._file.write(array("i", tokens[unseen:]).tobytes())
        hidden_offset = self._file.tell() - self._row_bytes * unseen
        self._file.write(self._hidden_states(tokens[:-1])[unseen:].numpy().tobytes())
        self.output_counts.update(example.output)
        first_piece = len(self._pieces)
        for start in range(first_draft, len(tokens), PIECE_TOKENS):
            first, end = max(start - MAX_CONTEXT_TOKENS, 0), min(start + PIECE_TOKENS, len(tokens))
            offsets = tokens_offset + 4 * first, hidden_offset + self._row_bytes * first
            self._pieces.append(_Piece(*offsets, length=end - first - 1, outputs=end - start))
        return range(first_piece, len(self._pieces))

    def __getitem__(self, index: int) -> Features:
        piece, device = self._pieces[index], self._decoder.kernels.device
        tokens = self._read(piece.tokens_offset, piece.length + 1, torch.int32)
        hidden = self._read(piece.hidden_offset, piece.length * self._row_bytes // 2, torch.float16)
        return Features(tokens.to(device).long(), hidden.view(piece.length, -1).to(device).float(), piece.outputs)

    def _read(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        self._file.seek(offset)
        return torch.frombuffer(bytearray(self._file.read(count * dtype.itemsize)), dtype=dtype)

    def _hidden_states(self, tokens: list[int]) -> Tensor:
        runner = ModelRunner.for_one_sequence(self._decoder, len(tokens))
        starts = range(0, len(tokens), _CHUNK_TOKENS)
        spans = [runner.own_span(tokens[start : start + _CHUNK_TOKENS], start) for start in starts]
        return torch.cat([runner.forward([span]).hidden.to("cpu", torch.float16) for span in spans])
