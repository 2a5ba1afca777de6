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
    """Seconds a step takes, by its number of tokens: flat while reading weights dominates, then linear."""

    _SIZES = (1, 2, 4, 8, 12, 16, 32, 64, 128, 256, 512)

    def __init__(self, time_step: Callable[[int], float], max_tokens: int) -> None:
        """Times steps of growing size, until well into the linear part."""
        seconds: list[float] = []
        for size in self._SIZES:
            if size > max_tokens or (size > 16 and seconds[-1] > 3 * min(seconds)):
                break
            seconds.append(min(time_step(size) for _ in range(3 if size == 1 else 2)))
        self._sizes = np.array(self._SIZES[: len(seconds)], np.float64)
        self._seconds = np.array(seconds)
        for size, taken in zip(self._SIZES, seconds, strict=False):
            self.observe(size, taken)

    def observe(self, tokens: int, seconds: float) -> None:
        """Noise only ever adds time, so each real step bounds the curve from above.

        A smaller step cannot take longer, and a larger one cannot take longer per token.
        """
        np.minimum(self._seconds, seconds * np.maximum(self._sizes / tokens, 1), out=self._seconds)

    def __call__(self, tokens: float | list[int] | NDArray[np.int64]) -> NDArray[np.float64]:
        return np.interp(tokens, self._sizes, self._seconds) * np.maximum(np.divide(tokens, self._sizes[-1]), 1)
