"""Which pages and recurrent-state slot each sequence holds: prefix reuse, copy-on-write forks and release."""

import hashlib
import operator
from array import array
from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from itertools import takewhile

from draftline.decoding.sequence import Sequence
from draftline.engine.native.pool import BlockPool
from draftline.models.kv_cache import KVCache

_RECENT_FOLLOWERS = 4
_MIN_COPIED_TOKENS = 4  # fewer are quicker to compute than a page is to copy


@dataclass(slots=True)
class Allocation:
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0
    """How many of the sequence's tokens are in the cache."""
    digests: list[bytes] = field(default_factory=list)
    """For each full page offered for reuse, a digest of all the tokens up to its end."""
    slot: int = -1
    snapshot_at: int = 0
    """A length at which to publish the recurrent state, because another sequence had the same prefix."""


class BlockManager:
    """Gives sequences their pages and slots, and finds the prefixes that they can reuse.

    Recurrent state cannot be cut back, so with it a prefix is reusable only where a snapshot was kept. The second
    sequence to come with a prefix leaves a snapshot at its end, and later ones start from there.
    """

    def __init__(self, cache: KVCache) -> None:
        self.page_size = cache.page_size
        self.pages_peak = 0
        self._cache = cache
        self.clear()

    def clear(self) -> None:
        self.pages, self.slots = BlockPool(self._cache.pages), BlockPool(self._cache.slots)
        self.allocations: dict[Sequence, Allocation] = {}
        self._page_copies: list[tuple[int, int]] = []
        self._slot_copies: list[tuple[int, int]] = []
        self._coming_snapshots: set[bytes] = set()
        # The pages being filled in this step, by digest, with their prefix's digest and their tokens;
        # and for each prefix, the digests and tokens of pages that lately followed it.
        self._filling: dict[bytes, tuple[bytes, array[int]]] = {}
        self._followers: OrderedDict[bytes, deque[tuple[bytes, array[int]]]] = OrderedDict()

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
        allocation, hits = Allocation(), len(pages)
        if self.slots.size:
            if digests and digests[-1] in self._coming_snapshots:
                return False  # it will be there next step
            while hits and (slot := self.slots.find(digests[hits - 1])) is None:
                hits -= 1
            if hits and slot is not None:
                allocation.slot = slot
                self.slots.retain(slot)
            allocation.snapshot_at = len(pages) * self.page_size if hits < len(pages) else 0
        for page in pages[:hits]:
            self.pages.retain(page)
        allocation.block_table, allocation.digests = array("i", pages[:hits]), digests[:hits]
        allocation.length = hits * self.page_size
        self.allocations[sequence] = allocation
        if not self.reserve(sequence, len(sequence.tokens), headroom):
            self.release(sequence)
            return False
        if allocation.snapshot_at:
            self._coming_snapshots.add(digests[-1])
        if not self.slots.size:
            self._copy_partial_match(allocation, _cache_ids(sequence, allocation.length, reusable))
        return True

    def reserve(self, sequence: Sequence, length: int, headroom: int = 0) -> bool:
        """Make everything that running up to `length` will write the sequence's own. All or nothing."""
        allocation = self.allocations[sequence]
        last, filled = divmod(allocation.length, self.page_size)
        copies_page = filled > 0 and self.pages.holders(allocation.block_table[last]) > 1
        wanted = self._missing_pages(allocation, length) + copies_page + headroom
        if wanted and wanted > self.pages.free:
            return False
        if self.slots.size and not self._own_slot(allocation):
            return False
        if copies_page:
            shared, allocation.block_table[last] = allocation.block_table[last], self.pages.allocate()
            self._page_copies.append((shared, allocation.block_table[last]))
            self.pages.release(shared)
        return not wanted or self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Add pages up to `length`, if there are enough."""
        allocation = self.allocations[sequence]
        missing = self._missing_pages(allocation, length)
        if missing > self.pages.free:
            return False
        for _ in range(missing):
            allocation.block_table.append(self.pages.allocate())
        self.pages_peak = max(self.pages_peak, self.pages.size - self.pages.free)
        return True

    def publish(self, sequence: Sequence, length: int) -> None:
        """Offer the pages that this step fills with known tokens, even to the rest of the same step."""
        allocation = self.allocations[sequence]
        for index in range(len(allocation.digests), length // self.page_size):
            digest = self._next_digest(sequence, allocation.digests)
            tokens = _cache_ids(sequence, index * self.page_size, (index + 1) * self.page_size)
            self._filling[digest] = _last(allocation.digests), tokens
            allocation.digests.append(digest)
            self.pages.publish(allocation.block_table[index], digest)

    def begin_step(self) -> None:
        """Close the step's reservations, and carry out the copies that they queued."""
        self._cache.copy(self._page_copies, self._slot_copies)
        for digest, (prefix, tokens) in self._filling.items():
            self._followers.setdefault(prefix, deque(maxlen=_RECENT_FOLLOWERS)).append((digest, tokens))
            self._followers.move_to_end(prefix)
            if len(self._followers) > self.pages.size:
                self._followers.popitem(last=False)
        self._page_copies, self._slot_copies, self._coming_snapshots, self._filling = [], [], set(), {}

    def advance(self, sequence: Sequence, length: int) -> None:
        allocation = self.allocations[sequence]
        allocation.length = length
        if length == allocation.snapshot_at:
            self.slots.publish(allocation.slot, allocation.digests[-1])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        allocation = self.allocations.get(parent)
        if allocation is None:  # preempted; its child will be rebuilt too
            return
        pages = allocation.block_table[: -(-allocation.length // self.page_size)]
        self.allocations[child] = replace(allocation, block_table=pages, digests=allocation.digests[:])
        for page in pages:
            self.pages.retain(page)
        if allocation.slot >= 0:
            self.slots.retain(allocation.slot)

    def release(self, sequence: Sequence) -> None:
        allocation = self.allocations.pop(sequence, None)
        if allocation is None:
            return
        for page in reversed(allocation.block_table):  # so that a prefix is reclaimed from its end
            self.pages.release(page)
        if allocation.slot >= 0:
            self.slots.release(allocation.slot)

    def _copy_partial_match(self, allocation: Allocation, rest: "array[int]") -> None:
        """Copies a cached page that starts like `rest`, if there is one.

        Prefixes seldom end on a page's edge, and a system prompt may not fill one.
        """
        source, longest = None, _MIN_COPIED_TOKENS - 1
        for digest, tokens in self._followers.get(_last(allocation.digests), ()):
            common = sum(1 for _ in takewhile(bool, map(operator.eq, tokens, rest)))
            if common > longest and digest not in self._filling and (page := self.pages.find(digest)) is not None:
                source, longest = page, common
        if source is not None:
            self._page_copies.append((source, allocation.block_table[len(allocation.digests)]))
            allocation.length += longest

    def _missing_pages(self, allocation: Allocation, length: int) -> int:
        return max(-(-length // self.page_size) - len(allocation.block_table), 0)

    def _own_slot(self, allocation: Allocation) -> bool:
        slot = allocation.slot
        alone = slot >= 0 and self.slots.holders(slot) == 1
        if alone and not (self.slots.is_published(slot) and self.slots.free):
            self.slots.unpublish(slot)  # with no slot to spare, a snapshot gives way
            return True
        if not self.slots.free:
            return False
        allocation.slot = self.slots.allocate()
        self._slot_copies.append((slot if slot >= 0 else self._cache.blank_slot, allocation.slot))
        if slot >= 0:
            self.slots.release(slot)
        return True

    def _next_digest(self, sequence: Sequence, digests: list[bytes]) -> bytes:
        start = len(digests) * self.page_size
        tokens = _cache_ids(sequence, start, start + self.page_size).tobytes()
        return hashlib.blake2b(_last(digests) + tokens, digest_size=16).digest()


def _cache_ids(sequence: Sequence, start: int, end: int) -> "array[int]":
    """What the cache knows these tokens by. For text, that is the tokens themselves.

    All images have the same placeholder tokens, so each of an image's gets a negative 64-bit id from its digest.
    """
    ids = sequence.tokens[start:end]
    for placed in sequence.images:
        low, high = max(start, placed.start), min(start + len(ids), placed.end)
        if low < high:
            first = int(placed.image.name[:15], 16) - placed.start  # 60 bits
            ids = array("q", ids)
            ids[low - start : high - start] = array("q", (~(first + position) for position in range(low, high)))
    return ids


def _last(digests: list[bytes]) -> bytes:
    return digests[-1] if digests else b""
