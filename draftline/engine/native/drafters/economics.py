"""What drafts earn and what they cost, both measured."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


class Rate:
    """A running mean that starts from a prior and slowly forgets."""

    def __init__(self, prior: float, memory: int = 400) -> None:
        self.value = prior
        self._weight = 6
        self._memory = memory

    def observe(self, value: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (value - self.value) / self._weight


class StepCost:
    """Seconds a step takes, by its number of tokens: flat while reading weights dominates, then linear.

    With experts it first rises steeply, as each further token brings in more weights to read.
    """

    _SIZES = (1, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512)
    _LINEAR_DOUBLING = 1.7
    _RISE = 0.1  # the share of the gap, in ratio, that one slow step closes

    def __init__(self, time_step: Callable[[int], float], max_tokens: int) -> None:
        """Times steps of growing size, until twice the tokens take nearly twice the time."""
        seconds: dict[int, float] = {}
        for size in self._SIZES:
            if size > max_tokens or (size > 16 and seconds[size // 2] > self._LINEAR_DOUBLING * seconds[size // 4]):
                break
            seconds[size] = min(time_step(size) for _ in range(3 if size == 1 else 2))
        self._sizes = np.array(list(seconds), np.float64)
        self._seconds = np.array(list(seconds.values()), np.float64)
        for size, taken in seconds.items():
            self._bound(size, taken)

    def observe(self, tokens: int, seconds: float) -> None:
        """Follow a real step. Noise only ever adds time, so the curve falls at once but rises slowly."""
        ratio = seconds / float(self(tokens))
        if ratio > 1:
            knots = np.arange(len(self._sizes))
            nearness = np.maximum(1 - np.abs(knots - np.interp(tokens, self._sizes, knots)), 0)
            self._seconds = np.maximum.accumulate(self._seconds * min(ratio, 2) ** (self._RISE * nearness))
            per_token = np.maximum.accumulate((self._seconds / self._sizes)[::-1])[::-1]
            self._seconds = per_token * self._sizes
        self._bound(tokens, seconds)

    def _bound(self, tokens: int, seconds: float) -> None:
        """A smaller step cannot take longer, and a larger one cannot take longer per token."""
        np.minimum(self._seconds, seconds * np.maximum(self._sizes / tokens, 1), out=self._seconds)

    def __call__(self, tokens: float | list[int] | NDArray[np.int64]) -> NDArray[np.float64]:
        return np.interp(tokens, self._sizes, self._seconds) * np.maximum(np.divide(tokens, self._sizes[-1]), 1)
