"""A stored candidate as chat messages."""

import json

from draftline.prompts.conversation import whole_conversation
from tests.chat_models import assistant, user

ASK = user("When?")
CLOCK = {"name": "clock", "arguments": "{}"}


def conversation(messages=(ASK,), **columns):
    return whole_conversation({"id": "a", "index": 0, "prompt_messages": json.dumps(messages), **columns})


def test_the_reply_or_all_turns_follow_the_prompt():
    assert conversation(content="Soon.", reasoning="Hm.") == [ASK, assistant("Soon.", reasoning_content="Hm.")]
    turns = [assistant("Let me see."), {"role": "tool", "content": "14:05"}, assistant("Soon.")]
    assert conversation(content="Soon.", turns=json.dumps(turns)) == [ASK, *turns]


def test_only_a_continued_turn_is_joined_to_its_beginning():
    begun, options = [ASK, assistant("At")], json.dumps({"continue_final_message": True})
    assert conversation(begun, content=" noon.") == [*begun, assistant(" noon.")]
    assert conversation(begun, content=" noon.", prompt_options=options) == [ASK, assistant("At noon.")]
    turns = json.dumps([assistant(" noon.")])
    assert conversation(begun, turns=turns, prompt_options=options) == [ASK, assistant("At noon.")]


def test_call_ids_repeat_and_differ_between_calls_candidates_and_turns():
    def ids(**changes):
        return [call["id"] for call in conversation(tool_calls=[CLOCK, CLOCK], **changes)[-1]["tool_calls"]]

    assert ids() == ids()
    assert len({*ids(), *ids(id="b"), *ids(index=1), *ids(messages=[user("And?")])}) == 8
