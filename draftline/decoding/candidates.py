"""Building a candidate from its picks, the same on every backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from draftline.configs import DecodingConfig
from draftline.decoding.sequence import Pick
from draftline.decoding.stops import Stops
from draftline.decoding.types import Candidate, FinishReason, Request, length_normalised


def build_candidate(
    request: Request,
    stops: Stops,
    index: int,
    picks: Sequence[Pick],
    reason: FinishReason,
    *,
    prompt_picks: Sequence[Pick],
    knows_sampling: bool = True,
) -> Candidate:
    """Builds a finished candidate.

    `knows_sampling` is false where a backend cannot tell the distribution that a token was drawn from.
    """
    decoding, tokens = request.decoding, [pick.token for pick in picks]
    logprobs, processed = [pick.logprob for pick in picks], [pick.processed_logprob for pick in picks]
    ranked = processed if decoding.strategy == "beam" else logprobs
    top_token_ids, top_logprobs = top_columns(decoding, picks)
    return Candidate(
        id=request.id,
        index=index,
        text=stops.decode(tokens) if reason == "scored" else stops.text(tokens),
        token_ids=tokens,
        token_logprobs=logprobs,
        sampling_logprobs=processed if decoding.strategy == "sample" and knows_sampling else None,
        logprob=sum(logprobs),
        score=length_normalised(sum(ranked), len(picks), decoding.length_penalty),
        finish_reason=reason,
        prompt_token_ids=request.prompt_token_ids,
        prompt_logprobs=[pick.logprob for pick in prompt_picks] if decoding.prompt_logprobs else None,
        top_token_ids=top_token_ids,
        top_logprobs=top_logprobs,
    )


def top_columns(decoding: DecodingConfig, picks: Sequence[Pick]) -> tuple[Any, Any]:
    """The best tokens and their logprobs, each [positions, top_logprobs], or None twice if none were asked for."""
    if not decoding.top_logprobs:
        return None, None
    return (
        np.array([pick.top_token_ids for pick in picks], np.int32),
        np.array([pick.top_logprobs for pick in picks], np.float32),
    )
