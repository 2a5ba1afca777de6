"""Waiting out an outage of S3 or the hub."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tenacity

logger = logging.getLogger(__name__)

PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PATIENCE_S = 600
_FIRST_CONTACT_PATIENCE_S = 45  # a service that has never answered is more likely misspelled than away
_SAME_OUTAGE_S = 120


@dataclass
class Service:
    """What this process knows of one remote service."""

    name: str
    may_pass: Callable[[BaseException], bool]
    """Whether an error may go away by itself."""
    has_answered: bool = False
    _gave_up_at: float = -math.inf

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `function` until it returns, fails for a lasting reason, or the service has been away too long."""
        patience = _PATIENCE_S if self.has_answered else _FIRST_CONTACT_PATIENCE_S
        if time.monotonic() - self._gave_up_at < _SAME_OUTAGE_S:
            patience = 0  # cleaning up after a failure should not wait all over again

        def warn(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 2:
                logger.warning("%s is not answering; waiting up to %d seconds for it", self.name, patience)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self.may_pass),
            wait=tenacity.wait_random_exponential(0.5, max=8),
            stop=tenacity.stop_after_delay(patience),
            before_sleep=warn,
            reraise=True,
        )
        try:
            result = retrying(function, *args, **kwargs)
        except Exception as error:
            if self.may_pass(error):
                self._gave_up_at = time.monotonic()
            raise
        self.has_answered, self._gave_up_at = True, -math.inf
        return result
