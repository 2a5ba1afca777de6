"""Getting one sample from a server, however many attempts that takes."""

import asyncio
import json
import logging
import random
import re
import time
import urllib.request
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import pydantic

from draftline import __version__
from draftline.configs.api import ApiConfig
from draftline.decoding.types import Candidate
from draftline.engine.api.account import Account
from draftline.engine.api.faults import Fault, RejectedError, StoppedError, error_in
from draftline.engine.api.limits import Metering, Window
from draftline.engine.api.replies import BYTES_PER_TOKEN, Reply
from draftline.engine.api.requests import TEXT_PATH, ApiRequest
from draftline.errors import RowError

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 30
_FIRST_CONTACT_PATIENCE_S = 30  # a server that has never answered is more likely misspelled than away
_HEAD_START_S = 0.2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_THROTTLED_PAUSE_S = 0.5, 30, 1
_ATTEMPTS_BEFORE_WARNING = 3
_OWN_FAULTS_TO_FAIL_ROW = 3
_URL_CREDENTIALS = re.compile(r'://[^\s/@"]+@')


class Client:
    """Sends requests to one server, from one event loop. `most` is how many it may have in flight."""

    def __init__(self, api: ApiConfig, most: int, meter: Metering) -> None:
        self.account, self.counts = Account(api, meter), Counter[str]()
        self._api, self._url, self._key, self._window = api, urlsplit(api.url), api.key(), Window(most)
        self._session: aiohttp.ClientSession
        self._accepted_fields: set[str] = set()
        self._replied_at = self._began_at = 0.0
        self._has_answered = False
        self.stopped: StoppedError | None = None
        """Once this is set, nothing more is sent."""

    async def open(self) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"draftline/{__version__}"}
        # aiohttp's `trust_env` would find the proxy, but would also send a password from ~/.netrc.
        is_direct = urllib.request.proxy_bypass(self._url.netloc)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the window is the limit, and aiohttp's own is 100
            timeout=aiohttp.ClientTimeout(total=self._api.timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
            headers=headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            proxy=None if is_direct else urllib.request.getproxies().get(self._url.scheme),
        )

    async def close(self) -> None:
        await self._session.close()

    async def sample(self, request: ApiRequest, index: int) -> Candidate:
        """Gets one candidate, from the journal or else from the server.

        Raises `RowError` if this row cannot be served, and `StoppedError` if none can.
        """
        # An image is read from the job's store, and that must not hold up the other requests.
        payload = await asyncio.to_thread(request.payload, index) if request.has_images else request.payload(index)
        key = request.key(index, payload)
        if request.journal and (stored := await asyncio.to_thread(request.journal.find, key)):
            return Reply.model_validate(json.loads(stored)).candidate(request, index)
        try:
            reply = await self._ask(request, payload, key)
        except Fault as fault:
            if remedy := fault.remedy(request.job_fields - self._accepted_fields):
                if fault.status == 404 and request.path == TEXT_PATH:
                    remedy += f"; if the server has no {TEXT_PATH}, give messages, and not plain text"
                raise self._stop(f"{self._api.url} answered with {fault}; {remedy}") from None
            raise fault.row_error() from None
        candidate = reply.candidate(request, index)
        self.counts.update(
            prompt_tokens=candidate.prompt_tokens or 0, generated_tokens=candidate.completion_tokens or 0
        )
        return candidate

    async def _ask(self, request: ApiRequest, payload: bytes, key: str) -> Reply:
        """Waits out every fault that may pass, and raises any other."""
        retries = _Retries()
        while True:
            async with self._window.slot(first=retries.attempts > 0):
                try:
                    return await self._attempt(request, payload, key)
                except Fault as fault:
                    if not fault.may_pass:
                        raise
                    # It waits in its slot, or the next request would only run into the same fault.
                    await asyncio.sleep(self._pause(request, fault, retries))

    async def _attempt(self, request: ApiRequest, payload: bytes, key: str) -> Reply:
        await self._await_first_request()
        most = request.body.get("max_completion_tokens") or request.body.get("max_tokens")
        async with self.account.admitted(len(payload) // BYTES_PER_TOKEN, most):
            if self.stopped:
                raise self.stopped
            self.counts["running_requests"] += 1
            try:
                reply, data = await self._post(request.path, payload)
                self.account.pay(tokens := reply.paid_tokens(payload))
                self._accepted_fields |= request.job_fields
                self._replied_at = time.monotonic()
                self._window.answered()
                if request.journal:  # within the slot, so that a kill loses no more replies than there are slots
                    await asyncio.to_thread(request.journal.add, key, data, tokens)
            finally:
                self.counts["running_requests"] -= 1
        return reply

    async def _await_first_request(self) -> None:
        """Gives the first request a head start, so that a bad key or setting is seldom sent more than once."""
        if not self._began_at:
            self._began_at = time.monotonic()
            return
        while not self._has_answered and time.monotonic() < self._began_at + _HEAD_START_S:
            await asyncio.sleep(_HEAD_START_S / 20)

    async def _post(self, path: str, payload: bytes) -> tuple[Reply, bytes]:
        url = self._url._replace(path=self._url.path + path).geturl()
        self.counts["requests"] += 1
        try:
            async with self._session.post(url, data=payload, allow_redirects=False) as response:
                data = await response.read()
        except TimeoutError:
            raise Fault(None, f"no answer came in time (model.api.timeout_s is {self._api.timeout_s:g})") from None
        except aiohttp.ClientError as error:
            raise Fault(None, self._without_secrets(f"{type(error).__name__}: {error}")) from None
        self._has_answered = True
        body = _parsed(data)
        if response.status != 200 or error_in(body):
            text = self._without_secrets(data.decode(errors="replace"))
            raise Fault.of(response.status, response.headers, _parsed(text))
        try:
            return Reply.model_validate(body), data
        except pydantic.ValidationError as error:
            problem = error.errors(include_input=False)[0]
            where = ".".join(map(str, problem["loc"])) or "the body"
            raise Fault(None, f"its answer is no completion ({where}: {problem['msg']})") from None

    def _pause(self, request: ApiRequest, fault: Fault, retries: "_Retries") -> float:
        """How long to wait after a fault that may pass. Raises if it has been waited out for too long."""
        now, is_throttled = time.monotonic(), fault.status == 429
        retries.add(now, is_own_fault=fault.status == 500 and self._replied_at > retries.last > 0)
        self.counts["throttled_requests" if is_throttled else "failed_requests"] += 1
        patience = self._api.patience_s
        if fault.status is None and not self._replied_at:
            patience = min(patience, _FIRST_CONTACT_PATIENCE_S)
        if is_throttled:
            self._window.throttled()
        elif retries.attempts == _ATTEMPTS_BEFORE_WARNING:
            logger.warning("%s is failing; waiting up to %g seconds for it", self._api.url, patience)
        # A request that keeps losing the race for a rate limit has not failed while others get through.
        since = max(retries.first, self._replied_at) if is_throttled else retries.first
        if now - since + fault.retry_after <= patience:
            longest = _LONGEST_THROTTLED_PAUSE_S if is_throttled else _LONGEST_PAUSE_S
            backoff = min(_FIRST_PAUSE_S * 2 ** min(retries.attempts - 1, 10), longest, patience / 4)
            return max(fault.retry_after * random.uniform(1, 1.2), backoff * random.uniform(0.5, 1))
        if retries.own_faults >= _OWN_FAULTS_TO_FAIL_ROW:
            raise RowError("server_error", f"the server kept failing on this row while it served others ({fault})")
        wait = (
            f"asks for a pause of {fault.retry_after:,.0f}"
            if fault.retry_after > patience
            else f"failed for {patience:g}"
        )
        raise self._stop(
            f"{self._api.url} {wait} seconds, at row {request.id!r} ({fault}); check the server, and run the same "
            "command again. model.api.patience_s sets how long an outage is waited out"
        )

    def _stop(self, message: str) -> StoppedError:
        self.stopped = self.stopped or (StoppedError if self._replied_at else RejectedError)(message)
        return self.stopped

    def _without_secrets(self, text: str) -> str:
        """Removes the key, which some servers repeat in their errors, and a proxy's password, which aiohttp shows."""
        text = _URL_CREDENTIALS.sub("://", text)
        return text.replace(self._key, "<key>") if self._key else text


class _Retries:
    """One request's failed attempts."""

    def __init__(self) -> None:
        self.attempts = 0
        self.first = self.last = 0.0
        self.own_faults = 0
        """How often it failed again with a 500 although the server had answered another in between."""

    def add(self, now: float, *, is_own_fault: bool) -> None:
        self.attempts, self.own_faults = self.attempts + 1, self.own_faults + is_own_fault
        self.first, self.last = self.first or now, now


def _parsed(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data
