"""An event loop on a thread of its own, for work that spends its time waiting."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Returns at once. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._add, coroutine)

    def close(self) -> None:
        """Cancels what is still running, without waiting for it."""
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _add(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
