"""From a reply and the results of its calls to the request for the next turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from draftline.decoding.noise import turn_seed
from draftline.decoding.types import Candidate, Request, Result
from draftline.prompts.conversation import Message, assistant_turn, call_id, with_turns
from draftline.prompts.rows import Encoder, Row


@dataclass(frozen=True)
class Transcript:
    """One candidate's conversation so far."""

    row: Row
    first: Request
    index: int
    turns: tuple[Message, ...] = ()
    """The messages after the prompt, as they are stored."""
    shown: tuple[Message, ...] = ()
    """The same messages as the template or the server is given them."""

    def followed_by(self, turns: Sequence[Message], shown: Sequence[Message]) -> "Transcript":
        return replace(self, turns=(*self.turns, *turns), shown=(*self.shown, *shown))

    def reply_turn(self, reply: Candidate) -> Message:
        """The message for the reply that comes next."""
        return assistant_turn(vars(reply), *self._key)

    def tool_turns(self, reply: Candidate, results: Sequence[str]) -> list[Message]:
        """A message for each result. One result more than there are calls is that of a call which was unreadable."""
        names = [{"name": call["name"]} for call in reply.tool_calls or ()] + [{}]
        return [
            {"role": "tool", "tool_call_id": call_id(*self._key, number), **names[number], "content": result}
            for number, result in enumerate(results)
        ]

    def next_request(self, encoder: Encoder, *, seeded: bool = True) -> Request | Result:
        """Asks for this candidate's next reply. With `seeded`, the turn has a seed of its own."""
        given, row = self.first.conversation, self.row
        assert given
        changes: dict[str, Any] = {"n": 1, "prompt_logprobs": False}
        if seeded:
            changes["seed"] = turn_seed(row.decoding.seed, sum(turn["role"] == "assistant" for turn in self.turns))
        prompt = with_turns(given.messages, self.shown, continues=given.continues)
        chat, decoding = replace(row.chat, final_assistant="reply"), row.decoding.model_copy(update=changes)
        request = encoder.encode(replace(row, origin="", prompt=prompt, decoding=decoding, chat=chat))
        if isinstance(request, Result):
            return request
        # As a caller of its own, the turn does not queue behind rows that have not begun, while its cache grows cold.
        return replace(request, indices=(self.index,), caller=(row.id, self.index))

    @property
    def _key(self) -> tuple[Any, ...]:
        """What the ids of the next reply's calls follow from."""
        return self.row.id, self.index, self.first.prompt_messages, len(self.turns)


class Turns(Protocol):
    """How one kind of model is given its earlier turns."""

    @property
    def encoder(self) -> Encoder: ...

    def has_broken_call(self, reply: Candidate) -> bool:
        """Whether the reply holds a call that could not be read."""

    def extended(
        self, transcript: Transcript, reply: Candidate, results: Sequence[str]
    ) -> tuple[Transcript, Request | Result]:
        """The transcript with the reply and its calls' results, and the next request or why there can be none."""

    def ended(self, transcript: Transcript, reply: Candidate) -> list[Message]:
        """Every message after the prompt, up to this last reply."""
