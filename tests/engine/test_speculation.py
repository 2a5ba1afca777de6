import random
from array import array
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import draftline
from draftline.engine.native.drafters.economics import StepCost
from draftline.engine.native.drafters.lookup import SuffixIndex
from draftline.engine.native.engine import NativeEngine
from tests.engines import assert_scores_match, make_engine, make_parts, reference_logprobs, request, run
from tests.tiny import EOS, LOUD, VOCAB, make_tokenizer

VARIED = [
    {"temperature": 0},
    {"n": 3, "top_logprobs": 2, "prompt_logprobs": True},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.01},
    {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.05},
    {"no_repeat_ngram_size": 6, "temperature": 0.3},
    {"logit_bias": {EOS: 4.0}, "min_tokens": 9, "n": 2},
    {"stop": ["abba", "aaab"], "stop_token_sequences": [[65, 65, 65, 64, 65]], "n": 3},
    {"regex": "(a{1,3}b){8}"},
    {"strategy": "beam", "num_beams": 3},
]


@pytest.fixture
def no_clock(monkeypatch):
    """Draft lengths follow the costs that a test scripts, and not how busy the machine is."""
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    monkeypatch.setattr(
        "draftline.engine.native.drafters.mtp.time", SimpleNamespace(perf_counter=count(step=0.5).__next__)
    )


def copying(text, **decoding):
    """A request whose model is forced to repeat the prompt, so that lookup's drafts are all right."""
    tokens = make_tokenizer().encode(text, add_special_tokens=False)

    def force(output, logits):
        return logits + 1e4 * (torch.arange(len(logits)) == tokens[len(output) % len(tokens)])

    return replace(request(tokens, **decoding), logits_processor=force)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=120), st.integers(1, 5))
def test_the_index_finds_the_longest_repeated_suffix(tokens, stride):
    index = SuffixIndex()
    for end in range(1, len(tokens) + 1, stride):
        seen = bytes(tokens[:end])
        length, source = index.longest_match(array("i", tokens[:end]))
        assert length == max(size for size in range(end) if seen[end - size :] in seen[:-1])
        assert length == 0 or (source < end and seen[source - length : source] == seen[-length:])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.lists(st.integers(0, 3), max_size=8))
def test_the_index_follows_a_match_through_drafts(tokens, drafts):
    index, known, whole = SuffixIndex(), bytes(tokens), bytes(tokens + drafts)
    index.longest_match(array("i", tokens))
    length, source = index.match_after(drafts)
    earlier = known if drafts else known[:-1]
    assert length == max(size for size in range(len(whole)) if whole[len(whole) - size :] in earlier)
    assert length == 0 or (source < len(whole) and known[source - length : source] == whole[-length:])


@pytest.mark.parametrize("pages", [5, 200])
@pytest.mark.parametrize(
    ("architecture", "method", "adaptive"),
    [("llama", "lookup", False), ("qwen3_5", "lookup", False), ("qwen3_5", "mtp", False), ("qwen3_5", "auto", True)],
)
def test_speculation_changes_no_token_and_no_score(tiny, architecture, method, adaptive, pages, no_clock):
    folder, rng = tiny(architecture, loud=True), random.Random(0)
    prefix = rng.choices([*LOUD, 1, 2], k=45)
    requests = [request(prefix + rng.choices(LOUD, k=i), str(i), max_tokens=60, **own) for i, own in enumerate(VARIED)]
    plain = run(make_engine(folder, max_length=96), *requests)
    parts = make_parts(folder, method=method, adaptive=adaptive, pages=pages, slots=pages, prefill=20, max_length=96)
    engine = NativeEngine(replace(parts, cost=StepCost(lambda tokens: 10 + tokens / 10, 64)))
    for expected, result in zip(plain, run(engine, *requests), strict=True):
        assert result.candidates == expected.candidates
        assert_scores_match(folder, result.candidates[0])
    stats = engine.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["cached_prompt_tokens"] > 0 or pages == 5
    assert (stats["preemptions"] > 0) == (pages == 5)
    assert len(plain[0].candidates[0].token_ids) == 96 - 45  # it ran into the context limit


def engine_with_scripted_head(folder, monkeypatch, script, token_ids=None, **speculation):
    """`script(tokens)` gives the head's logits after a row's tokens and drafts, over the whole vocabulary."""
    parts = make_parts(folder, **{"method": "mtp", "adaptive": False} | speculation)
    head, chains = parts.runner.head, {}

    def draft(batch, inputs, depth, cache):
        sequences = {id(held.block_table): sequence for sequence, held in engine._blocks.allocations.items()}
        rows = [(sequences[id(span.block_table)], span) for span in batch.spans]
        chains.update({own: chains[own] + span.tokens if depth else own.tokens.tolist() for own, span in rows})
        logits = torch.stack([script(chains[own]) for own, _ in rows]).to(inputs.device)
        return logits if token_ids is None else logits[:, head.draft_token_ids], inputs

    monkeypatch.setattr(head, "draft", draft)
    monkeypatch.setattr(head, "draft_temperature", 1.0)
    monkeypatch.setattr(head, "draft_token_ids", token_ids and torch.tensor(token_ids, device=parts.runner.device))
    engine = NativeEngine(parts)
    return engine


def test_a_perfect_head_is_always_right_on_sampled_rows(tiny, monkeypatch):
    folder, banned = tiny("qwen3_5"), dict.fromkeys(range(3), -100)  # the head lacks these three tokens
    engine = engine_with_scripted_head(
        folder, monkeypatch, lambda tokens: reference_logprobs(folder, tokens)[-1], range(3, VOCAB)
    )
    kinds = [{"n": 2, "seed": 5}, {"temperature": 0}, {"temperature": 1.5, "top_k": 20}, {"top_p": 0.5, "min_p": 0.2}]
    requests = [request([4] * (1 + i), str(i), max_tokens=11, logit_bias=banned, **own) for i, own in enumerate(kinds)]
    requests[0] = replace(requests[0], indices=(3, 7))
    run(engine, *requests)
    stats = engine.stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] >= 32


@pytest.mark.parametrize("knows", ["nothing", "everything"])
def test_a_chain_learns_whether_to_trust_the_head_or_lookup(tiny, monkeypatch, knows):
    """The text is random over three tokens, so lookup is mostly wrong, or else a cycle that the head cannot see."""
    rng = random.Random(0)
    text = [0, 1, 2, *(rng.choices(range(3), k=130) if knows == "everything" else [0, 1, 2] * 44)]

    def peak(token, height):
        return height * (torch.arange(VOCAB) == token)

    def script(tokens):  # the wrong head is sure of itself, and the right one is not
        return peak(text[len(tokens)], 1.0) if knows == "everything" else peak(9, 20.0)

    engine = engine_with_scripted_head(tiny("qwen3_5"), monkeypatch, script, method="auto")
    row = request(text[:3], temperature=0, max_tokens=120)
    monkeypatch.setattr(
        "draftline.engine.native.picking.picker.apply_processors",
        lambda scores, queries: scores.add_(torch.stack([peak(text[q.position + 1], 1e4) for q in queries])),
    )
    monkeypatch.setattr("draftline.engine.native.picking.picker.has_processors", bool)
    results = [run(engine, replace(row))[0] for _ in range(2)]
    assert results[1].candidates[0].token_ids == text[3:123]
    assert results[1].accepted_tokens > 0.7 * results[1].drafted_tokens  # a row's first steps have no match yet


@pytest.mark.parametrize("max_tokens", [5, 20])
def test_a_stop_inside_accepted_drafts_ends_the_row_there(tiny, max_tokens):
    engine = make_engine(tiny())
    [result] = run(engine, copying("abcdefghij", prompt_lookup_num_tokens=6, stop="d", max_tokens=max_tokens))
    [candidate] = result.candidates
    assert (candidate.text, candidate.finish_reason) == ("abc", "stop")
    assert len(candidate.token_ids) == len(candidate.token_logprobs) == engine.stats()["generated_tokens"] == 4
    assert (result.drafted_tokens, result.accepted_tokens) == (min(6, max_tokens - 2), 3)
    assert engine.stats()["steps"] == 2


def test_drafts_stop_at_max_tokens_and_at_eos(tiny):
    requests = copying("abcdef", max_tokens=2), copying("abc</s>def")
    short, ended = run(make_engine(tiny(), method="lookup", max_draft_tokens=3, adaptive=False), *requests)
    assert [(c.text, c.finish_reason) for c in short.candidates] == [("ab", "length")]
    assert [(c.text, c.finish_reason, c.token_ids[3:]) for c in ended.candidates] == [("abc", "stop", [EOS])]
    assert ended.accepted_tokens == 2


@pytest.mark.parametrize(("seconds", "speculates"), [(lambda tokens: 20 + tokens / 10, True), (float, False)])
def test_drafts_are_made_only_when_steps_have_room(tiny, seconds, speculates, no_clock):
    engine = NativeEngine(replace(make_parts(tiny(), method="lookup"), cost=StepCost(seconds, 64)))
    [result] = run(engine, copying("the quick brown fox", max_tokens=100))
    assert result.accepted_tokens > 80 if speculates else result.drafted_tokens == 0


def test_drafting_fades_when_it_keeps_failing(tiny, no_clock):
    engine = NativeEngine(replace(make_parts(tiny("qwen3_5"), method="auto"), cost=StepCost(lambda n: 4 + n, 64)))
    unforeseeable = {"temperature": 0, "no_repeat_ngram_size": 1, "ignore_eos": True}
    drafted = [run(engine, request([first], **unforeseeable))[0].drafted_tokens for first in (1, 2)]
    assert drafted[1] <= 3


def test_step_cost_recovers_from_a_disturbed_measurement():
    cost = StepCost(lambda tokens: 500.0, 16)
    cost.observe(4, 20)
    assert cost([1, 4, 8, 32]).tolist() == [20, 20, 40, 160]


def test_mtp_without_a_head_is_refused(tiny):
    with pytest.raises(draftline.RefusedError, match="train-head"):
        draftline.LLM(tiny(), speculation={"method": "mtp"})
