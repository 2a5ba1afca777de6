"""Ids for earlier tool calls, for the templates that take only ids of nine characters, as Mistral's do."""

from collections import deque

from draftline.errors import RowError
from draftline.prompts.chat.messages import Message
from draftline.prompts.chat.options import NO_OPTIONS
from draftline.prompts.chat.template import ChatTemplate

_LENGTH = 9


def needs_short_ids(template: ChatTemplate) -> bool:
    """Whether the template refuses a call with a longer id, yet takes the same call with a short one."""

    def takes(call_id: str) -> bool:
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "a", "tool_call_id": call_id},
        ]
        try:
            template.render(messages, NO_OPTIONS)
        except RowError:
            return False
        return True

    return not takes("a" * 2 * _LENGTH) and takes("a" * _LENGTH)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """The messages with their calls numbered, unless every id fits already.

    A result keeps to the call that it names. One that names none answers the oldest call that is still open.
    """
    ids = [call.get("id") for message in messages for call in message.get("tool_calls", ())]
    ids += [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
    if all(isinstance(each, str) and len(each) == _LENGTH for each in ids):
        return messages
    renamed, count = [], 0
    unanswered: deque[tuple[object, str]] = deque()  # the newest turn's calls: each one's given id and its new one
    for message in messages:
        if calls := message.get("tool_calls"):
            new_ids = [f"call{count + at:05d}" for at in range(len(calls))]
            count += len(calls)
            unanswered = deque(zip((call.get("id") for call in calls), new_ids, strict=True))
            calls = [{**call, "id": new_id} for call, new_id in zip(calls, new_ids, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            answered = next((pair for pair in unanswered if pair[0] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(answered)
            message = {**message, "tool_call_id": answered[1]}
        renamed.append(message)
    return renamed
