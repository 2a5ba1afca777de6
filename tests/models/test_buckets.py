"""Steps padded to buckets give what unpadded ones give."""

import random
from unittest import mock

import pytest

from draftline.engine.native.engine import NativeEngine
from tests.engines import assert_scores_match, make_engine, make_parts, request, run
from tests.tiny import LOUD

KINDS = [{"n": 2}, {"temperature": 0, "prompt_logprobs": True}, {"strategy": "beam", "num_beams": 3}, {"top_p": 0.9}]


def traffic():
    rng = random.Random(0)
    prompts = [rng.choices([*LOUD, 7], k=rng.randint(1, 60)) for _ in range(8)]
    return [
        request(prompt, str(row), max_tokens=rng.randint(5, 30), **KINDS[row % 4]) for row, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("page_size", [None, 16], ids=["tuned", "portable"])
@pytest.mark.parametrize(("family", "method"), [("qwen3", "off"), ("gemma4_moe", "lookup"), ("qwen3_5", "mtp")])
def test_padded_steps_equal_unpadded_ones(tiny, family, method, page_size):
    folder = tiny(family, loud=True)
    options = {"method": method, "adaptive": False, "page_size": page_size, "pages": 14, "prefill": 40}
    expected = run(make_engine(folder, **options), *traffic())
    parts = make_parts(folder, bucket_tokens=32, **options)
    engine, buckets = NativeEngine(parts), parts.runner.buckets
    with mock.patch.object(buckets, "forward", wraps=buckets.forward) as forward:
        actual = run(engine, *traffic())

    batches = [call.args[0] for call in forward.call_args_list]
    assert 0 < len(batches) < engine.stats()["steps"]  # the larger steps are left as they are
    padded = [batch for batch in batches if len(batch.owners) not in buckets.sizes]
    assert padded
    assert any(batch.drafts.any() for batch in padded) == (method != "off")
    if page_size is None:
        assert actual == expected
    for ours, theirs in zip(actual, expected, strict=True):
        assert [c.token_ids for c in ours.candidates] == [c.token_ids for c in theirs.candidates]
        assert_scores_match(folder, ours.candidates[0])
