"""Getting an actor's warnings to the user, who does not see its log."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from draftline.errors import shortened

_FOR_DEVELOPERS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)
_REPEAT_AFTER_S = 600
_MOST_REMEMBERED = 100
_OUTAGE_LOGS = ("draftline.pipelines.store", "draftline.engine.api.client")
_FOR_LIFE = contextlib.ExitStack()


class Notice(NamedTuple):
    text: str
    is_advice: bool = False
    """Logged as information: it names a faster setting, and is only for those who left that on `auto`."""
    is_passing: bool = False
    """News of the storage or a server, such as an outage, which says nothing about the rows."""

    def __str__(self) -> str:
        return self.text if self.is_advice else f"warning: {self.text}"


class Repeats:
    """Holds back a notice that was given lately, since every actor of a pool has the same to say."""

    def __init__(self) -> None:
        self._said: dict[Notice, float] = {}

    def is_new(self, notice: Notice) -> bool:
        now = time.monotonic()
        self._said = {each: when for each, when in self._said.items() if now - when < _REPEAT_AFTER_S}
        if notice in self._said or len(self._said) >= _MOST_REMEMBERED:
            return False
        self._said[notice] = now
        return True


@contextlib.contextmanager
def forwarding_notices(send: Callable[[Notice], object] | None, *, echo: bool = True) -> Iterator[None]:
    """Sends this process's Python warnings and Draftline's log to `send`, and with `echo` to its own log too."""
    logger = logging.getLogger("draftline")
    before = logger.handlers, logger.propagate, logger.level, warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, _FOR_DEVELOPERS):
            logger.warning("%s", message)

    logger.handlers, logger.propagate, warnings.showwarning = [_Forwarder(send, echo)], False, show
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level, warnings.showwarning = before
        logger.setLevel(level)


def forward_notices(send: Callable[[Notice], object] | None) -> None:
    """`forwarding_notices` for the rest of an actor's life."""
    _FOR_LIFE.enter_context(forwarding_notices(send))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Notice], object] | None, echo: bool) -> None:
        super().__init__()
        self._send, self._echo, self._repeats = send, echo, Repeats()

    def emit(self, record: logging.LogRecord) -> None:
        text = shortened(record.getMessage(), 600)
        notice = Notice(text, record.levelno < logging.WARNING, record.name.startswith(_OUTAGE_LOGS))
        if self._repeats.is_new(notice):
            if self._echo:
                print(notice, file=sys.stderr, flush=True)
            if self._send:
                self._send(notice)
