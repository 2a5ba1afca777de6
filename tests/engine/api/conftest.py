import contextlib

import pytest

import draftline
from draftline.engine.api import client
from tests.provider import Provider


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture
def connect(provider, monkeypatch):
    """Opens an `LLM` on the provider. Its pauses are short."""
    monkeypatch.setattr(client, "_FIRST_PAUSE_S", 0.005)
    with contextlib.ExitStack() as stack:

        def connect(engine=None, **api):
            return stack.enter_context(draftline.LLM("org/teacher", api={"url": provider.url, **api}, engine=engine))

        yield connect
