"""Keyed randomness: the noise behind a token depends on (seed, id, index, position) and nothing else.

Sampler version 1, which stored outputs rely on:

1. key = the 8-byte BLAKE2b digest, little-endian, of the JSON text `[seed, id, index]`.
2. stream = mix(key, position), where position counts generated tokens from 0 and mix is SplitMix64.
3. Draw c of a stream is the exponential E = -log((top 52 bits of mix(stream, c) + 0.5) / 2^52).
4. The vocabulary is cut into blocks of 256 tokens. The block with the largest mass / E wins, using draw
   256 + its number; within it the token with the largest probability / E wins, using draw (token mod 256).

In a tool loop, each turn after the first takes `turn_seed(seed, turn)` as its seed.

Each round is a Gumbel-max draw, so the result is an exact sample, for a few hundred draws and not one per token.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

SAMPLER_VERSION = 1
BLOCK = 256
SPLITMIX64 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def candidate_key(seed: int, row_id: str, index: int) -> int:
    digest = hashlib.blake2b(json.dumps([seed, row_id, index]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def turn_seed(seed: int, turn: int) -> int:
    """The seed of a tool loop's turn, counted from 0. With one seed, each turn would repeat the first one's noise."""
    digest = hashlib.blake2b(json.dumps([seed, turn]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 if turn else seed


def streams(keys: list[int], positions: list[int]) -> NDArray[np.uint64]:
    return _mix(np.array(keys, np.uint64), np.array(positions, np.uint64))


def exponentials(streams: NDArray[np.uint64], vocab_size: int) -> NDArray[np.float64]:
    """[rows, BLOCK + blocks]: every draw that a row can need."""
    bits = _mix(streams[:, None], np.arange(BLOCK + -(-vocab_size // BLOCK), dtype=np.uint64))
    return -np.log(((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52)


def _mix(state: NDArray[np.uint64], counter: NDArray[np.uint64]) -> NDArray[np.uint64]:
    gamma, first_factor, second_factor = map(np.uint64, SPLITMIX64)
    z = state + (counter + np.uint64(1)) * gamma
    z = (z ^ (z >> np.uint64(30))) * first_factor
    z = (z ^ (z >> np.uint64(27))) * second_factor
    return z ^ (z >> np.uint64(31))
