"""Compares the Triton kernels with the portable ones, on random operands for each of a model's layer specs."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftline.devices import upload
from draftline.errors import DraftlineError
from draftline.models.architecture import Architecture, AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec
from draftline.models.batch import Batch, Span
from draftline.models.kernels.cuda import attention, products
from draftline.models.kernels.cuda.kernels import TritonKernels
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands
from draftline.models.kernels.portable import Kernels

# Of the largest value: a few roundings in that dtype, and far less than any misplaced key or lost state would cause.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_INT8_TOLERANCE = 5e-2  # an input that differs in its last bit can round to the next integer
_WINDOW = 40  # so that it hides something from the short sequences below
_WIDTH = 80  # of the matrices: a product's sizes are not compiled into its kernel


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Turns off TF32, which a program may have turned on: its 10 bits would make the reference the one that errs."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@torch.inference_mode()
@ieee_float32()
def check_kernels(kernels: TritonKernels, architecture: Architecture) -> None:
    """Raises if they disagree."""
    layers = architecture.layers
    # Each sequence's (cached tokens, new tokens, drafts among them). The first step's keys are split among programs.
    for step in (((0, 1, 0), (attention.SPLIT + 30, 1, 0)), ((0, 5, 0), (31, 1, 0), (30, 20, 0), (58, 4, 3))):
        probe = _Probe(kernels, step, architecture.norm_eps)
        for mixer in architecture.mixers:
            if isinstance(mixer, AttentionSpec):
                probe.attention(mixer)
            else:
                probe.delta_net(mixer)
    probe.residual(architecture.hidden_size, layers[0].residual_scale)
    for part in dict.fromkeys(part for layer in layers for part in layer.feed_forward):
        if isinstance(part, MlpSpec):
            probe.mlp(part)
        else:
            probe.experts(part)


@torch.inference_mode()
def check_tiles(kernels: TritonKernels) -> bool:
    """Whether a product has the same bits in every tile, which no compiler promises."""
    random = np.random.default_rng(0)
    x, weight = (upload(random.standard_normal((128, 512), np.float32), kernels.device) for _ in range(2))
    x, weight = x.to(kernels.dtype), weight.to(kernels.dtype)
    # The results are kept in float32, where a different order of sums shows more often.
    first, *others = (
        products.multiply(x, weight, None, torch.zeros((128, 128), device=kernels.device), [tile])
        for tile in kernels.tiles
    )
    return all(torch.equal(first, other) for other in others)


class _Probe:
    """One step, over shuffled pages and slots."""

    def __init__(self, kernels: Kernels, step: tuple[tuple[int, int, int], ...], eps: float) -> None:
        self._kernels, self._eps = kernels, eps
        self._reference = Kernels(kernels.device, kernels.dtype, kernels.page_size, kernels.int8)
        self._random = np.random.default_rng(0)
        counts = [-(-(cached + new) // kernels.page_size) for cached, new, _ in step]
        self._pages = sum(counts)
        tables = np.split(self._random.permutation(self._pages), np.cumsum(counts)[:-1])
        spans = [
            Span([0] * new, cached, array("i", table), len(step) - index, drafts)
            for index, ((cached, new, drafts), table) in enumerate(zip(step, tables, strict=True))
        ]
        self._batch = Batch(spans, kernels.device)

    def attention(self, spec: AttentionSpec) -> None:
        kernels, batch, page_size = self._kernels, self._batch, self._kernels.page_size
        # Scores of about 1, whatever the scale: with large ones, rounding alone would choose between keys.
        spread = (spec.scale * spec.head_dim**0.5) ** -0.5
        layer = AttentionOperands(
            replace(spec, window=spec.window and min(spec.window, _WINDOW)),
            upload(spec.rope.table(self._pages * page_size).numpy(), kernels.device),
            query_norm=self._norm(spec.head_dim, spread) if spec.head_norms else None,
            key_norm=self._norm(spec.head_dim, spread) if spec.head_norms else None,
            value_norm=self._norm(spec.head_dim) if spec.value_norm else None,
            first_position=1,
        )
        projected = self._rows((spec.heads * (1 + spec.gated) + 2 * spec.kv_heads) * spec.head_dim) * spread
        kv = (self._normal(self._pages, *kernels.page_shape(spec)) * spread).to(kernels.dtype)
        for span in batch.spans:  # the rest of a last page may hold anything
            kv[span.block_table[-1], :, :, (span.start + len(span.tokens) - 1) % page_size + 1 :] = torch.nan
        self._compare("attention", lambda own: [own.attention(projected, layer, kv.clone(), batch)])

    def delta_net(self, spec: DeltaNetSpec) -> None:
        heads, slots = spec.value_heads, len(self._batch.spans) + 1
        layer = DeltaNetOperands(
            spec,
            conv=self._normal(spec.conv_kernel, spec.channels),
            decay_rate=self._normal(heads).exp() / 16,  # slow enough that the state from earlier steps matters
            decay_bias=self._normal(heads),
            norm=self._norm(spec.value_dim),
        )
        projected = self._rows(spec.projected_width)
        history = self._normal(slots, spec.conv_kernel - 1, spec.channels)
        state = self._normal(slots, heads, spec.key_dim, spec.value_dim)

        def run(own: Kernels) -> list[Tensor]:
            stored = [history.clone(), state.clone()]
            return [own.delta_net(projected, layer, stored[0], stored[1], self._batch), *stored]

        self._compare("the delta-net", run)

    def residual(self, width: int, scale: float) -> None:
        x, gate, norm = self._rows(width), self._rows(1), self._norm(width)

        def run(own: Kernels) -> list[Tensor]:
            total = own.rms_norm(x, norm)
            own.add(total, x, norm=norm, scale=scale, gate=gate)
            return [total]

        self._compare("the norm", run)

    def mlp(self, spec: MlpSpec) -> None:
        x, norm = self._rows(_WIDTH), self._norm(_WIDTH)
        gate_up, down, bias = self._weight(2 * _WIDTH), self._weight(_WIDTH), self._normal(2 * _WIDTH)

        def run(own: Kernels) -> list[Tensor]:
            inner = own.pack(gate_up, bias)(x, norm=norm)
            return [own.pack(down)(inner, activation=spec.activation, residual=x.clone())]

        self._compare("the MLP", run, int8=self._kernels.int8)

    def experts(self, spec: ExpertsSpec) -> None:
        x, logits, norm = self._rows(_WIDTH), self._rows(spec.count), self._norm(_WIDTH)
        router = RouterOperands(spec.top_k, spec.renormalise, self._normal(spec.count))
        gate_up, down = ([self._weight(outputs) for _ in range(spec.count)] for outputs in (2 * _WIDTH, _WIDTH))

        def run(own: Kernels) -> list[Tensor]:
            routing = own.route(logits, router)
            inner = own.pack_experts(gate_up, spec.count).project_tokens(x, routing, norm)
            outputs = own.pack_experts(down, spec.count).project_rows(inner, routing, spec.activation)
            return [own.combine(outputs, routing)]

        self._compare("the experts' sum", run, int8=self._kernels.int8)

    def _compare(self, what: str, run: Callable[[Kernels], list[Tensor]], int8: bool = False) -> None:
        for actual, expected in zip(run(self._kernels), run(self._reference), strict=True):
            error = float((actual.float() - expected.float()).abs().max() / expected.abs().max())
            if not error <= (_INT8_TOLERANCE if int8 else _TOLERANCES[expected.dtype]):  # NaN fails too
                raise DraftlineError(f"{what} differs from the reference by {error:.2g} of its largest value")

    def _normal(self, *shape: int) -> Tensor:
        return upload(self._random.standard_normal(shape, np.float32), self._kernels.device)

    def _rows(self, width: int) -> Tensor:
        return self._normal(len(self._batch.owners), width).to(self._kernels.dtype)

    def _weight(self, outputs: int) -> Tensor:
        return self._normal(outputs, _WIDTH) * _WIDTH**-0.5

    def _norm(self, width: int, size: float = 1.0) -> Norm:
        return Norm((1 + self._normal(width) / 4) * size, self._eps)
