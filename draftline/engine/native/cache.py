"""Which pages and recurrent-state slot each sequence holds: prefix reuse, copy-on-write forks and release."""

import hashlib
from array import array
from dataclasses import dataclass, field, replace

from draftline.decoding.sequence import Sequence
from draftline.engine.native.pool import BlockPool
from draftline.models.memory import Memory


@dataclass(slots=True)
class Holding:
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0
    """How many of the sequence's tokens are in the cache."""
    digests: list[bytes] = field(default_factory=list)
    """For each full page offered for reuse, a digest of all the tokens up to its end."""
    slot: int = -1
    snapshot_at: int = 0
    """A length at which to publish the recurrent state, because another sequence had the same prefix."""


class Cache:
    """Recurrent state cannot be cut back, so with it a prefix is reusable only where a snapshot was kept.

    The second sequence to come with a prefix leaves a snapshot at its end, and later ones start from there.
    """

    def __init__(self, memory: Memory, page_size: int) -> None:
        self.page_size = page_size
        self.pages_peak = 0
        self._memory = memory
        self.clear()

    def clear(self) -> None:
        self.pages, self.slots = BlockPool(self._memory.pages), BlockPool(self._memory.slots)
        self.holdings: dict[Sequence, Holding] = {}
        self._page_copies: list[tuple[int, int]] = []
        self._slot_copies: list[tuple[int, int]] = []
        self._coming_snapshots: set[bytes] = set()

    def start(self, sequence: Sequence, reusable: int, headroom: int) -> bool:
        """Reserve for all of a sequence's tokens, reusing up to `reusable` of them, or else do nothing."""
        digests: list[bytes] = []
        pages: list[int] = []
        while (len(pages) + 1) * self.page_size <= reusable:
            digest = self._next_digest(sequence, digests)
            if (page := self.pages.find(digest)) is None:
                break
            digests.append(digest)
            pages.append(page)
        holding, hits = Holding(), len(pages)
        if self.slots.size:
            if digests and digests[-1] in self._coming_snapshots:
                return False  # it will be there next step
            while hits and (slot := self.slots.find(digests[hits - 1])) is None:
                hits -= 1
            if hits and slot is not None:
                holding.slot = slot
                self.slots.retain(slot)
            holding.snapshot_at = len(pages) * self.page_size if hits < len(pages) else 0
        for page in pages[:hits]:
            self.pages.retain(page)
        holding.pages, holding.digests, holding.length = array("i", pages[:hits]), digests[:hits], hits * self.page_size
        self.holdings[sequence] = holding
        if not self.reserve(sequence, len(sequence.tokens), headroom):
            self.release(sequence)
            return False
        if holding.snapshot_at:
            self._coming_snapshots.add(digests[-1])
        return True

    def reserve(self, sequence: Sequence, length: int, headroom: int = 0) -> bool:
        """Make everything that running up to `length` will write the sequence's own. All or nothing."""
        holding = self.holdings[sequence]
        last, filled = divmod(holding.length, self.page_size)
        copies_page = filled > 0 and self.pages.holders(holding.pages[last]) > 1
        if self._missing_pages(holding, length) + copies_page + headroom > self.pages.free:
            return False
        if self.slots.size and not self._own_slot(holding):
            return False
        if copies_page:
            shared, holding.pages[last] = holding.pages[last], self.pages.allocate()
            self._page_copies.append((shared, holding.pages[last]))
            self.pages.release(shared)
        return self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Add pages up to `length`, if there are enough."""
        holding = self.holdings[sequence]
        missing = self._missing_pages(holding, length)
        if missing > self.pages.free:
            return False
        for _ in range(missing):
            holding.pages.append(self.pages.allocate())
        self.pages_peak = max(self.pages_peak, self.pages.size - self.pages.free)
        return True

    def publish(self, sequence: Sequence, length: int) -> None:
        """Offer the pages that this step fills with known tokens, even to the rest of the same step."""
        holding = self.holdings[sequence]
        for index in range(len(holding.digests), length // self.page_size):
            holding.digests.append(self._next_digest(sequence, holding.digests))
            self.pages.publish(holding.pages[index], holding.digests[index])

    def apply_copies(self) -> None:
        """Carry out the copies that this step's reservations queued."""
        self._memory.copy(self._page_copies, self._slot_copies)
        self._page_copies, self._slot_copies, self._coming_snapshots = [], [], set()

    def advance(self, sequence: Sequence, length: int) -> None:
        holding = self.holdings[sequence]
        holding.length = length
        if length == holding.snapshot_at:
            self.slots.publish(holding.slot, holding.digests[-1])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        holding = self.holdings.get(parent)
        if holding is None:  # preempted; its child will be rebuilt too
            return
        pages = holding.pages[: -(-holding.length // self.page_size)]
        self.holdings[child] = replace(holding, pages=pages, digests=holding.digests[:])
        for page in pages:
            self.pages.retain(page)
        if holding.slot >= 0:
            self.slots.retain(holding.slot)

    def release(self, sequence: Sequence) -> None:
        holding = self.holdings.pop(sequence, None)
        if holding is None:
            return
        for page in reversed(holding.pages):  # so that a prefix is reclaimed from its end
            self.pages.release(page)
        if holding.slot >= 0:
            self.slots.release(holding.slot)

    def _missing_pages(self, holding: Holding, length: int) -> int:
        return max(-(-length // self.page_size) - len(holding.pages), 0)

    def _own_slot(self, holding: Holding) -> bool:
        slot = holding.slot
        alone = slot >= 0 and self.slots.holders(slot) == 1
        if alone and not (self.slots.is_published(slot) and self.slots.free):
            self.slots.unpublish(slot)  # with no slot to spare, a snapshot gives way
            return True
        if not self.slots.free:
            return False
        holding.slot = self.slots.allocate()
        self._slot_copies.append((slot if slot >= 0 else self._memory.blank_slot, holding.slot))
        if slot >= 0:
            self.slots.release(slot)
        return True

    def _next_digest(self, sequence: Sequence, digests: list[bytes]) -> bytes:
        start = len(digests) * self.page_size
        tokens = sequence.tokens[start : start + self.page_size].tobytes()
        return hashlib.blake2b((digests[-1] if digests else b"") + tokens, digest_size=16).digest()
