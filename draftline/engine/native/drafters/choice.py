"""Choosing each link of a chain between the head's draft and lookup's, by how often each has been right."""

from typing import NamedTuple

from draftline.engine.native.drafters.economics import Rate
from draftline.engine.native.drafters.lookup import MATCH_PRIORS, match_class
from draftline.engine.native.drafters.proposal import Draft, Proposal

_BINS = 10


class _Contest(NamedTuple):
    """Acceptance rates at one confidence of the head and one length of match."""

    agreed: Rate
    head: Rate
    """Where the two differ."""
    lookup: Rate

    @classmethod
    def from_priors(cls, head: float, lookup: float) -> "_Contest":
        """As if the two were independent, given that two different drafts cannot both be right."""
        possible = 1 - head * lookup
        agreed = 1 - (1 - head) * (1 - lookup)
        return cls(Rate(agreed), Rate(head * (1 - lookup) / possible), Rate(lookup * (1 - head) / possible))


class DraftChooser:
    def __init__(self) -> None:
        confidences = [(bin + 0.5) / _BINS for bin in range(_BINS)]
        self._alone = [Rate(confidence) for confidence in confidences]
        self._contests = [[_Contest.from_priors(head, lookup) for lookup in MATCH_PRIORS] for head in confidences]

    def extend(self, proposal: Proposal, token: int, confidence: float) -> None:
        """Append the head's `token`, or lookup's if the proposal has an index and that is likelier."""
        bin = min(int(confidence * _BINS), _BINS - 1)
        length, source = proposal.index.match_after(proposal.tokens) if proposal.index else (0, 0)
        if not length:
            proposal.append(Draft(token, self._alone[bin]))
            return
        copied, contest = proposal.token_at(source), self._contests[bin][match_class(length)]
        if copied == token:
            proposal.append(Draft(token, contest.agreed))
        elif contest.lookup.value > contest.head.value:
            proposal.append(Draft(copied, contest.lookup), rival=Draft(token, contest.head))
        else:
            proposal.append(Draft(token, contest.head), rival=Draft(copied, contest.lookup))
