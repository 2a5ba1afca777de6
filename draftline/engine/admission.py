"""The order in which a batch of requests enters an engine."""

from collections.abc import Sequence

from draftline.decoding.types import Request

_PIECE_TOKENS = 32  # a shorter common prefix saves too little to order rows by


def admission_order(requests: Sequence[Request]) -> list[Request]:
    """Requests that share a prefix side by side, and of such groups the one with the longest row first.

    Neighbours find each other's pages still cached, and no long row is left to run alone at the end.
    """
    nodes: dict[tuple[int, tuple[int, ...]], int] = {}  # a trie of whole pieces
    longest: dict[int, tuple[int, int]] = {}
    paths = []
    for number, request in enumerate(requests):
        tokens, path, node = request.prompt_token_ids, [], -1
        for end in range(_PIECE_TOKENS, len(tokens) + 1, _PIECE_TOKENS):
            node = nodes.setdefault((node, tuple(tokens[end - _PIECE_TOKENS : end])), len(nodes))
            path.append(node)
        path.append(-len(requests) + number)  # a leaf of its own, which keeps equals in input order
        length = (-request.decoding.max_tokens, -len(tokens))
        for node in path:
            longest[node] = min(longest.get(node, length), length)
        paths.append(path)
    keys = [[(longest[node], node) for node in path] for path in paths]
    return [requests[number] for number in sorted(range(len(requests)), key=keys.__getitem__)]
