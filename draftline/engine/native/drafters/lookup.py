"""Prompt lookup: what followed the longest earlier occurrence of a sequence's suffix."""

from array import array
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from draftline.models.kernels.cpu.simd import kernel

Table = NDArray[np.int32]

# A state's columns, and an edge's. Each state's edges are a linked list.
_LENGTH, _LINK, _END, _FIRST_EDGE = range(4)
_TOKEN, _TARGET, _NEXT_EDGE = range(3)

# Acceptance is tracked by the match's length: where each class begins, and its prior.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32)
MATCH_PRIORS = (0.2, 0.35, 0.45, 0.55, 0.7, 0.8, 0.88, 0.94)


def match_class(length: int) -> int:
    """The place in `MATCH_PRIORS` of a match of one token or more."""
    return bisect_right(_MATCH_LENGTHS, length) - 1


class SuffixIndex:
    """A suffix automaton over a growing sequence, which it reads once: 70 bytes and a few steps a token."""

    def __init__(self) -> None:
        self._states: Table = np.array([[0, -1, 0, -1]], np.int32)
        self._edges: Table = np.empty((0, 3), np.int32)
        self._cursor = np.array([0, 1, 0, 0])  # the whole sequence's state, states and edges in use, tokens read

    def longest_match(self, tokens: "array[int]") -> tuple[int, int]:
        """The length of the longest suffix that also occurs earlier (0 if none), and where that occurrence ends."""
        if len(self._edges) < 3 * len(tokens):  # n tokens need at most 2n states and 3n edges
            capacity = len(tokens) * 5 // 4 + 64
            self._states = np.resize(self._states, (2 * capacity, 4))
            self._edges = np.resize(self._edges, (3 * capacity, 3))
        return _read(np.frombuffer(tokens, np.int32), self._states, self._edges, self._cursor)

    def match_after(self, drafts: list[int]) -> tuple[int, int]:
        """As `longest_match`, if `drafts` followed the tokens that it last read. The drafts are not indexed."""
        return _walk(np.array(drafts, np.int32), self._states, self._edges, self._cursor[0])


@kernel()
def _find_edge(states: Table, edges: Table, state: int, token: int) -> int:
    edge = states[state, _FIRST_EDGE]
    while edge >= 0 and edges[edge, _TOKEN] != token:
        edge = edges[edge, _NEXT_EDGE]
    return edge


@kernel()
def _add_edge(states: Table, edges: Table, edge: int, state: int, token: int, target: int) -> int:
    edges[edge, _TOKEN], edges[edge, _TARGET], edges[edge, _NEXT_EDGE] = token, target, states[state, _FIRST_EDGE]
    states[state, _FIRST_EDGE] = edge
    return edge + 1


@kernel()
def _add_state(states: Table, state: int, length: int, link: int, end: int) -> int:
    states[state, _LENGTH], states[state, _LINK], states[state, _END], states[state, _FIRST_EDGE] = (
        length,
        link,
        end,
        -1,
    )
    return state + 1


@kernel()
def _read(tokens: Table, states: Table, edges: Table, cursor: NDArray[np.int64]) -> tuple[int, int]:
    """Extend the automaton by the tokens that it has not seen. Gives the longest match's length and end."""
    whole, state_count, edge_count, read = cursor[0], cursor[1], cursor[2], cursor[3]
    for position in range(read, len(tokens)):
        if whole > 0:  # the latest occurrence is a better guide than the first
            states[states[whole, _LINK], _END] = position
        token, state, whole = tokens[position], whole, state_count
        state_count = _add_state(states, whole, position + 1, 0, position + 1)
        while state >= 0 and _find_edge(states, edges, state, token) < 0:
            edge_count = _add_edge(states, edges, edge_count, state, token, whole)
            state = states[state, _LINK]
        if state < 0:
            continue
        target = edges[_find_edge(states, edges, state, token), _TARGET]
        states[whole, _LINK] = target
        if states[target, _LENGTH] == states[state, _LENGTH] + 1:
            continue
        clone = state_count  # only the shorter strings of `target` are suffixes now, so it splits
        state_count = _add_state(states, clone, states[state, _LENGTH] + 1, states[target, _LINK], states[target, _END])
        edge = states[target, _FIRST_EDGE]
        while edge >= 0:
            edge_count = _add_edge(states, edges, edge_count, clone, edges[edge, _TOKEN], edges[edge, _TARGET])
            edge = edges[edge, _NEXT_EDGE]
        while state >= 0 and edges[_find_edge(states, edges, state, token), _TARGET] == target:
            edges[_find_edge(states, edges, state, token), _TARGET] = clone
            state = states[state, _LINK]
        states[target, _LINK] = states[whole, _LINK] = clone
    cursor[0], cursor[1], cursor[2], cursor[3] = whole, state_count, edge_count, len(tokens)
    match = states[whole, _LINK]
    return states[match, _LENGTH], states[match, _END]


@kernel()
def _walk(drafts: Table, states: Table, edges: Table, whole: int) -> tuple[int, int]:
    """Follow `drafts` from the longest match of the state `whole`. Gives the new match's length and end."""
    state = int(states[whole, _LINK])
    length = int(states[state, _LENGTH])
    for token in drafts:
        while state > 0 and _find_edge(states, edges, state, token) < 0:  # shorten the match until it can go on
            state = states[state, _LINK]
            length = states[state, _LENGTH]
        edge = _find_edge(states, edges, state, token)
        if edge >= 0:
            state, length = edges[edge, _TARGET], length + 1
    return length, states[state, _END]
