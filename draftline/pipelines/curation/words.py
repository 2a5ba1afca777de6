"""Cutting texts into words, and hashing words and runs of words.

Verdicts depend on these rules and hashes, so any change to them needs a new `SCHEME`.
"""

import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

SCHEME = 1
"""The version of the words, hashes and comparisons. It is part of a job's identity."""

Hashes = NDArray[np.uint64]
Integers = NDArray[np.int64]

compiled: Callable[[Callable[..., Any]], Any] = numba.njit(cache=True, nogil=True)

_BATCH_CHARACTERS = 1 << 20
_SEPARATOR, _LETTER, _DIGIT, _SYMBOL, _NUMERAL = range(5)
_SYMBOLS = "*/^%"
_UNSPACED_SCRIPTS = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2E80, 0xA4CF),  # kana, Han, Yi
    (0xF900, 0xFAFF),  # more Han
    (0x20000, 0x3FFFF),
)
_HYPHEN, _POINT, _COMMA = map(ord, "-.,")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    """The words of several texts, end to end. Text i has the words from `offsets[i]` to `offsets[i + 1]`."""

    hashes: Hashes
    is_number: NDArray[np.bool_]
    offsets: Integers


def split_words(texts: Sequence[str]) -> Words:
    """Find each text's words, ignoring case, spacing and sentence punctuation.

    A number such as -1,250.5 is one word. So is each operator, bracket and emoji, and each character of a script that
    is written without spaces. A text with none of these is one word as a whole, so that every text has a word.
    """
    # U+2212 is the typographic minus sign.
    folded = [unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-") for text in texts]
    ends = np.cumsum([len(text) + 1 for text in folded], dtype=np.int64)
    characters = np.frombuffer("\n".join([*folded, ""]).encode("utf-32-le", "surrogatepass"), np.uint32)
    words = Words(np.empty(len(characters), np.uint64), np.empty(len(characters), np.bool_), np.append(0, ends))
    count = _scan(characters, _character_kinds()[characters], ends, words)
    return Words(words.hashes[:count].copy(), words.is_number[:count].copy(), words.offsets)


def ngrams(words: Words, size: int) -> tuple[Hashes, Integers]:
    """The hashes of every run of `size` words, and where each text's begin. A shorter text is one run."""
    offsets = np.append(0, np.cumsum(np.maximum(np.diff(words.offsets) - size + 1, 1)))
    hashes = np.empty(offsets[-1], np.uint64)
    _hash_ngrams(words, size, hashes, offsets)
    return hashes, offsets


def batches(lengths: Sequence[int] | Integers) -> Iterator[slice]:
    """Cut a list of texts with these lengths into ranges whose words take little memory."""
    numbers = np.cumsum(lengths, dtype=np.int64) // _BATCH_CHARACTERS
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(numbers)])


@compiled
def mix(value: np.uint64) -> np.uint64:
    """Spread each bit of `value` over all 64, as SplitMix64 does."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@compiled
def hash_run(values: Hashes, start: int, end: int) -> np.uint64:
    """One hash for `values[start:end]`, which are hashes themselves."""
    value = np.uint64(0)
    for place in range(start, end):
        value = ((value << np.uint64(5)) | (value >> np.uint64(59))) * _ODD + values[place]
    return mix(value)


@compiled
def _hash_ngrams(words: Words, size: int, hashes: Hashes, offsets: Integers) -> None:
    for text in range(len(offsets) - 1):
        for run in range(offsets[text], offsets[text + 1]):
            start = words.offsets[text] + run - offsets[text]
            hashes[run] = hash_run(words.hashes, start, min(start + size, words.offsets[text + 1]))


@cache
def _character_kinds() -> NDArray[np.uint8]:
    """The kind of every code point."""
    by_category = {"Nd": _DIGIT} | dict.fromkeys(("Sm", "So", "Ps", "Pe"), _SYMBOL)
    by_category |= dict.fromkeys(("Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Nl", "No"), _LETTER)
    assigned = range(0x40000)  # the higher planes hold only tags and private characters
    kinds = np.zeros(sys.maxunicode + 1, np.uint8)
    kinds[assigned] = [
        by_category.get(category, _SEPARATOR) for category in map(unicodedata.category, map(chr, assigned))
    ]
    for first, last in _UNSPACED_SCRIPTS:
        script = kinds[first : last + 1]
        script[script == _LETTER] = _SYMBOL
    kinds[list(map(ord, _SYMBOLS))] = _SYMBOL
    kinds[list(map(ord, "零一二两三四五六七八九十百千万亿"))] = _NUMERAL
    return kinds


@compiled
def _scan(characters: NDArray[np.uint32], kinds: NDArray[np.uint8], ends: Integers, words: Words) -> int:
    """Fill `words`, and count them. Each text ends with a newline, so looking ahead never reaches the next one."""
    hashes, is_number, offsets = words
    count = place = 0
    for text, end in enumerate(ends):
        first = place
        while place < end:
            start = place
            place = _end_of_number(characters, kinds, start)
            is_number[count] = place > start or kinds[start] == _NUMERAL
            if place == start:
                place += 1
                if kinds[start] == _SEPARATOR:
                    continue
                while kinds[start] == _LETTER and (kinds[place] == _LETTER or kinds[place] == _DIGIT):
                    place += 1
            hashes[count] = _hash_word(characters, start, place)
            count += 1
        if count == offsets[text]:
            hashes[count] = _hash_word(characters, first, end)
            count += 1
        offsets[text + 1] = count
    return count


@compiled
def _end_of_number(characters: NDArray[np.uint32], kinds: NDArray[np.uint8], start: int) -> int:
    """Where the number that begins at `start` ends, or `start` if none begins there."""
    place = start + (characters[start] == _HYPHEN)
    # A point after a letter ends a sentence. Elsewhere it may begin a fraction, as in .5
    if characters[place] == _POINT and (place == 0 or kinds[place - 1] != _LETTER):
        place += 1
    if kinds[place] != _DIGIT:
        return start
    while kinds[place] == _DIGIT or (
        (characters[place] == _POINT or characters[place] == _COMMA) and kinds[place + 1] == _DIGIT
    ):
        place += 1
    return place


@compiled
def _hash_word(characters: NDArray[np.uint32], start: int, end: int) -> np.uint64:
    value = _ODD
    for place in range(start, end):
        value = (value ^ np.uint64(characters[place])) * _ODD
    return mix(value)
