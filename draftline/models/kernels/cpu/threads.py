"""The threads that run the CPU kernels' parallel loops."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from draftline.devices import cpu_threads
from draftline.models.kernels.cpu import parallel
from draftline.models.kernels.cpu.simd import Longs

_SPIN_NS = 40_000  # longer than Python takes between two kernels
_IDLE_NS = 20_000_000  # longer than it takes between two steps, or than a busy machine withholds a core


class _Team:
    """Workers that help the calling thread. They poll for tasks while an engine steps, and sleep otherwise."""

    def __init__(self, threads: int) -> None:
        self._shared = np.zeros(parallel.TEAM_FIELDS, np.int64)
        self._shared[parallel.THREADS], self._shared[parallel.SPIN_NS] = threads, _SPIN_NS
        self._wanted = threading.Event()
        parallel.serve(self._shared, 0)  # compiles it here, where an error reaches the caller
        for _ in range(threads - 1):
            threading.Thread(target=self._serve, name="kernels", daemon=True).start()

    def awake(self) -> Longs:
        if not self._wanted.is_set():
            self._wanted.set()
        return self._shared

    def _serve(self) -> None:
        while self._wanted.wait():
            parallel.serve(self._shared, _IDLE_NS)
            self._wanted.clear()


_team_of = cache(_Team)
os.register_at_fork(after_in_child=_team_of.cache_clear)  # a child has none of its parent's threads
_entered: ContextVar[_Team | None] = ContextVar("team", default=None)


def team() -> Longs:
    """What a kernel passes to `parallel_for`."""
    return _current().awake()


@contextmanager
def single_threaded_torch() -> Iterator[None]:
    """Leave the cores to the kernels: PyTorch's operations on this thread use no others.

    After each operation, PyTorch's OpenMP threads would spin for milliseconds on the cores that the team needs.
    """
    token = _entered.set(_current())  # the team keeps the size that PyTorch had
    try:
        with _openmp().limit(limits=1):  # unlike torch.set_num_threads, it leaves other threads as they are
            yield
    finally:
        _entered.reset(token)


def _current() -> _Team:
    return _entered.get() or _team_of(cpu_threads())


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
