"""Replies that have been paid for, kept from when they arrive until their part is committed."""

import threading
from collections.abc import Sequence

from draftline.pipelines.store.folder import REPLIES, OutputFolder
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.parts import Footer


class PartJournal:
    """One part's replies, each in a file `<key>.<tokens>`, so that a listing tells what they cost.

    The folder is named after what the stored part has cost. A commit adds the replies' cost to that, and so retires
    the folder in the same atomic step: no reply is counted twice, and `--retry-failed` really asks again.
    """

    def __init__(self, staging: Location, step: str, unit: int, stored: Footer | None) -> None:
        self.name = f"{step}-{unit}-{stored.totals.paid_tokens if stored else 0}"
        self._folder = staging / REPLIES / self.name
        self._tokens: dict[str, int] | None = None
        self._listing = threading.Lock()

    def find(self, key: str) -> bytes | None:
        tokens = self._index().get(key)
        return None if tokens is None else (self._folder / f"{key}.{tokens}").read()

    def add(self, key: str, reply: bytes, tokens: int) -> None:
        (self._folder / f"{key}.{tokens}").write(reply)
        self._index()[key] = tokens

    def tokens(self) -> int:
        return sum(self._index().values())

    def remove(self) -> None:
        self._folder.remove()

    def _index(self) -> dict[str, int]:
        with self._listing:
            if self._tokens is None:
                names = (name.partition(".") for name in self._folder.names())
                self._tokens = {key: int(tokens) for key, _, tokens in names if tokens.isdigit()}
            return self._tokens


def paid_tokens(staging: Location, folders: Sequence[OutputFolder]) -> int:
    """What all runs so far have paid for in these steps, in parts that are out of date too."""
    names, total = set((staging / REPLIES).names()), 0
    for folder in folders:
        footers = folder.inventory().done
        total += sum(footer.totals.paid_tokens for footer in footers.values())
        for unit in folder.manifest.plan.units():
            journal = PartJournal(staging, folder.manifest.name, unit.number, footers.get(unit))
            total += journal.tokens() if journal.name in names else 0
    return total
