"""`model.kv_cache_dtype` is part of a job's identity."""

import json

import pytest

from draftline import RefusedError
from tests.pipelines.test_recipe import questions


@pytest.mark.parametrize(("begun", "other"), [("auto", "int8"), ("int8", "auto")])
def test_a_resume_refuses_another_cache_and_reuse_takes_nothing_from_it(inline, tmp_path, begun, other):
    inline.write("a.jsonl", questions(2))
    old = inline.run(model__kv_cache_dtype=begun)
    with pytest.raises(RefusedError, match=f'model.kv_cache_dtype was "{begun}" and is now "{other}"'):
        inline.run(model__kv_cache_dtype=other)
    for cache, reused in ((begun, 2), (other, 0)):
        inline.output = tmp_path / cache
        assert inline.run(model__kv_cache_dtype=cache, reuse=old.output).reused_candidates == reused


def test_a_manifest_without_the_key_means_auto(inline):
    inline.write("a.jsonl", questions(2))
    old, path = inline.run(), inline.output / "_manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["settings"]["model"]["kv_cache_dtype"]
    path.write_text(json.dumps(manifest))
    assert inline.run() == old
    with pytest.raises(RefusedError, match="kv_cache_dtype"):
        inline.run(model__kv_cache_dtype="int8")
