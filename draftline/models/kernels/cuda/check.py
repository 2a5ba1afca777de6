"""Compares a set of kernels with the portable ones on random operands. It also compiles them before the first step."""

from array import array

import numpy as np
import torch
from torch import Tensor

from draftline.errors import DraftlineError
from draftline.models.architecture import Architecture, AttentionSpec, DeltaNetSpec
from draftline.models.batch import Batch, Span, upload
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm
from draftline.models.kernels.portable import Kernels

# Of the largest value: a few roundings in that dtype, and far less than any misplaced key or lost state would cause.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Each sequence's (cached tokens, new tokens, drafts among them). Attention tiles these two steps differently.
_DECODE_STEP = ((0, 1, 0), (64, 1, 0), (95, 1, 0))
_MIXED_STEP = ((0, 5, 0), (31, 1, 0), (30, 70, 0), (62, 4, 3))


@torch.inference_mode()
def check_kernels(kernels: Kernels, architecture: Architecture) -> None:
    """Raises if they disagree on the architecture's shapes."""
    for step in (_DECODE_STEP, _MIXED_STEP):
        probe = _Probe(kernels, step)
        for mixer in architecture.mixers:
            if isinstance(mixer, AttentionSpec):
                probe.attention(mixer)
            else:
                probe.delta_net(mixer)


class _Probe:
    """One step, over shuffled pages and slots."""

    def __init__(self, kernels: Kernels, step: tuple[tuple[int, int, int], ...]) -> None:
        self._kernels = kernels
        self._reference = Kernels(kernels.device, kernels.dtype, kernels.page_size)
        self._random = np.random.default_rng(0)
        counts = [-(-(cached + new) // kernels.page_size) for cached, new, _ in step]
        self._pages = sum(counts)
        tables = np.split(self._random.permutation(self._pages), np.cumsum(counts)[:-1])
        spans = [
            Span([0] * new, cached, array("i", table), len(step) - index, drafts)
            for index, ((cached, new, drafts), table) in enumerate(zip(step, tables, strict=True))
        ]
        self._batch = Batch(spans, kernels.device)

    def attention(self, shape: AttentionSpec) -> None:
        kernels, batch = self._kernels, self._batch
        heads = shape.heads * (1 + shape.gated) + 2 * shape.kv_heads
        rotary = self._normal(self._pages * kernels.page_size, 2, 1)
        spec = AttentionOperands(shape, rotary, first_position=1)
        projected = self._normal(len(batch.owners), heads * shape.head_dim).to(kernels.dtype)
        kv = self._normal(self._pages, *kernels.page_shape(shape)).to(kernels.dtype)
        for span in batch.spans:  # the rest of a last page may hold anything
            kv[span.block_table[-1], :, :, (span.start + len(span.tokens) - 1) % kernels.page_size + 1 :] = torch.nan
        expected = self._reference.attention(projected, spec, kv.clone(), batch)
        _compare("attention", kernels.attention(projected, spec, kv, batch), expected)

    def delta_net(self, shape: DeltaNetSpec) -> None:
        kernels, batch, heads = self._kernels, self._batch, shape.value_heads
        spec = DeltaNetOperands(
            shape,
            conv=self._normal(shape.conv_kernel, shape.channels),
            decay_rate=self._normal(heads).exp() / 16,  # slow enough that the state from earlier steps matters
            decay_bias=self._normal(heads),
            norm=Norm(self._normal(shape.value_dim), 1e-6),
        )
        projected = self._normal(len(batch.owners), shape.channels + heads * (shape.value_dim + 2)).to(kernels.dtype)
        history = self._normal(len(batch.spans) + 1, shape.conv_kernel - 1, shape.channels)
        state = self._normal(len(batch.spans) + 1, heads, shape.key_dim, shape.value_dim)
        expected_state = state.clone()
        expected = self._reference.delta_net(projected, spec, history.clone(), expected_state, batch)
        _compare("the delta-net's output", kernels.delta_net(projected, spec, history, state, batch), expected)
        _compare("the delta-net's state", state, expected_state)

    def _normal(self, *shape: int) -> Tensor:
        return upload(self._random.standard_normal(shape, np.float32), self._kernels.device)


def _compare(what: str, actual: Tensor, expected: Tensor) -> None:
    error = float((actual.float() - expected.float()).abs().max() / expected.abs().max())
    if not error <= _TOLERANCES[expected.dtype]:  # NaN fails too
        raise DraftlineError(f"{what} differs from the reference by {error:.2g} of its largest value")
