"""The real engine, which a test can pause, break or kill by making a file."""

import os
import signal
import time

from draftline.engine.backends import create_engine


class FaultyEngine:
    def __init__(self, switches, settings):
        if (switches / "no-start").exists():
            raise MemoryError("no room for the weights")
        self._switches = switches
        self._engine = create_engine(settings)

    def step(self):
        if (self._switches / "break").exists():
            raise RuntimeError("the device fell off the bus")
        if (self._switches / "kill").exists():
            (self._switches / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if (self._switches / "pause").exists():
            time.sleep(0.02)
            return []
        return self._engine.step()

    def __getattr__(self, name):
        return getattr(self._engine, name)
