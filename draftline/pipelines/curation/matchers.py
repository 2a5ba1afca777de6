"""The two ways of comparing texts: as they are written, and by MinHash over runs of words."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftline.pipelines.curation.numbers import Numbers, numbers_differ
from draftline.pipelines.curation.words import Hashes, Integers, compiled, hash_run, mix, ngrams, split_words

_HASH_FUNCTIONS = 128
_RECALL_AT_THRESHOLD = 0.9


class Matcher(Protocol):
    def keys(self, texts: list[str]) -> Hashes:
        """Keys of shape [texts, keys]. Only texts that share a key are compared."""

    def compare(self, texts: list[str], pairs: Integers) -> NDArray[np.float64]:
        """The similarity of each pair of positions in `texts`, [pairs, 2], or 0 if they are not duplicates."""


class Exact:
    def keys(self, texts: list[str]) -> Hashes:
        digests = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts)
        return np.frombuffer(digests, "<u8").reshape(-1, 1)

    def compare(self, texts: list[str], pairs: Integers) -> NDArray[np.float64]:
        return np.array([texts[left] == texts[right] for left, right in pairs.tolist()], np.float64)


@dataclass(frozen=True)
class MinHash:
    """Similarity is the Jaccard index of two texts' sets of shingles, the runs of `ngram` words.

    A text with fewer words is one shingle. The signatures only propose pairs: `compare` works on the sets themselves.
    """

    threshold: float
    ngram: int = 5
    numbers_must_match: bool = True

    @property
    def band_size(self) -> int:
        """The most hashes in a band with which a pair at the threshold is still likely to share a band."""

        def recall(size: int) -> float:
            return 1 - (1 - self.threshold**size) ** (_HASH_FUNCTIONS // size)

        return max((size for size in range(1, _HASH_FUNCTIONS + 1) if recall(size) >= _RECALL_AT_THRESHOLD), default=1)

    def keys(self, texts: list[str]) -> Hashes:
        """A key for each band of the signature, and one for all the words, which finds plain copies in any crowd."""
        words = split_words(texts)
        shingles, offsets = ngrams(words, self.ngram)
        keys = np.empty((len(texts), _HASH_FUNCTIONS // self.band_size + 1), np.uint64)
        _hash_bands(shingles.astype(np.uint32), offsets, self.band_size, keys)
        keys[:, -1] = ngrams(words, len(words.hashes))[0]
        return keys

    def compare(self, texts: list[str], pairs: Integers) -> NDArray[np.float64]:
        words = split_words(texts)
        numbers = Numbers.of(words) if self.numbers_must_match else Numbers.none(len(texts))
        shingles, offsets = ngrams(words, self.ngram)
        for start, end in itertools.pairwise(offsets.tolist()):
            shingles[start:end].sort()
        similarities = _jaccard(shingles, offsets, numbers, pairs)
        return np.where(similarities >= self.threshold, similarities, 0)


@compiled
def _hash_bands(shingles: NDArray[np.uint32], offsets: Integers, band_size: int, keys: Hashes) -> None:
    """Fill all but the last of each text's keys. Hash function i is (factors[i] * shingle + terms[i]) mod 2^32."""
    factors, terms = np.empty(_HASH_FUNCTIONS, np.uint32), np.empty(_HASH_FUNCTIONS, np.uint32)
    for i in range(_HASH_FUNCTIONS):
        seed = mix(np.uint64(i + 1))
        factors[i], terms[i] = seed | np.uint64(1), seed >> np.uint64(32)
    least, signature = np.empty(_HASH_FUNCTIONS, np.uint32), np.empty(_HASH_FUNCTIONS, np.uint64)
    for text in range(len(keys)):
        for i in range(_HASH_FUNCTIONS):
            least[i] = 0xFFFFFFFF
        for place in range(offsets[text], offsets[text + 1]):
            shingle = shingles[place]
            for i in range(_HASH_FUNCTIONS):
                least[i] = min(least[i], np.uint32(factors[i] * shingle + terms[i]))
        for i in range(_HASH_FUNCTIONS):
            signature[i] = mix(np.uint64(i << 32) | np.uint64(least[i]))
        for band in range(keys.shape[1] - 1):
            keys[text, band] = hash_run(signature, band * band_size, (band + 1) * band_size)


@compiled
def _jaccard(shingles: Hashes, offsets: Integers, numbers: Numbers, pairs: Integers) -> NDArray[np.float64]:
    """Of each pair's sets, or 0 if their numbers differ. Each text's shingles are sorted, and may repeat."""
    similarities = np.zeros(len(pairs), np.float64)
    for pair in range(len(pairs)):
        left, right = pairs[pair, 0], pairs[pair, 1]
        if numbers_differ(numbers, left, numbers, right):
            continue
        i, left_end, j, right_end = offsets[left], offsets[left + 1], offsets[right], offsets[right + 1]
        both = either = 0
        while i < left_end or j < right_end:
            shingle = shingles[i] if j == right_end or (i < left_end and shingles[i] < shingles[j]) else shingles[j]
            left_start, right_start = i, j
            while i < left_end and shingles[i] == shingle:
                i += 1
            while j < right_end and shingles[j] == shingle:
                j += 1
            both += i > left_start and j > right_start
            either += 1
        similarities[pair] = both / either
    return similarities
