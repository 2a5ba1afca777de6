"""Downloads by the real hub client, from a hub on loopback that fails on request."""

import hashlib
import itertools
import json
import re
import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from draftline.errors import DraftlineError, RefusedError
from draftline.models import hub

COMMIT = "c0ffee" * 6 + "0123"
NAME = "org/model"
FILES = {
    "config.json": b"{}",
    "generation_config.json": b'{"eos_token_id": 1}',
    "chat_template.jinja": b"{{ messages }}",
    "trainer_state.json": b"[]",
    "model.safetensors": b"weights",
}


class Hub:
    def __init__(self):
        self.fail("", 0)

    def fail(self, pattern, count, status=503):
        self._pattern, self.failures_left, self._status = pattern, count, status

    def __call__(self, environ, start_response):
        return self._answer(Request(environ).path)(environ, start_response)

    def _answer(self, path):
        if self.failures_left and re.search(self._pattern, path):
            self.failures_left -= 1
            return Response(status=self._status)
        if NAME not in path:
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": oid(name)} for name in FILES]
            return Response(json.dumps(entries))
        if path.startswith("/api/"):
            return Response(json.dumps({"id": NAME, "sha": "0" * 40}))  # as on a mirror whose listing is ahead
        name = path.rpartition("/")[2]
        return Response(FILES[name], headers={"X-Repo-Commit": COMMIT, "ETag": f'"{oid(name)}"'})


def oid(name):
    return hashlib.sha1(FILES[name]).hexdigest()


@pytest.fixture
def server(monkeypatch, tmp_path):
    application = Hub()
    listener = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{listener.port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    clock = itertools.count(step=5)  # each look finds it 5 seconds later
    monkeypatch.setattr("tenacity.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    hub.download.cache_clear()
    yield application
    hub.download.cache_clear()
    listener.shutdown()


def test_an_outage_is_waited_out(server, caplog):
    server.fail("", 8)
    folder = hub.download(NAME, COMMIT, True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert not server.failures_left
    assert "trying again for up to 600 seconds" in caplog.text


def test_a_file_that_fails_at_first_is_fetched_again(server):
    server.fail("chat_template", 15)
    assert (hub.download(NAME, COMMIT, False) / "chat_template.jinja").read_bytes() == FILES["chat_template.jinja"]


@pytest.mark.parametrize("status", [503, 403])
def test_a_model_is_never_given_without_its_chat_template(server, monkeypatch, status):
    server.fail("chat_template", 10**6, status)
    with pytest.raises(DraftlineError):
        hub.download(NAME, COMMIT, False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DraftlineError):
        hub.download(NAME, COMMIT, False)


def test_a_long_outage_fails_the_job_without_blaming_its_settings(server):
    server.fail("", 10**6)
    with pytest.raises(DraftlineError, match="run the same command again") as failure:
        hub.download(NAME, COMMIT, False)
    assert not isinstance(failure.value, RefusedError)
    assert "model.name" not in str(failure.value)


def test_a_wrong_name_is_refused_at_once(server, caplog):
    with pytest.raises(RefusedError, match=r"check model\.name"):
        hub.download("org/other", None, False)
    with pytest.raises(RefusedError, match=r"check model\.adapter"):
        hub.download_adapter("org/other", None)
    assert "trying again" not in caplog.text


def test_a_cache_that_lacks_only_unread_files_serves_through_an_outage(server):
    (hub.download(NAME, None, True) / "trainer_state.json").unlink()
    hub.download.cache_clear()
    server.fail("", 10**6)
    assert hub.download(NAME, None, True).name == COMMIT


def test_a_cache_that_another_program_began_is_not_taken_for_the_whole_model(server):
    hf_hub_download(NAME, "config.json", revision=COMMIT)
    server.fail("", 10**6)
    with pytest.raises(DraftlineError, match=r"lacks chat_template\.jinja"):
        hub.download(NAME, COMMIT, False)


def test_the_shards_are_those_that_the_index_names(server, monkeypatch):
    shards = ["layers-0.safetensors", "layers-1.safetensors", "mtp.safetensors", "outside.safetensors"]
    index = {"weight_map": {f"tensor{number}": shard for number, shard in enumerate(shards)}}
    monkeypatch.setitem(FILES, "model.safetensors.index.json", json.dumps(index).encode())
    for name in [*shards, "consolidated.safetensors"]:
        monkeypatch.setitem(FILES, name, name.encode())
    assert not list(hub.download(NAME, None, False).glob("*.safetensors"))
    folder = hub.download(NAME, None, True)
    assert sorted(path.name for path in folder.glob("*.safetensors")) == shards

    (folder / shards[1]).resolve().unlink()
    hub.download.cache_clear()
    server.fail("", 10**6)
    with pytest.raises(DraftlineError, match="did not supply"):
        hub.download(NAME, COMMIT, True)


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_opens_at_once_while_the_hub_fails(server, caplog, status):
    hub.download(NAME, None, True)
    hub.download.cache_clear()
    server.fail("", 10**6, status)
    assert hub.download(NAME, None, True).name == COMMIT
    assert "trying again" not in caplog.text


def test_ctrl_c_is_not_waited_out(server, monkeypatch, caplog):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("huggingface_hub.hf_hub_download", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hub.download(NAME, None, False)
    assert "trying again" not in caplog.text
