"""Measuring how much of a test item a text contains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.pipelines.curation.words import Hashes, Integers, Words, batches, compiled, hash_run, ngrams, split_words

_FEWEST_WORDS_INSIDE = 3
"""A shorter item, such as "Yes", occurs in many texts by chance. It counts only if it is the whole text."""


class ItemIndex(NamedTuple):
    """The n-grams of all test items, sorted by hash. An item of fewer than n words is one shorter n-gram."""

    ngram: int
    hashes: Hashes
    items: Integers
    places: Integers
    """For each n-gram, its item, and its place among the n-grams in their written order."""
    offsets: Integers
    """Where each item's n-grams begin, in that order."""
    lengths: Integers
    """Of each item, in words."""
    sizes: Integers
    """The lengths of n-gram that occur."""
    slots: Integers
    """For each value of a hash's highest bits, the first n-gram that has that value or a higher one."""

    @classmethod
    def build(cls, items: Sequence[str], ngram: int) -> "ItemIndex":
        words = split_words(items)
        hashes, offsets = ngrams(words, ngram)
        places, lengths = np.argsort(hashes, kind="stable"), np.diff(words.offsets)
        owners = np.repeat(np.arange(len(items)), np.diff(offsets))
        bits = len(hashes).bit_length() + 1
        slots = np.searchsorted(hashes[places] >> np.uint64(64 - bits), np.arange(2**bits + 1, dtype=np.uint64))
        sizes = np.unique(np.minimum(lengths, ngram))
        return cls(ngram, hashes[places], owners[places], places, offsets, lengths, sizes, slots)

    def closest(self, texts: Sequence[str]) -> tuple[Integers, NDArray[np.float64]]:
        """For each text, the item that it covers most, or -1, and the share of that item's words that it covers.

        A word is covered if it lies in an n-gram that the text has too. Of equal items, the first is given.
        """
        items, shares = np.full(len(texts), -1), np.zeros(len(texts))
        shift = np.uint64(65 - (len(self.slots) - 1).bit_length())
        for batch in batches([len(text) for text in texts]):
            _find_closest(self, shift, split_words(texts[batch]), items[batch], shares[batch])
        return items, shares


@compiled
def _find_closest(index: ItemIndex, shift: np.uint64, words: Words, items: Integers, shares: Any) -> None:
    # For each n-gram and each item, the last text that had it, counted from 1. Nothing needs clearing between texts.
    ngram_seen, item_seen = np.zeros(len(index.hashes), np.int64), np.zeros(len(index.lengths), np.int64)
    touched = np.zeros(len(index.lengths), np.int64)
    for text in range(len(items)):
        first, end, count = words.offsets[text], words.offsets[text + 1], 0
        for size in index.sizes:
            if size < min(_FEWEST_WORDS_INSIDE, index.ngram, end - first):
                continue
            for start in range(first, end - size + 1):
                value = hash_run(words.hashes, start, start + size)
                slot = np.int64(value >> shift)
                for entry in range(index.slots[slot], index.slots[slot + 1]):
                    if index.hashes[entry] != value:
                        continue
                    if ngram_seen[index.places[entry]] == text + 1:  # the text repeats this n-gram
                        break
                    ngram_seen[index.places[entry]] = text + 1
                    if item_seen[index.items[entry]] != text + 1:
                        item_seen[index.items[entry]] = text + 1
                        touched[count] = index.items[entry]
                        count += 1
        for item in touched[:count]:
            share = _covered_words(index, item, ngram_seen, text + 1) / index.lengths[item]
            if share > shares[text] or (share == shares[text] and item < items[text]):
                items[text], shares[text] = item, share


@compiled
def _covered_words(index: ItemIndex, item: int, ngram_seen: Integers, mark: int) -> int:
    covered = covered_to = 0
    for word in range(index.offsets[item + 1] - index.offsets[item]):
        if ngram_seen[index.offsets[item] + word] == mark:
            end = min(word + index.ngram, index.lengths[item])
            covered += end - max(word, covered_to)
            covered_to = end
    return covered
