"""The blocks that act on each token alone. Each takes the residual stream x [T, hidden], and normalises it itself."""

import torch
from torch import Tensor

from draftline.models.architecture import ExpertsSpec, MlpSpec
from draftline.models.kernels.operands import Norm, RouterOperands
from draftline.models.loader import WeightLoader


class Mlp:
    def __init__(self, load: WeightLoader, prefix: str, spec: MlpSpec) -> None:
        hidden, own = load.architecture.hidden_size, f"{prefix}.{spec.name}"
        self._kernels, self._activation = load.kernels, spec.activation
        self._norm = load.norm(f"{prefix}.{spec.norm}")
        inputs = [(f"{own}.{name}", 2 * spec.width // len(spec.inputs)) for name in spec.inputs]
        self._gate_up = load.matrix(*inputs, inputs=hidden, bias=spec.bias)
        self._down = load.matrix((f"{own}.{spec.output}", hidden), inputs=spec.width, bias=spec.bias)
        self._output_norm = load.optional_norm(prefix, spec.output_norm)
        self._output_gate = None
        if spec.output_gate:
            self._output_gate = load.matrix((f"{prefix}.{spec.output_gate}", 1), inputs=hidden, exact=True)

    def add_to(self, total: Tensor | None, x: Tensor) -> Tensor:
        """Add the output to `total` in place, or to zero, and give the sum."""
        inner = self._gate_up(x, norm=self._norm)
        if not (self._output_norm or self._output_gate):
            return self._down(inner, activation=self._activation, residual=total)
        total = torch.zeros_like(x) if total is None else total
        gate = self._output_gate(x, norm=self._norm) if self._output_gate else None
        self._kernels.add(total, self._down(inner, activation=self._activation), norm=self._output_norm, gate=gate)
        return total


class Experts:
    def __init__(self, load: WeightLoader, prefix: str, spec: ExpertsSpec) -> None:
        hidden = load.architecture.hidden_size
        self._kernels, self._activation = load.kernels, spec.activation
        self._norm = self._router_norm = load.norm(f"{prefix}.{spec.norm}")
        if spec.router_scale:
            weight = load.floats(f"{prefix}.{spec.router_scale}", hidden) * hidden**-0.5
            self._router_norm = Norm(weight, load.architecture.norm_eps)
        # A small error here sends a token to another expert, so the router is never quantised.
        self._router = load.matrix((f"{prefix}.{spec.router}", spec.count), inputs=hidden, exact=True)
        scales = torch.ones(spec.count, device=load.kernels.device)
        if spec.expert_scales:
            scales = load.floats(f"{prefix}.{spec.expert_scales}", spec.count)
        self._operands = RouterOperands(spec.top_k, spec.renormalise, scales)
        self._gate_up, self._down = load.experts(prefix, spec)
        self._output_norm = load.optional_norm(prefix, spec.output_norm)

    def add_to(self, total: Tensor | None, x: Tensor) -> Tensor:
        total = torch.zeros_like(x) if total is None else total
        routing = self._kernels.route(self._router(x, norm=self._router_norm), self._operands)
        inner = self._gate_up.project_tokens(x, routing, self._norm)  # [T * top_k, 2 * width]
        outputs = self._down.project_rows(inner, routing, self._activation)  # [T * top_k, hidden]
        self._kernels.add(total, self._kernels.combine(outputs, routing), norm=self._output_norm)
        return total
