"""Writing to the user. Standard output is kept for results."""

import re
import sys

# Control characters but tab and newline, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns `text` with whatever a terminal would obey spelled out, as in `\\x1b[2J`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(*lines: str) -> None:
    """Prints a run's progress or warnings on standard error."""
    print(printable("\n".join(lines)), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """Prints a command's result on standard output."""
    print(printable("\n".join(lines)), flush=True)


def first_line(message: object) -> str:
    """Returns the first line of a library's error, which may go on for a page."""
    return str(message or "").strip().partition("\n")[0]


def last_line(message: object) -> str:
    """Returns the last line of a traceback or a log, where the cause comes last."""
    return str(message or "").strip().rpartition("\n")[2]
