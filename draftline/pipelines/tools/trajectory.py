"""The replies of one run of tools as one candidate."""

import json
from collections.abc import Sequence
from typing import Any

from draftline.decoding.types import Candidate, FinishReason, length_normalised
from draftline.prompts.conversation import Message

PER_TOKEN = ("token_logprobs", "sampling_logprobs", "top_token_ids", "top_logprobs")


def joined(
    replies: Sequence[Candidate], turns: list[Message], unanswered: FinishReason | None, length_penalty: float
) -> Candidate:
    """`unanswered` says why the last reply's calls got no results, if it has calls that got none."""
    last = replies[-1]
    values: dict[str, Any] = vars(last) | {
        "turns": json.dumps(turns, ensure_ascii=False).encode(errors="backslashreplace").decode(),  # lone surrogates
        "tool_calls": [call for reply in replies for call in reply.tool_calls or ()] or None,
    }
    if unanswered:
        values |= {"finish_reason": unanswered, "content": ""}
    if len(replies) > 1:
        values |= {name: _total(replies, name) for name in ("prompt_tokens", "completion_tokens", "logprob")}
        has_tokens = all(reply.prompt_token_ids and reply.token_ids is not None for reply in replies)
        values |= (
            _aligned(replies) if has_tokens else {name: _total(replies, name) for name in ("token_ids", *PER_TOKEN)}
        )
        logprob, length = values["logprob"], values["completion_tokens"]
        values["score"] = None if logprob is None else length_normalised(logprob, length or 1, length_penalty)
    return Candidate(**values)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _aligned(replies: Sequence[Candidate]) -> dict[str, Any]:
    """The last turn's whole sequence, cut where the first prompt ends. Only a token that the model wrote has scores.

    Each turn's sequence usually begins with the whole of the one before. Where a template has rewritten a turn, the
    tokens from the first change on are the template's.
    """
    first, whole = replies[0], [*replies[-1].prompt_token_ids, *replies[-1].token_ids]
    start = min(shared_length(reply.prompt_token_ids, first.prompt_token_ids) for reply in replies)
    columns: dict[str, Any] = {
        name: None if getattr(first, name) is None else [None] * len(whole) for name in PER_TOKEN
    }
    for reply in replies:
        begin = len(reply.prompt_token_ids)
        kept = max(shared_length([*reply.prompt_token_ids, *reply.token_ids], whole) - begin, 0)
        for name, column in columns.items():
            if column is not None:
                column[begin : begin + kept] = getattr(reply, name)[:kept]
    return {name: column and column[start:] for name, column in columns.items()} | {
        "prompt_token_ids": whole[:start],
        "token_ids": whole[start:],
        "prompt_logprobs": first.prompt_logprobs and first.prompt_logprobs[: max(start - 1, 0)],
    }


def _total(replies: Sequence[Candidate], name: str) -> Any:
    """The sum of a column of numbers or lists. None unless every reply has it, since a server may give none."""
    values = [getattr(reply, name) for reply in replies]
    return None if None in values else sum(values[1:], values[0])
