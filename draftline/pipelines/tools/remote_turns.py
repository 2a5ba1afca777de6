"""The turns of a model behind a URL. Its server gets each reply back as it gave it, with ids and signatures."""

from collections.abc import Sequence

from draftline.decoding.types import Candidate, Request, Result
from draftline.pipelines.tools.turns import Transcript
from draftline.prompts.chat.call_formats import call_format_of
from draftline.prompts.chat.replies import holds_broken_call
from draftline.prompts.conversation import Message
from draftline.prompts.rows import Encoder

# A server leaves a call that it cannot read in the content. Its model's format is unknown, and this is the usual one.
_USUAL_CALLS = call_format_of("<tool_call>")


class RemoteTurns:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def has_broken_call(self, reply: Candidate) -> bool:
        return holds_broken_call(_USUAL_CALLS, reply.content or "")

    def extended(
        self, transcript: Transcript, reply: Candidate, results: Sequence[str]
    ) -> tuple[Transcript, Request | Result]:
        assert reply.message
        calls = reply.message.get("tool_calls", [])
        readable = results[: len(calls)]
        answers = [
            {"role": "tool", "tool_call_id": call["id"], "content": result}
            for call, result in zip(calls, readable, strict=True)
        ]
        # Servers reject a tool's turn that answers no call, so the user tells of one that was unreadable.
        notices = [{"role": "user", "content": result} for result in results[len(calls) :]]
        stored = [transcript.reply_turn(reply), *transcript.tool_turns(reply, readable), *notices]
        longer = transcript.followed_by(stored, [reply.message, *answers, *notices])
        # Some servers reject a seed, so one is sent only if the user wrote it.
        return longer, longer.next_request(self.encoder, seeded="seed" in transcript.row.decoding.model_fields_set)

    def ended(self, transcript: Transcript, reply: Candidate) -> list[Message]:
        return [*transcript.turns, transcript.reply_turn(reply)]
