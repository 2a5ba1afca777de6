"""The turns of a model whose tokens we see. It goes on from the very tokens that it wrote, if its template allows.

A reply can be given back to a chat template in several forms. The one that is used and stored is the first from which
the template writes what the model wrote, so the stored conversation renders to what the model saw.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from draftline.configs import InputConfig
from draftline.decoding.spelling import Spelling
from draftline.decoding.types import Candidate, Request, Result
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.tools.trajectory import shared_length
from draftline.pipelines.tools.turns import Transcript
from draftline.prompts.chat.formats import REASONING_KEYS, ReplyFormat
from draftline.prompts.chat.replies import holds_broken_call
from draftline.prompts.conversation import Message
from draftline.prompts.rows import RowEncoder


class LocalTurns:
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
        seen, attempts = [*reply.prompt_token_ids, *reply.token_ids], []
        for form in self._forms(transcript, reply):
            answers = transcript.tool_turns(reply, results)
            longer = transcript.followed_by([form, *answers], [_for_any_template(form), *answers])
            request = longer.next_request(self.encoder)
            if isinstance(request, Request) and (rest := self._after(seen, request.prompt_token_ids)) is not None:
                if len(seen) + len(rest) >= self._checkpoint.max_length:
                    return longer, transcript.row.failed("prompt_too_long", "the context is full")
                return longer, replace(request, prompt_token_ids=[*seen, *rest])
            attempts.append((longer, request))
        # The template rewrites every form, so the model reads the conversation as the template writes it.
        return min(attempts, key=lambda attempt: _badness(attempt[1]))

    def ended(self, transcript: Transcript, reply: Candidate) -> list[Message]:
        if reply.tool_calls or (self._has_eos(reply) and reply.content != self._written(reply)):
            return list(self.extended(transcript, reply, [])[0].turns)
        return [*transcript.turns, transcript.reply_turn(reply)]

    def _forms(self, transcript: Transcript, reply: Candidate) -> Iterator[Message]:
        """The reply in its parts, and then as the text that was written, for a template that would lose or alter it."""
        yield transcript.reply_turn(reply)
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


def _for_any_template(turn: Message) -> Message:
    """Templates read a turn's reasoning under different names, so it is given under each."""
    return turn | dict.fromkeys(REASONING_KEYS, turn["reasoning_content"]) if "reasoning_content" in turn else turn


def _badness(request: Request | Result) -> int:
    """A request is best. A form that is only too long says more than one that the template refuses."""
    return 0 if isinstance(request, Request) else 1 if request.error_code == "prompt_too_long" else 2
