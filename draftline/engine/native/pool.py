"""Reference-counted blocks (KV pages or recurrent-state slots), some of them findable by their contents."""

from collections import OrderedDict


class BlockPool:
    """A published block outlives its last holder, and is reclaimed, oldest first, only when no other is free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(range(size - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        self.unpublish(block)
        self._holders[block] = 1
        return block

    def retain(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._digests:
            self._idle[block] = None
        else:
            self._blank.append(block)

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def is_published(self, block: int) -> bool:
        return block in self._digests

    def unpublish(self, block: int) -> None:
        if block in self._digests:
            del self._by_digest[self._digests.pop(block)]
