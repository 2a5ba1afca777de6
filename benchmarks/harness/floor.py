"""The time that a workload's matrix products and attention alone would take on this machine, without speculation."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from safetensors import safe_open

from draftline.models.architecture import AttentionSpec
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import parse_architecture
from harness.workloads import Workload

_EXPERTS = re.compile(r"\.experts\.|\.(input|output)_linear\.")


class Attention(NamedTuple):
    """All the layers that have one window."""

    window: int
    multiplications: int
    """For one query token and one position that it sees."""
    cache_bytes: int
    """Of one position."""


@dataclass(frozen=True)
class Floor:
    layer_weights: int
    """Those that one token is multiplied by: of experts, only the share that it is routed to."""
    head_weights: int
    gops: float
    """Billions of multiplications and additions a second."""
    pass_ms: float
    """One token through the model, which can be no quicker than reading its weights."""
    read_gbps: float
    """Gigabytes a second."""
    attention: list[Attention]

    @classmethod
    def measure(cls, checkpoint: Checkpoint, precision: str, int8_cache: bool, gops: float | None) -> "Floor":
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
        pass_ms = _measure_read_ms(read_bytes)
        attention = _attention(checkpoint, value_bytes=1 if int8_cache else 4 if precision == "float32" else 2)
        return cls(layers, head, gops or _measure_gops(precision), pass_ms, read_bytes / pass_ms / 1e6, attention)

    def seconds(self, workload: Workload, outputs: list[list[list[int]]]) -> tuple[float, float]:
        """Those of the weights' products and those of attention, for these outputs.

        A shared prefix is computed once, and read once a step. Attention multiplies at the same rate as the weights.
        """
        positions = _distinct_positions(workload.prompts)
        products, attention = self._compute_seconds(len(positions) * self.layer_weights), self._attend(positions, 0)
        rows = list(zip(workload.prompts, outputs, strict=True))
        for batch in [rows] if workload.together else [[row] for row in rows]:
            live, prompt_tokens = [], 0
            for step in range(max(len(tokens) for _, candidates in batch for tokens in candidates)):
                prompts = [prompt for prompt, candidates in batch for tokens in candidates if len(tokens) > step]
                if len(prompts) != len(live):
                    live, prompt_tokens = prompts, len(_distinct_positions(prompts))
                positions = [len(prompt) + step - 1 for prompt in live] * (workload.beams or 1)
                compute = self._compute_seconds(len(positions) * (self.layer_weights + self.head_weights))
                products += max(compute, self.pass_ms / 1e3)
                attention += self._attend(positions, prompt_tokens + step * len(live))
        return products, attention

    def _attend(self, positions: list[int], cached_tokens: int) -> float:
        """The seconds for queries at `positions`: to multiply, or to read what they see of `cached_tokens`."""
        total = 0.0
        for window, multiplications, cache_bytes in self.attention:
            seen = sum(min(position + 1, window) for position in positions)
            read_seconds = min(seen, cached_tokens) * cache_bytes / (self.read_gbps * 1e9)
            total += max(self._compute_seconds(seen * multiplications), read_seconds)
        return total

    def _compute_seconds(self, multiplications: int) -> float:
        return 2 * multiplications / (self.gops * 1e9)


def _attention(checkpoint: Checkpoint, value_bytes: int) -> list[Attention]:
    multiplications, cache_bytes = Counter(), Counter()
    for layer in parse_architecture(checkpoint.text_config).layers:
        if isinstance(spec := layer.mixer, AttentionSpec):
            window = spec.window or checkpoint.max_length
            multiplications[window] += 2 * spec.heads * spec.head_dim  # by a key, and by a value
            cache_bytes[window] += 2 * spec.kv_heads * spec.head_dim * value_bytes
    return [Attention(window, count, cache_bytes[window]) for window, count in multiplications.items()]


def _distinct_positions(prompts: list[list[int]]) -> list[int]:
    """The position of each prompt token, with those of a shared prefix listed once."""
    nodes: dict[tuple[int, int, int], int] = {}  # a trie: (position, parent, token) to node
    for prompt in prompts:
        node = -1
        for position, token in enumerate(prompt):
            node = nodes.setdefault((position, node, token), len(nodes))
    return [position for position, _, _ in nodes]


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
