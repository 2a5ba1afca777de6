"""Which tokens may come next, under a grammar and a thinking budget. It follows from a sequence's tokens alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from llguidance import LLMatcher

from draftline.console import first_line
from draftline.decoding.thinking import Thinking
from draftline.errors import RowError


class Phase(Enum):
    START = auto()
    """The model may open its reasoning, or begin the answer."""
    FREE = auto()
    """No grammar applies: this is the reasoning, or there is only a budget."""
    CLOSED = auto()
    """The reasoning has just ended. One line break may come before the answer."""
    ANSWER = auto()


@dataclass(slots=True)
class Matcher:
    """Where one sequence stands. `grammar` sees only the answer's tokens."""

    grammar: LLMatcher | None
    field: str | None = None
    """The setting that the grammar came from."""
    phase: Phase = Phase.ANSWER
    thinking: Thinking | None = None
    budget: int | None = None

    def copy(self) -> "Matcher":
        return replace(self, grammar=self.grammar and self.grammar.deep_copy())

    def consume(self, tokens: Sequence[int]) -> None:
        answer = list(tokens[self._pass_reasoning(tokens) :])
        if answer and self.grammar:
            self.grammar.consume_tokens(answer)

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could come next, in order."""
        ahead = replace(self)
        passed = ahead._pass_reasoning(tokens)
        if ahead.phase is not Phase.ANSWER or not self.grammar:
            return passed
        return passed + self.grammar.validate_tokens(list(tokens[passed:]))

    @property
    def forced(self) -> int | None:
        """The closing marker, once the budget is spent."""
        return self.thinking.forced(self.budget) if self.thinking else None

    @property
    def owes_answer(self) -> bool:
        """Whether EOS must wait, since the grammar's answer is still to come."""
        return self.phase is Phase.FREE and self.grammar is not None

    @property
    def exhausted(self) -> bool:
        """Whether the grammar allows only EOS."""
        return self.phase is not Phase.FREE and self.grammar is not None and self.grammar.is_stopped()

    def mask(self) -> bytes | None:
        """A bit for each token, lowest first, set if it may come next. None allows all."""
        if self.phase is Phase.FREE or not self.grammar:
            return None
        bits = self.grammar.compute_bitmask()
        if self.grammar.is_error():  # its mask would allow EOS, and the row would pass for valid
            cause = first_line(self.grammar.get_error())
            raise RowError("grammar_error", f"{self.field} failed part-way; simplify it ({cause})", self.field)
        if self.phase is Phase.ANSWER or not self.thinking:
            return bits
        markers, widened = self.thinking.markers, bytearray(bits)
        for token in [markers.open] if self.phase is Phase.START else markers.line_breaks:
            widened[token // 8] |= 1 << token % 8
        return bytes(widened)

    def _pass_reasoning(self, tokens: Sequence[int]) -> int:
        """Advance over the tokens that come before the answer, and count them. Stops at one that breaks the budget."""
        for count, token in enumerate(tokens):
            if self.phase is Phase.ANSWER or not self.thinking or self.forced not in (None, token):
                return count
            markers = self.thinking.markers
            if self.phase is Phase.FREE or (self.phase is Phase.START and token == markers.open):
                self.thinking = self.thinking.after([token])
                self.phase = Phase.CLOSED if self.grammar and not self.thinking.inside else Phase.FREE
                continue
            assert self.grammar
            gap = self.phase is Phase.CLOSED and token in markers.line_breaks
            self.phase = Phase.ANSWER
            if not gap or self.grammar.validate_tokens([token]):
                return count
        return len(tokens)
