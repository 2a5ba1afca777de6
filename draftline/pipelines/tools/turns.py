"""From a reply and the results of its calls to the request for the next turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftline.configs import DecodingConfig, InputConfig
from draftline.decoding.noise import turn_seed
from draftline.decoding.spelling import Spelling
from draftline.decoding.types import Candidate, Request, Result
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.tools.trajectory import shared_length
from draftline.prompts.chat.formats import REASONING_KEYS, ReplyFormat
from draftline.prompts.chat.replies import holds_broken_call
from draftline.prompts.conversation import Message, assistant_turn, call_id, with_turns
from draftline.prompts.rows import Row, RowEncoder


@dataclass(frozen=True)
class Transcript:
    """One candidate's conversation so far."""

    row: Row
    first: Request
    index: int
    turns: tuple[Message, ...] = ()
    """The messages after the prompt."""

    def key(self) -> tuple[Any, ...]:
        """What the ids of the next reply's calls follow from."""
        return self.row.id, self.index, self.first.prompt_messages, len(self.turns)

    def followed_by(self, *messages: Message) -> "Transcript":
        return replace(self, turns=(*self.turns, *messages))

    def next_request(self, encoder: RowEncoder, turns: Sequence[Message], seed: int | None) -> Request | Result:
        """Asks for this candidate's reply to the prompt and `turns`. Without `seed`, the row's own stays."""
        given, row = self.first.conversation, self.row
        assert given
        changes = {"n": 1, "prompt_logprobs": False, "seed": row.decoding.seed if seed is None else seed}
        decoding: DecodingConfig = row.decoding.model_copy(
            update={key: value for key, value in changes.items() if value != getattr(row.decoding, key)}
        )
        prompt = with_turns(given.messages, turns, continues=given.continues)
        chat = replace(row.chat, final_assistant="reply")
        request = encoder.encode(replace(row, origin="", prompt=prompt, decoding=decoding, chat=chat))
        if isinstance(request, Result):
            return request
        # As a caller of its own, the turn does not queue behind rows that have not begun, while its cache grows cold.
        return replace(request, indices=(self.index,), caller=(row.id, self.index))

    def next_seed(self) -> int:
        return turn_seed(self.row.decoding.seed, sum(turn["role"] == "assistant" for turn in self.turns))


class Turns:
    """For a model whose tokens we see. It goes on from the very tokens that it wrote, wherever its template allows.

    A reply can be given back to a chat template in several forms. The one that is used and stored is the first from
    which the template writes what the model wrote, so the stored conversation renders to what the model saw.
    """

    def __init__(self, checkpoint: Checkpoint, config: InputConfig) -> None:
        # Truncating would make the model read another conversation than the one that is stored.
        self.encoder = RowEncoder(checkpoint, config.model_copy(update={"on_too_long": "error"}))
        self._checkpoint = checkpoint
        self._format, self._spelling = ReplyFormat(checkpoint.tokenizer), Spelling.of(checkpoint.tokenizer)

    def has_broken_call(self, reply: Candidate) -> bool:
        return holds_broken_call(self._format.calls, reply.content or "")

    def extended(
        self, transcript: Transcript, reply: Candidate, results: Sequence[str]
    ) -> tuple[Transcript, Request | Result]:
        """The transcript with the reply and its calls' results, and the next request or why there can be none."""
        seen, attempts = [*reply.prompt_token_ids, *reply.token_ids], []
        for form in self._forms(transcript, reply):
            longer = transcript.followed_by(form, *tool_turns(transcript, reply, results))
            request = longer.next_request(
                self.encoder, [_for_any_template(turn) for turn in longer.turns], longer.next_seed()
            )
            if isinstance(request, Request) and (rest := self._after(seen, request.prompt_token_ids)) is not None:
                if len(seen) + len(rest) >= self._checkpoint.max_length:
                    return longer, transcript.row.failed("prompt_too_long", "the context is full")
                return longer, replace(request, prompt_token_ids=[*seen, *rest])
            attempts.append((longer, request))
        # The template rewrites every form, so the model reads the conversation as the template writes it.
        return min(attempts, key=lambda attempt: _badness(attempt[1]))

    def ended(self, transcript: Transcript, reply: Candidate) -> list[Message]:
        """Every message after the prompt, up to this last reply."""
        if reply.tool_calls or (self._has_eos(reply) and reply.content != self._written(reply)):
            return list(self.extended(transcript, reply, [])[0].turns)
        return [*transcript.turns, assistant_turn(vars(reply))]

    def _forms(self, transcript: Transcript, reply: Candidate) -> Iterator[Message]:
        """The reply in its parts, and then as the text that was written, for a template that would lose or alter it."""
        yield assistant_turn(vars(reply), *transcript.key())
        written, opening = self._written(reply), self._format.opening_of(reply.prompt_token_ids)
        if opening:  # the prompt has begun the reasoning, which a template may not do for an earlier turn
            yield {"role": "assistant", "content": f"{opening.rstrip()}\n{written}"}
        yield {"role": "assistant", "content": written}

    def _written(self, reply: Candidate) -> str:
        """The reply's text with its special tokens, but for the one that ends it."""
        return self._spelled(reply.token_ids[:-1] if self._has_eos(reply) else reply.token_ids).decode(errors="replace")

    def _has_eos(self, reply: Candidate) -> bool:
        return not self._checkpoint.eos_token_ids.isdisjoint(reply.token_ids[-1:])

    def _after(self, seen: list[int], rendered: list[int]) -> list[int] | None:
        """What `rendered` adds to the text of `seen`, or None if it does not begin with that text.

        The texts are compared, and not the tokens, since a model may cut a text otherwise than its tokenizer does.
        """
        start = end = shared_length(seen, rendered)
        wanted, length = self._spelled(seen[start:]), 0
        while length < len(wanted) and end < len(rendered):
            length += len(self._spelling[rendered[end]])
            end += 1
        return rendered[end:] if self._spelled(rendered[start:end]) == wanted else None

    def _spelled(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._spelling[token] for token in tokens)


def tool_turns(transcript: Transcript, reply: Candidate, results: Sequence[str]) -> list[Message]:
    """A message for each result. One result more than there are calls is that of a call which could not be read."""
    names = [{"name": call["name"]} for call in reply.tool_calls or ()] + [{}]
    return [
        {"role": "tool", "tool_call_id": call_id(*transcript.key(), number), **names[number], "content": result}
        for number, result in enumerate(results)
    ]


def _for_any_template(turn: Message) -> Message:
    """Templates read a turn's reasoning under different names, so it is given under each."""
    return turn | dict.fromkeys(REASONING_KEYS, turn["reasoning_content"]) if "reasoning_content" in turn else turn


def _badness(request: Request | Result) -> int:
    """A request is best. A form that is only too long says more than one that the template refuses."""
    return 0 if isinstance(request, Request) else 1 if request.error_code == "prompt_too_long" else 2
