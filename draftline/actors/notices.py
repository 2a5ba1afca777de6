"""Getting an actor's warnings to the user, who does not see its log."""

import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from draftline.errors import shortened

_FOR_DEVELOPERS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)
_REPEAT_AFTER_S = 600
_MOST_REMEMBERED = 100


class Notice(NamedTuple):
    text: str
    is_advice: bool = False
    """Logged as information: it names a faster setting, and is only for those who left that on `auto`."""

    def __str__(self) -> str:
        return self.text if self.is_advice else f"warning: {self.text}"


class Repeats:
    """Every actor of a pool has the same to say."""

    def __init__(self) -> None:
        self._said: dict[Notice, float] = {}

    def is_new(self, notice: Notice) -> bool:
        now = time.monotonic()
        self._said = {each: when for each, when in self._said.items() if now - when < _REPEAT_AFTER_S}
        if notice in self._said or len(self._said) >= _MOST_REMEMBERED:
            return False
        self._said[notice] = now
        return True


def forward_notices(send: Callable[[Notice], object] | None) -> None:
    """From now on, this process's Python warnings and Draftline's log go to `send` as well as to its own log."""
    logger = logging.getLogger("draftline")
    logger.handlers, logger.propagate = [_Forwarder(send)], False
    logger.setLevel(logging.INFO)

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, _FOR_DEVELOPERS):
            logger.warning("%s", message)

    warnings.showwarning = show


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Notice], object] | None) -> None:
        super().__init__()
        self._send, self._repeats = send, Repeats()

    def emit(self, record: logging.LogRecord) -> None:
        notice = Notice(shortened(record.getMessage(), 600), record.levelno < logging.WARNING)
        if self._repeats.is_new(notice):
            print(notice, file=sys.stderr, flush=True)
            if self._send:
                self._send(notice)
