"""Telling apart texts that have different numbers in the same place, as two sums made from one template do."""

from functools import cache
from typing import NamedTuple

import numpy as np

from draftline.pipelines.curation.words import Hashes, Integers, Words, compiled, hash_run, split_words

_CONTEXT_WORDS = 2
_NUMBER_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion
    dozen half twice thrice
"""


class Numbers(NamedTuple):
    """The numbers of several texts, end to end. Each text's are sorted by context, then by position."""

    contexts: Hashes
    """Of the two words on either side of each number, with any numbers among them blanked."""
    values: Hashes
    offsets: Integers

    @classmethod
    def of(cls, words: Words) -> "Numbers":
        is_number = words.is_number | np.isin(words.hashes, _number_words())
        places = np.flatnonzero(is_number)
        texts = np.searchsorted(words.offsets, places, side="right") - 1
        starts = np.maximum(places - _CONTEXT_WORDS, words.offsets[texts])
        ends = np.minimum(places + _CONTEXT_WORDS + 1, words.offsets[texts + 1])
        contexts = _hash_runs(np.where(is_number, np.uint64(1), words.hashes), starts, ends)
        order = np.lexsort((contexts, texts))
        return cls(contexts[order], words.hashes[places[order]], np.searchsorted(places, words.offsets))

    @classmethod
    def none(cls, texts: int) -> "Numbers":
        return cls(np.empty(0, np.uint64), np.empty(0, np.uint64), np.zeros(texts + 1, np.int64))


@compiled
def numbers_differ(left: Numbers, left_text: int, right: Numbers, right_text: int) -> bool:
    """Whether one text has a number where the other has another. A number that only one of them has does not count."""
    i, j = left.offsets[left_text], right.offsets[right_text]
    while i < left.offsets[left_text + 1] and j < right.offsets[right_text + 1]:
        if left.contexts[i] < right.contexts[j]:
            i += 1
        elif left.contexts[i] > right.contexts[j]:
            j += 1
        elif left.values[i] == right.values[j]:
            i, j = i + 1, j + 1
        else:
            return True
    return False


@cache
def _number_words() -> Hashes:
    return split_words([_NUMBER_WORDS]).hashes


@compiled
def _hash_runs(values: Hashes, starts: Integers, ends: Integers) -> Hashes:
    hashes = np.empty(len(starts), np.uint64)
    for run in range(len(starts)):
        hashes[run] = hash_run(values, starts[run], ends[run])
    return hashes
