"""One row's drafts for one step."""

from array import array
from dataclasses import dataclass, field

from draftline.configs import DecodingConfig
from draftline.decoding.sequence import Sequence
from draftline.engine.native.drafters.economics import Rate


@dataclass(eq=False, slots=True)
class Proposal:
    sequence: Sequence
    decoding: DecodingConfig
    key: int
    """Of the row's noise."""
    room: int
    """The most drafts that this row can use."""
    fixed: bool
    """Whether all drafts are verified, whatever they cost."""
    position: int
    tokens: list[int] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)
    """For each draft, the acceptance rate of drafts like it."""
    survival: list[float] = field(default_factory=list)
    """For each draft, the chance that it and all before it are accepted."""

    @property
    def greedy(self) -> bool:
        return self.decoding.temperature == 0

    @property
    def reach(self) -> float:
        return self.survival[-1] if self.survival else 1.0

    def append(self, token: int, rate: Rate) -> None:
        self.survival.append(self.reach * rate.value)
        self.tokens.append(token)
        self.rates.append(rate)

    def judge(self, actual: "array[int]") -> None:
        """Learn from the tokens that really came. This works for drafts that were never verified, too."""
        for draft, rate, token in zip(self.tokens, self.rates, actual[self.position :], strict=False):
            rate.observe(draft == token)
            if draft != token:
                break
