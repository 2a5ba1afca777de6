"""What a worker's model says of the requests that it holds, by which its actor takes further units."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from draftline.actors.ledger import Ledger
from draftline.actors.model import Batch, Loader, Model
from draftline.configs import Settings
from draftline.decoding.types import Request
from draftline.errors import DraftlineError


def test_requests_count_while_the_engine_is_still_loading():
    loading, may_end = Event(), Event()

    class SlowLoader(Loader):
        def engine(self, settings):
            loading.set()
            may_end.wait(60)
            raise DraftlineError("no engine")

    settings = Settings.parse({"model": {"name": "any"}, "engine": {"device": "cpu", "max_sequences": 4}})
    model = Model(settings, SlowLoader(), Ledger(1))
    requests = [Request(str(row), [1], settings.decoding) for row in range(7)]
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(model.generate, "first", lambda: Batch(requests))
        assert loading.wait(60)
        held = model.unfinished, model.waiting
        may_end.set()
        with pytest.raises(DraftlineError, match="no engine"):
            results.result()
    assert held == (7, 3)
