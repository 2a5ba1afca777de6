import random

import pytest

from draftline.pipelines.curation.overlap import ItemIndex
from tests.pipelines.curation.sets import shingles


def share_covered(item, text, ngram):
    words, size = item.split(), min(ngram, len(item.split()))
    if size < min(3, ngram):
        return float(item == text)
    runs = shingles(text, size)
    starts = [start for start in range(len(words) - size + 1) if tuple(words[start : start + size]) in runs]
    return len({start + offset for start in starts for offset in range(size)}) / len(words)


@pytest.mark.parametrize("ngram", [1, 2, 4, 8])
def test_overlap_against_brute_force(ngram):
    rng = random.Random(ngram)

    def random_text(longest):
        return " ".join(rng.choices("abcde", k=rng.randint(1, longest)))

    items = [random_text(30) for _ in range(30)]
    texts = [random_text(12) for _ in range(60)] + items[:10]
    texts += [f"{random_text(5)} {rng.choice(items)[: rng.randrange(1, 60, 2)]} {random_text(5)}" for _ in range(100)]
    found, shares = ItemIndex.build(items, ngram).closest(texts)
    for text, item, share in zip(texts, found, shares, strict=True):
        expected = [share_covered(each, text, ngram) for each in items]
        assert (item, share) == (expected.index(max(expected)) if max(expected) else -1, max(expected))


def test_short_items_and_scripts_without_spaces():
    index = ItemIndex.build(["Yes", "What is 2+2?", "小河里的冰慢慢融化了吗"], 8)
    texts = ["Yes, it is.", "YES!", "Quick: what is 2 + 2", "What is 2+3?", "请问：小河里的冰慢慢融化了吗？", ""]  # noqa: RUF001
    assert index.closest(texts)[0].tolist() == [-1, 0, 1, -1, 2, -1]
