"""Images in the native engine, against transformers and against the same row run alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from draftline.configs import DecodingConfig, ModelConfig
from draftline.errors import invalid_row
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.processors import image_processor
from draftline.prompts.encoder import PromptEncoder
from tests.engines import make_engine, run
from tests.tiny import EOS, VOCAB
from tests.tiny_vision import (
    VISION_FAMILIES,
    ask,
    assert_scores_match,
    picture,
    reference_inputs,
    reference_model,
)

ONE = ask(picture(1), "What is this?")
TWO = ask("A long look at the first one: ", picture(2, 30, 70), " and then at ", picture(3, 64, 48), "Which is larger?")


@pytest.fixture(params=VISION_FAMILIES)
def folder(request, vision_checkpoint):
    return vision_checkpoint(request.param)


def encoded(folder, messages, row_id="0", **decoding):
    # A sampled placeholder is an ordinary token here, but transformers would want an image for it.
    settings = {"max_tokens": 12, "ignore_eos": True, "logit_bias": {VOCAB: -100}} | decoding
    return PromptEncoder(Checkpoint.open(ModelConfig(name=folder))).request(
        row_id, messages, DecodingConfig.parse(settings)
    )


@pytest.mark.parametrize("page_size", [None, 4], ids=["tuned", "portable"])
def test_logprobs_are_those_of_transformers(folder, page_size):
    engine = make_engine(folder, page_size=page_size, prefill=23)
    requests = [encoded(folder, each, n=2, temperature=1, prompt_logprobs=True) for each in (ONE, TWO)]
    for messages, result in zip((ONE, TWO), run(engine, *requests), strict=True):
        for candidate in result.candidates:
            assert_scores_match(folder, messages, candidate)
    assert engine.stats()["images_embedded"] == 3


def test_beams_are_those_of_transformers(folder):
    request = encoded(folder, TWO, strategy="beam", num_beams=3, n=3, max_tokens=6, ignore_eos=False, logit_bias={})
    (result,) = run(make_engine(folder), request)
    expected = reference_model(folder).generate(
        **reference_inputs(folder, TWO), num_beams=3, num_return_sequences=3, max_new_tokens=6, do_sample=False
    )
    padded = [each.token_ids + [EOS] * (6 - len(each.token_ids)) for each in result.candidates]
    assert padded == expected[:, len(request.prompt_token_ids) :].tolist()


def test_preempted_beams_and_drafts_are_still_those_of_transformers(vision_checkpoint):
    folder = vision_checkpoint("qwen3_5")
    beams = encoded(folder, TWO, strategy="beam", num_beams=3, n=3, max_tokens=20)
    greedy = [encoded(folder, each, temperature=0, max_tokens=40) for each in (TWO, ONE)]
    engine = make_engine(folder, method="mtp", adaptive=False, prefill=31, pages=9)
    results = run(engine, *greedy, beams)
    assert engine.stats()["preemptions"] and engine.stats()["accepted_tokens"]
    for messages, result in zip((TWO, ONE, TWO), results, strict=True):
        for candidate in result.candidates:
            assert_scores_match(folder, messages, candidate)
    assert results[-1].candidates == run(make_engine(folder), beams)[0].candidates


def test_a_row_keeps_its_bits_in_any_batch_and_through_preemption(folder):
    prompts = [ONE, TWO, ask(picture(4), "What is this?"), ask("No image here."), ask(picture(1), "And now?")]
    requests = [encoded(folder, each, str(at), n=2, temperature=1, max_tokens=40) for at, each in enumerate(prompts)]
    alone = [run(make_engine(folder), each)[0].candidates for each in requests]
    for options in ({}, {"prefill": 7}, {"bucket_tokens": 16, "prefill": 9}, {"pages": 13}):
        engine = make_engine(folder, **options)
        assert [result.candidates for result in run(engine, *requests)] == alone
    assert engine.stats()["preemptions"]


@pytest.mark.parametrize("method", ["mtp", "lookup"])
def test_drafts_after_an_image_change_nothing(vision_checkpoint, method):
    folder = vision_checkpoint("qwen3_5")
    request = encoded(folder, TWO, temperature=0, max_tokens=40)
    (plain,), (drafted,) = (
        run(make_engine(folder, prefill=31, **options), request)
        for options in ({}, {"method": method, "adaptive": False})
    )
    assert drafted.candidates == plain.candidates
    assert drafted.accepted_tokens
    assert_scores_match(folder, TWO, drafted.candidates[0])


@pytest.mark.parametrize("before", ["", "x" * 18, "x" * 50])
def test_the_cache_is_shared_by_the_same_image_and_never_by_another(folder, before):
    """The text before moves the image across the edges of pages, so that whole and partial ones are both tried."""

    def question(seed):
        return encoded(folder, ask(before, picture(seed, 64, 48), "Say what this is, at some length."), temperature=0)

    engine = make_engine(folder)
    first = [run(engine, question(1))[0] for _ in range(3)]  # recurrent state is kept from the second on
    cached = engine.stats()["cached_prompt_tokens"]
    assert cached >= question(1).images[0].end
    assert first[0].candidates == first[2].candidates
    (other,) = run(engine, question(2))
    assert other.prompt_token_ids == first[0].prompt_token_ids
    assert engine.stats()["cached_prompt_tokens"] - cached <= question(2).images[0].start
    assert other.candidates == run(make_engine(folder), question(2))[0].candidates != first[0].candidates


def test_an_image_that_can_no_longer_be_read_fails_only_its_rows(folder):
    def gone():
        raise invalid_row("the file is gone")

    sound, lost = encoded(folder, ONE, temperature=0), encoded(folder, TWO, temperature=0)
    expected = [run(make_engine(folder), each)[0].candidates for each in (sound, lost)]
    first, second = lost.images
    broken = replace(lost, images=(first, replace(second, image=replace(second.image, read=gone))))
    results = run(make_engine(folder, prefill=50), sound, broken, lost)
    assert results[1].error == "invalid_row: the file is gone"
    assert [results[0].candidates, results[2].candidates] == expected


@pytest.mark.parametrize(
    "options", [{}, {"size": {"longest_edge": 41}}, {"do_resize": False}, {"do_image_splitting": False}]
)
def test_tiles_are_counted_as_the_image_processor_cuts_them(vision_checkpoint, options):
    processor = image_processor(Checkpoint.open(ModelConfig(name=vision_checkpoint("idefics3"), image_options=options)))
    for width, height in [(1, 1), (48, 16), (3, 90), *np.random.default_rng(0).integers(2, 100, (60, 2)).tolist()]:
        tiles, grid = processor._tower_inputs(picture(0, width, height))
        layout = processor.layout(width, height)
        assert (layout.grid, layout.tokens.count(VOCAB)) == (grid, 4 * len(tiles))


def test_an_adapter_is_merged_into_the_tower_too(vision_checkpoint, tmp_path):
    import peft
    import transformers

    from draftline import LLM

    folder = vision_checkpoint("idefics3")
    torch.manual_seed(0)
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["q_proj", "fc1", "proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for file in Path(folder).iterdir():
        if not (tmp_path / "merged" / file.name).exists():
            (tmp_path / "merged" / file.name).write_bytes(file.read_bytes())
    with LLM(folder, adapter=tmp_path / "adapter", engine={"backend": "native", "kv_cache_gib": 0.01}) as llm:
        (result,) = llm.generate([ONE], max_tokens=4, temperature=0)
    assert_scores_match(str(tmp_path / "merged"), ONE, result.candidates[0])
