"""The ledger as a Ray actor, and what a Ray actor does to join its run."""

import gc
import os
from collections.abc import Callable
from typing import Any, NoReturn, cast

import ray

from draftline.actors.cluster import beside_driver
from draftline.actors.ledger import Ledger
from draftline.actors.notices import Notice, forward_notices
from draftline.errors import DraftlineError

_OBJECTS_PER_COLLECTION = 50_000  # more than a part's rows make, so most are gone before the collector looks


class RemoteLedger:
    """A handle whose methods are those of `Ledger`, and wait for its answer."""

    def __init__(self, actors: int, context_length: int | None = None, paid_tokens: int = 0) -> None:
        self.actor: Any = ray.remote(Ledger).options(**beside_driver()).remote(actors, context_length, paid_tokens)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(Ledger, method):
            raise AttributeError(method)
        return lambda *arguments: ray.get(getattr(self.actor, method).remote(*arguments))

    def join(self) -> Ledger:
        """Called once in each worker. Raises `DraftlineError` if its predecessors have died too often."""
        forward_notices(self.notify)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        if reason := self.starting(ray.get_runtime_context().get_actor_id()):
            raise DraftlineError(reason)
        return cast(Ledger, self)

    def notify(self, notice: Notice) -> None:
        self.actor.notify.remote(notice)

    def loaded(self, context_length: int) -> int:
        # Left alone, the collector keeps walking the libraries' objects, with the engine's thread stopped.
        gc.collect()
        gc.freeze()
        return int(ray.get(self.actor.loaded.remote(context_length)))

    def dying(self, cause: str, batches: list[str]) -> NoReturn:
        """Has Ray start a new process, since a failed engine may have left the device unusable."""
        try:
            ray.get(self.actor.dying.remote(cause, batches))
        finally:
            os._exit(1)
