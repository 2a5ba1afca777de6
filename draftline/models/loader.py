"""Turning a checkpoint's tensors into kernel operands."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftline.models.architecture import Architecture, ExpertsSpec
from draftline.models.kernels import Kernels
from draftline.models.kernels.matrices import ExpertMatrices, Matrix
from draftline.models.kernels.operands import Norm
from draftline.models.rope import Rope
from draftline.models.weights import Weights


@dataclass(frozen=True)
class WeightLoader:
    weights: Weights
    architecture: Architecture
    kernels: Kernels
    max_length: int
    exact: bool = False
    """Whether to leave every matrix unquantised."""
    _rotary_tables: dict[Rope, Tensor] = field(default_factory=dict)

    def rotary(self, rope: Rope) -> Tensor:
        if rope not in self._rotary_tables:
            self._rotary_tables[rope] = rope.table(self.max_length).to(self.kernels.device)
        return self._rotary_tables[rope]

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.floats(f"{name}.weight", width or self.architecture.hidden_size)
        return Norm(weight + self.architecture.norm_offset, self.architecture.norm_eps)

    def optional_norm(self, prefix: str, name: str | None) -> Norm | None:
        return None if name is None else self.norm(f"{prefix}.{name}")

    def matrix(
        self,
        *projections: tuple[str, int],
        inputs: int,
        bias: bool = False,
        order: Tensor | None = None,
        exact: bool = False,
    ) -> Matrix:
        """Fuse projections of one input, given by name and width, and optionally reorder the result's rows."""

        def fused(kind: str, *rest: int) -> Tensor:
            parts = [self.weights.get(f"{name}.{kind}", width, *rest) for name, width in projections]
            tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
            return tensor if order is None else tensor[order]

        return self.kernels.pack(fused("weight", inputs), fused("bias") if bias else None, exact=exact or self.exact)

    def experts(self, prefix: str, spec: ExpertsSpec) -> tuple[ExpertMatrices, ExpertMatrices]:
        """The fused gate and up projections, and the down projections."""
        hidden, width = self.architecture.hidden_size, spec.width

        def each(stacked: str, parts: tuple[str, ...], outputs: int, inputs: int) -> Iterator[Tensor]:
            if f"{prefix}.{stacked}" in self.weights:
                yield from self.weights.get(f"{prefix}.{stacked}", spec.count, len(parts) * outputs, inputs)
                return
            for expert in range(spec.count):
                names = [f"{prefix}.{spec.name}.{expert}.{part}.weight" for part in parts]
                yield torch.cat([self.weights.get(name, outputs, inputs) for name in names])

        gate_up = each(spec.stacked[0], ("gate_proj", "up_proj"), width, hidden)
        down = each(spec.stacked[1], ("down_proj",), hidden, width)
        pack = self.kernels.pack_experts
        return pack(gate_up, spec.count, exact=self.exact), pack(down, spec.count, exact=self.exact)
