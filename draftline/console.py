"""Writing to the user. Standard output is kept for results."""

import sys


def say(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def first_line(message: object) -> str:
    """Of a library's error, which may go on for a page."""
    return str(message or "").strip().partition("\n")[0]


def last_line(message: object) -> str:
    """Of a traceback or a log, where the cause comes last."""
    return str(message or "").strip().rpartition("\n")[2]
