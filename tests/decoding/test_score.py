import random

import pytest
import torch

import draftline
from draftline.models.decoder import Decoder
from tests.engines import assert_scores_match, make_engine, reference_logprobs, reference_model, request, run

RNG = random.Random(0)
PROMPT = RNG.choices(range(256), k=70)
CONTINUATIONS = [RNG.choices(range(256), k=length) for length in (1, 2, 45, 7)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("pages", [4, 64])
def test_continuations_are_scored_as_one_plain_pass_scores_them(tiny, architecture, pages):
    engine = make_engine(tiny(architecture), pages=pages, slots=pages, prefill=16)
    scoring = request(PROMPT, continuations=CONTINUATIONS, strategy="score", prompt_logprobs=True, top_logprobs=2)
    for _ in range(2):  # the second time, the prompt is cached but must still be scored
        [result] = run(engine, scoring)
        assert [candidate.token_ids for candidate in result.candidates] == CONTINUATIONS
        for candidate in result.candidates:
            expected = assert_scores_match(tiny(architecture), candidate)
            assert candidate.top_token_ids == expected.topk(2).indices.tolist()
            assert (candidate.finish_reason, candidate.sampling_logprobs) == ("scored", None)
    assert engine.stats()["generated_tokens"] == 0


def test_candidates_share_the_prompts_prefill(tiny, monkeypatch):
    engine, forward, sizes = make_engine(tiny()), Decoder.forward, []
    monkeypatch.setattr(
        Decoder, "forward", lambda self, batch, memory: sizes.append(len(batch.owners)) or forward(self, batch, memory)
    )
    run(engine, request(PROMPT, continuations=CONTINUATIONS, strategy="score"))
    assert sum(sizes) == len(PROMPT) + sum(len(tokens) - 1 for tokens in CONTINUATIONS)


def test_text_on_either_side_of_the_boundary_is_tokenised_apart(tiny):
    with draftline.LLM(tiny()) as llm:
        joined, alone = llm.generate(["aQ", "aQx"], strategy="score", continuations=[["x", "Qx"], None])
    assert [len(candidate.token_ids) for candidate in joined.candidates] == [1, 1]
    assert len(joined.prompt_token_ids) == len(alone.prompt_token_ids) == 3  # BOS, a, and Q or the merged Qx
    assert [candidate.text for candidate in joined.candidates] == ["x", "Qx"]
    [whole] = alone.candidates
    assert whole.token_ids == whole.prompt_token_ids[1:]
    expected = reference_logprobs(tiny(), whole.prompt_token_ids)[[0, 1], whole.token_ids]
    assert whole.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_full_length_prompt_with_a_huge_vocabulary_is_scored_in_chunks(tiny, monkeypatch):
    folder = tiny(vocab_size=250_000, hidden_size=16, max_position_embeddings=600)
    prompt, logits, sizes = RNG.choices(range(250_000), k=600), Decoder.logits, []
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: sizes.append(len(hidden)) or logits(self, hidden))
    with draftline.LLM(folder) as llm:
        sizes.clear()
        fits, too_long = llm.generate([prompt, [*prompt, 1]], strategy="score")
    assert too_long.error_code == "prompt_too_long"
    assert len(fits.candidates[0].token_logprobs) == sum(sizes) == 599
    assert max(sizes) <= 48
    with torch.no_grad():
        last = reference_model(folder)(torch.tensor([prompt[:-1]]), logits_to_keep=1).logits[0, 0].log_softmax(0)
    assert fits.candidates[0].token_logprobs[-1] == pytest.approx(last[prompt[-1]].item(), abs=1e-3)
