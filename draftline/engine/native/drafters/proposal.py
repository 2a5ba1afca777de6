"""One row's drafts for one step."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from draftline.configs import DecodingConfig
from draftline.decoding.sequence import Sequence
from draftline.engine.native.drafters.economics import Rate
from draftline.engine.native.drafters.lookup import SuffixIndex


class Draft(NamedTuple):
    token: int
    rate: Rate
    """The acceptance rate of drafts like it."""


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
    index: SuffixIndex | None = None
    """The row's, if a chain of the head's may take drafts from lookup too."""
    tokens: list[int] = field(default_factory=list)
    contenders: list[tuple[Draft, ...]] = field(default_factory=list)
    """For each position, its draft and any rival that was passed over."""
    survival: list[float] = field(default_factory=list)
    """For each draft, the chance that it and all before it are accepted."""

    @property
    def greedy(self) -> bool:
        return self.decoding.temperature == 0

    @property
    def reach(self) -> float:
        return self.survival[-1] if self.survival else 1.0

    def token_at(self, position: int) -> int:
        """Of the sequence, followed by the drafts."""
        return self.sequence.tokens[position] if position < self.position else self.tokens[position - self.position]

    def append(self, draft: Draft, rival: Draft | None = None) -> None:
        self.survival.append(self.reach * draft.rate.value)
        self.tokens.append(draft.token)
        self.contenders.append((draft, rival) if rival else (draft,))

    def judge(self, actual: "array[int]") -> None:
        """Learn from the tokens that really came. This works for drafts that were never verified, too."""
        for drafted, contenders, token in zip(self.tokens, self.contenders, actual[self.position :], strict=False):
            for contender in contenders:
                contender.rate.observe(contender.token == token)
            if drafted != token:
                break
