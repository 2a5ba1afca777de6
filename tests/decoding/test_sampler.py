import hashlib
import math

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from draftline.decoding import sampler
from draftline.decoding.noise import BLOCK, SAMPLER_VERSION, candidate_key, streams
from draftline.engine.native.picking import cpu_sampler

pytestmark = pytest.mark.parametrize("implementation", [cpu_sampler, sampler], ids=["cpu", "portable"])

FILTERS = [
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (1.5, 40, 1.0, 0.0),
    (0.8, 0, 1.0, 0.05),
    (1.3, 100, 0.8, 0.02),
    (1.0, 1, 1.0, 0.0),
    (1.0, 5000, 1e-6, 0.0),
]
GOLDEN_KEYS = [1132200390667177452, 13116453433145850627]
GOLDEN_TOKENS = [
    [636, 147, 797, 333, 251, 939, 939],
    [769, 671, 161, 360, 292, 939, 939],
    [454, 87, 939, 420, 816, 939, 939],
]


def draws(settings, position=0):
    keys = [candidate_key(7, "row", index) for index in range(len(settings))]
    columns = np.array(settings, np.float64).T.copy()
    return sampler.SamplingParams(*columns, streams(keys, [position] * len(keys)))


def warped(logits, temperature, top_k, top_p, min_p):
    """The log-probabilities that transformers would sample from."""
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].log_softmax(0)


@pytest.mark.parametrize("settings", FILTERS)
def test_frequencies_and_logprobs_follow_transformers_warpers(implementation, settings):
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(1))
    expected, count = warped(logits, *settings), 8000
    tokens, logprobs = implementation.sample(logits.repeat(count, 1), draws([settings] * count))
    torch.testing.assert_close(logprobs.double(), expected[tokens], atol=1e-4, rtol=0)
    wanted, observed = expected.exp() * count, tokens.bincount(minlength=700).double()
    rare = wanted < 10
    cells = [(observed[rare].sum(), wanted[rare].sum()), *zip(observed[~rare], wanted[~rare], strict=True)]
    cells = [cell for cell in cells if cell[1] > 0]
    assert len(cells) == 1 or chisquare(*np.array(cells).T).pvalue > 1e-3


def test_mixed_rows_match_a_plain_reading_of_the_algorithm(implementation):
    def mix(state, counter):
        z = (state + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def plain(probabilities, index):
        key = int.from_bytes(hashlib.blake2b(f'[7, "row", {index}]'.encode(), digest_size=8).digest(), "little")

        def race(masses, first):
            noise = [-math.log(((mix(mix(key, 5), first + c) >> 12) + 0.5) / 2**52) for c in range(len(masses))]
            return int(np.argmax(np.array(masses) / noise))

        blocks = probabilities.split(BLOCK)
        block = race([part.sum().item() for part in blocks], BLOCK)
        return block * BLOCK + race(blocks[block].tolist(), 0)

    assert mix(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from a zero seed
    settings = [*FILTERS, (0, 3, 0.5, 0.1)] * 5
    logits = 2 * torch.randn(len(settings), 1500, generator=torch.Generator().manual_seed(2))
    expected = [
        plain(warped(row, *own).exp(), index) if own[0] else row.argmax().item()
        for index, (row, own) in enumerate(zip(logits, settings, strict=True))
    ]
    assert implementation.sample(logits, draws(settings, position=5))[0].tolist() == expected


def test_a_draft_is_the_sample_and_its_confidence_is_its_share_of_the_noisy_softmax(implementation):
    settings = [*FILTERS, (0, 3, 0.5, 0.1)] * 3
    logits = 3 * torch.randn(len(settings), 700, generator=torch.Generator().manual_seed(3))
    logits[:, 1::3] = logits[:, 256:512] = -math.inf  # as for a head that drafts from part of the vocabulary
    params = draws(settings)
    tokens, confidences = implementation.draft(logits, params)
    assert tokens.tolist() == implementation.sample(logits, params)[0].tolist()

    def share(masses, noise, temperature):
        return (temperature * (masses.log() - noise[: len(masses)].log())).softmax(0).max()

    noises = torch.from_numpy(params.noise(700))
    for row, own, noise, token, confidence in zip(logits, settings, noises, tokens, confidences, strict=True):
        expected = row.softmax(0).max()
        if temperature := own[0]:
            blocks = warped(row, *own).exp().split(BLOCK)
            masses = torch.stack([block.sum() for block in blocks])
            expected = share(masses, noise[BLOCK:], temperature) * share(blocks[token // BLOCK], noise, temperature)
        assert confidence.item() == pytest.approx(expected.item(), abs=1e-4)


def test_golden_vectors(implementation):
    """Stored outputs rely on these. Changing one needs a new SAMPLER_VERSION."""
    assert SAMPLER_VERSION == 1
    assert [candidate_key(0, "0", 0), candidate_key(-3, "é:1", 2)] == GOLDEN_KEYS
    logits = (torch.arange(1000) * 37 % 101 / 20).repeat(len(FILTERS), 1) + torch.arange(1000) / 3001
    tokens = [implementation.sample(logits, draws(FILTERS, position))[0].tolist() for position in (0, 1, 1000)]
    assert tokens == GOLDEN_TOKENS


def test_a_row_with_no_possible_token_is_flagged(implementation):
    logits = torch.tensor([[-math.inf] * 3, [-math.inf] * 3, [-math.inf, 1, -math.inf], [2, 3, 1]])
    settings = [(0, 0, 1, 0), (1, 2, 0.5, 0), (1, 2, 0.5, 0), (1e-40, 0, 1, 0)]
    tokens, logprobs = implementation.sample(logits, draws(settings))
    np.testing.assert_array_equal(logprobs, [np.nan, np.nan, 0, 0])
    assert tokens[2:].tolist() == [1, 1]
