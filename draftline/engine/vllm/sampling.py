"""Decoding settings as what vLLM is asked to do."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import Grammars, grammar_of
from draftline.decoding.types import PromptImage, Request

_RESHAPING = (
    *("temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_UNSEEN = (*_RESHAPING, "min_tokens", "max_thinking_tokens")
_PLAIN = DecodingConfig()


@dataclass(frozen=True)
class Submission:
    """One vLLM request: its prompt, its `SamplingParams` and its `StructuredOutputsParams`."""

    tokens: list[int]
    sampling: dict[str, Any]
    constraint: dict[str, Any] | None = None
    images: tuple[PromptImage, ...] = ()


def to_sample(
    request: Request, index: int, *, max_tokens: int, eos_token_ids: frozenset[int], constraint: dict[str, Any] | None
) -> Submission:
    """Makes the vLLM request for one sample. Each has its own, so that it has its own seed and can be stopped alone."""
    decoding = request.decoding
    scores_prompt = decoding.prompt_logprobs and index == request.sample_indices[0]
    sampling = {key: getattr(decoding, key) for key in _RESHAPING} | {
        "logit_bias": decoding.logit_bias or None,
        "seed": _sample_seed(decoding.seed, request.id, index),
        "max_tokens": max_tokens,
        "min_tokens": 0 if decoding.ignore_eos else min(decoding.min_tokens, max_tokens),  # there it only bans EOS
        "ignore_eos": decoding.ignore_eos,
        "stop_token_ids": sorted(eos_token_ids),
        "logprobs": decoding.top_logprobs,
        "prompt_logprobs": decoding.top_logprobs if scores_prompt else None,
    }
    return Submission(request.prompt_token_ids, sampling, constraint, request.images)


def to_score(tokens: list[int], top_logprobs: int, images: tuple[PromptImage, ...] = ()) -> Submission:
    """Score every token from the second on.

    vLLM must generate something, so the last token is forced rather than given. That lets it sit at the context limit.
    """
    sampling = {"temperature": 0.0, "max_tokens": 1, "allowed_token_ids": tokens[-1:]}
    return Submission(
        tokens[:-1], sampling | {"logprobs": top_logprobs, "prompt_logprobs": top_logprobs}, images=images
    )


def knows_sampling_logprobs(decoding: DecodingConfig) -> bool:
    """Whether the distribution that a token was drawn from is known.

    vLLM reports one distribution, and we ask for the model's own. So this holds only if a row is greedy, or nothing
    reshapes its distribution.
    """
    reshaped = any(getattr(decoding, key) != getattr(_PLAIN, key) for key in _UNSEEN)
    return decoding.temperature == 0 or not (reshaped or decoding.constrained)


def _sample_seed(seed: int, row_id: str, index: int) -> int:
    digest = hashlib.sha256(json.dumps([seed, row_id, index]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def constraint_of(request: Request, grammars: Grammars) -> dict[str, Any] | None:
    """The native engine's own grammar, whitespace bounds included, in the two forms that vLLM hands to llguidance.

    Reasoning and its budget are part of the grammar, so vLLM needs no reasoning parser for the model.
    """
    grammar = grammars.lark_for(request) or grammar_of(request.decoding)
    if grammar is None or not grammar.startswith("{"):
        return {"grammar": grammar} if grammar else None
    (inner,) = json.loads(grammar)["grammars"]
    return {"grammar": inner["lark_grammar"]} if inner.get("lark_grammar") else {"json": inner["json_schema"]}
