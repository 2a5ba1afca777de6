"""The time that a workload's matrix products alone would take on this machine, without speculation."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from harness.workloads import Workload


@dataclass(frozen=True)
class Floor:
    layer_weights: int
    head_weights: int
    gflops: float
    pass_ms: float
    """One token through the model, which can be no quicker than reading its weights."""

    @classmethod
    def measure(cls, weight_files: list[Path], gflops: float | None, pass_ms: float | None) -> "Floor":
        layers = head = stored_bytes = 0
        for path in weight_files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    tensor = file.get_slice(name)
                    if len(tensor.get_shape()) != 2 or name.startswith("mtp.") or ".visual." in name:
                        continue
                    size, width = math.prod(tensor.get_shape()), tensor[:1].element_size()
                    if ".layers." in name:
                        layers += size
                        stored_bytes += size * width
                    elif not head:  # the embedding and the head have one shape, and only the head is multiplied
                        head = size
                        stored_bytes += size * width
        return cls(layers, head, gflops or _measure_gflops(), pass_ms or _measure_read_ms(stored_bytes))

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
        return 2 * multiplications / (self.gflops * 1e9)


def _distinct_prefix_tokens(prompts: list[list[int]]) -> int:
    nodes: dict[tuple[int, int], int] = {}  # a trie: (parent, token) to node
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _measure_gflops(size: int = 1024) -> float:
    left, right = torch.randn(size, size), torch.randn(size, size)
    seconds = _best_seconds(lambda: torch.nn.functional.linear(left, right))
    if torch.backends.mkldnn.is_available():
        packed_left, packed_right = left.to_mkldnn(), right.to_mkldnn()
        seconds = min(seconds, _best_seconds(lambda: torch.nn.functional.linear(packed_left, packed_right)))
    return 2 * size**3 / seconds / 1e9


def _measure_read_ms(size_bytes: int) -> float:
    return _best_seconds(torch.ones(size_bytes // 4).sum) * 1e3


def _best_seconds(action: Callable[[], object], tries: int = 20) -> float:
    best = math.inf
    for _ in range(tries):
        start = time.perf_counter()
        action()
        best = min(best, time.perf_counter() - start)
    return best
