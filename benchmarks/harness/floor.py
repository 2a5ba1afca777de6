"""The time that a workload's matrix products alone would take on this machine, without speculation."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors import safe_open

from draftline.models.checkpoint import Checkpoint
from harness.workloads import Workload

_EXPERTS = re.compile(r"\.experts\.|\.(input|output)_linear\.")


@dataclass(frozen=True)
class Floor:
    layer_weights: int
    """Those that one token is multiplied by: of experts, only the share that it is routed to."""
    head_weights: int
    gops: float
    """Billions of multiplications and additions a second."""
    pass_ms: float
    """One token through the model, which can be no quicker than reading its weights."""

    @classmethod
    def measure(cls, checkpoint: Checkpoint, precision: str, gops: float | None) -> "Floor":
        config = checkpoint.text_config
        experts = config.get("num_experts") or config.get("num_local_experts")
        routed_share = (config.get("num_experts_per_tok") or config["top_k_experts"]) / experts if experts else 1
        layers = head = read_bytes = 0
        for path in checkpoint.weight_files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    tensor = file.get_slice(name)
                    if len(tensor.get_shape()) < 2 or re.search(r"^mtp\.|visual|vision", name):
                        continue
                    size = int(math.prod(tensor.get_shape()) * (routed_share if _EXPERTS.search(name) else 1))
                    # Weights that 16 bits hold exactly stay so in float32.
                    width = {"int8": 1, "bfloat16": 2}.get(precision) or tensor[:1].element_size()
                    if ".layers." in name:
                        layers += size
                        read_bytes += size * width
                    elif not head:  # the embedding and the head have one shape, and only the head is multiplied
                        head = size
                        read_bytes += size * width
        return cls(layers, head, gops or _measure_gops(precision), _measure_read_ms(read_bytes))

    def seconds(self, workload: Workload, outputs: list[list[list[int]]]) -> float:
        """For these outputs, with every shared prefix computed once."""
        total = self._compute_seconds(_distinct_prefix_tokens(workload.prompts) * self.layer_weights)
        for batch in [outputs] if workload.together else [[output] for output in outputs]:
            lengths = [len(tokens) for candidates in batch for tokens in candidates]
            for step in range(max(lengths)):
                rows = sum(length > step for length in lengths) * (workload.beams or 1)
                compute = self._compute_seconds(rows * (self.layer_weights + self.head_weights))
                total += max(compute, self.pass_ms / 1e3)
        return total

    def _compute_seconds(self, multiplications: int) -> float:
        return 2 * multiplications / (self.gops * 1e9)


def _distinct_prefix_tokens(prompts: list[list[int]]) -> int:
    nodes: dict[tuple[int, int], int] = {}  # a trie: (parent, token) to node
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _measure_gops(precision: str, size: int = 1024) -> float:
    """PyTorch's best large product. Without instructions of its own, a narrow type can be widened to float32."""
    left, right = torch.randn(size, size), torch.randn(size, size)
    products = [partial(torch.nn.functional.linear, left, right)]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()))
        if precision == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            products.append(partial(torch.nn.functional.linear, left.bfloat16(), right.bfloat16()))
        if precision == "int8":
            packed = torch.ops.onednn.qlinear_prepack(right.to(torch.int8), [size, size])
            operands = left.abs().to(torch.uint8), 1.0, 0, packed, torch.ones(size), torch.zeros(size, dtype=torch.long)
            unscaled_output = None, 1.0, 0, torch.float32, "none", [], ""
            products.append(partial(torch.ops.onednn.qlinear_pointwise, *operands, *unscaled_output))
    return 2 * size**3 / min(map(_best_seconds, products)) / 1e9


def _measure_read_ms(size_bytes: int) -> float:
    return _best_seconds(torch.ones(size_bytes // 4).sum) * 1e3


def _best_seconds(action: Callable[[], object], tries: int = 20) -> float:
    best = math.inf
    for _ in range(tries):
        start = time.perf_counter()
        action()
        best = min(best, time.perf_counter() - start)
    return best
