import pytest

from draftline.pipelines.curation import blocks


@pytest.fixture
def small_blocks(monkeypatch):
    """A few hundred rows then make several blocks."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100_000)
