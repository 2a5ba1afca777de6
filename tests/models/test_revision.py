"""A local model's identity: every byte counts, and is read once."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models import file_cache
from draftline.models.checkpoint import Checkpoint
from draftline.models.support import check_supported
from tests.tiny import SMOL

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def opened(folder, **settings):
    return Checkpoint.open(ModelConfig(name=folder, **settings))


def write_model(folder, last_value=0.0):
    folder.mkdir(exist_ok=True)
    embedding = torch.zeros(600, 512)
    embedding[-1, -1] = last_value
    save_file({"model.embed_tokens.weight": embedding}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache that takes even new files."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(file_cache, "_SETTLED_NS", 0)
    return tmp_path / "assets"


@pytest.fixture
def weight_reads(monkeypatch):
    reads, file_digest = [], hashlib.file_digest

    def counted(file, name):
        if file.name.endswith(".safetensors"):
            reads.append(file.name)
        return file_digest(file, name)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    return reads


def revision_in_a_new_run(folder):
    file_cache._in_process.clear()
    return opened(folder).revision


def test_fine_tunes_that_differ_in_one_added_token_are_two_models_and_a_copy_is_one(tmp_path):
    first, second = (opened(write_model(tmp_path / str(value), value)) for value in (1.0, 2.0))
    assert first.revision != second.revision
    assert not second.matches(first.revision)
    assert opened(shutil.copytree(first.folder, tmp_path / "moved")).matches(first.revision)


def test_weights_are_read_again_only_after_a_change_even_one_that_keeps_size_and_mtime(tmp_path, cache, weight_reads):
    folder = write_model(tmp_path / "model")
    first = revision_in_a_new_run(folder)
    assert revision_in_a_new_run(folder) == first
    (folder / "chat_template.jinja").write_text("new")
    second = revision_in_a_new_run(folder)
    assert len(weight_reads) == 1

    path = folder / "model.safetensors"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock has moved
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({first, second, revision_in_a_new_run(folder)}) == 3


def test_a_file_that_was_just_written_is_not_remembered(tmp_path, cache, weight_reads, monkeypatch):
    monkeypatch.setattr(file_cache, "_SETTLED_NS", 10**12)
    folder = write_model(tmp_path / "model")
    assert opened(folder).revision == opened(folder).revision
    assert len(weight_reads) == 2


def test_a_damaged_or_unusable_cache_costs_only_time(tmp_path, cache, weight_reads):
    folder = write_model(tmp_path / "model")
    expected = revision_in_a_new_run(folder)
    [entry] = cache.rglob("*.json")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert revision_in_a_new_run(folder) == expected
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    assert revision_in_a_new_run(folder) == opened(folder).revision == expected
    assert len(weight_reads) == 3


def test_the_sampled_revision_of_an_earlier_format_still_matches_its_model_only(tmp_path):
    stored = json.loads((FORMAT_1 / "out" / "_manifest.json").read_text())["model_revision"]
    folder = shutil.copytree(FORMAT_1 / "model", tmp_path / "model")
    assert opened(folder).matches(stored)
    assert opened(folder).revision.partition("-")[0] != stored.partition("-")[0]
    (folder / "added_tokens.json").write_text("{}")
    assert not opened(folder).matches(stored)


def test_a_remembered_pass_does_not_cover_other_settings(tiny, cache):
    assert check_supported(opened(tiny("qwen3_5"))) is True
    assert check_supported(opened(tiny())) is False
    with pytest.raises(RefusedError, match="gelu"):
        check_supported(opened(tiny(), config_overrides={"hidden_act": "gelu"}))


def test_a_model_that_was_seen_before_is_checked_and_tokenises_without_pytorch():
    checkpoint = opened(SMOL)
    check_supported(checkpoint)
    expected = checkpoint.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    script = f"""
import sys
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint
from draftline.models.support import check_supported
checkpoint = Checkpoint.open(ModelConfig(name={SMOL!r}, revision={checkpoint.commit!r}))
checkpoint.revision, checkpoint.max_length, checkpoint.vocab_size, check_supported(checkpoint)
assert "transformers" not in sys.modules
assert checkpoint.tokenizer.apply_chat_template([{{"role": "user", "content": "Hi"}}])["input_ids"] == {expected}
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
