"""A few examples that stand for all the decoding settings that rows give themselves."""

from collections.abc import Sized
from typing import Any

from draftline.configs import DecodingConfig

_MOST_EXAMPLES = 512


class DecodingExamples:
    """For each set of keys that rows change, the examples with the least and the greatest value of each key.

    A backend covers every row if it covers these. They are the same whatever order the rows come in.
    """

    def __init__(self) -> None:
        self._best: dict[tuple[Any, ...], tuple[tuple[Any, ...], DecodingConfig]] = {}

    def add(self, decoding: DecodingConfig, base: DecodingConfig) -> None:
        changed = {key: value for key, value in decoding if value != getattr(base, key)}
        # Zero switches most settings off, so it is no extreme of their other values.
        keys = (decoding.strategy, *((key, bool(value)) for key, value in changed.items()))
        plainness = (max(decoding.logit_bias, default=0), repr(changed))  # the plainest is the likeliest to be usable
        for key, value in changed.items():
            size = value if isinstance(value, int | float) else len(value) if isinstance(value, Sized) else 0
            for sign in (1, -1):
                self._offer((len(keys), keys, key, sign), (sign * size, *plainness), decoding)

    def merge(self, other: "DecodingExamples") -> None:
        for kind, (rank, decoding) in other._best.items():
            self._offer(kind, rank, decoding)

    def all(self) -> list[DecodingConfig]:
        return list({rank[-1]: decoding for _, (rank, decoding) in sorted(self._best.items())}.values())

    def _offer(self, kind: tuple[Any, ...], rank: tuple[Any, ...], decoding: DecodingConfig) -> None:
        if kind not in self._best or rank < self._best[kind][0]:
            self._best[kind] = rank, decoding
        if len(self._best) > _MOST_EXAMPLES:  # those that change the fewest keys stay
            del self._best[max(self._best)]
