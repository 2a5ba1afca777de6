"""Starting and stopping `draftline serve`, and the builder for `serve deploy`."""

import json
import shutil
import socket
import subprocess
import sys
from functools import partial

import pytest
from ray import serve

from draftline.actors.serve import build_app, launch
from draftline.actors.serve.deployment import plan_app
from draftline.configs import ServeConfig, Settings
from draftline.errors import DraftlineError, RefusedError
from tests.processes import free_port
from tests.serve.faulty import FaultyEngine
from tests.serve.support import KEY, MODEL, PATIENCE_S, QUICK_TO_LOAD, Endpoint, serve_command


def test_sigterm_lets_a_stream_finish(ray_cluster, tiny, tmp_path):
    log = tmp_path / "log"
    settings = [f"cluster.address={ray_cluster}", f"serve.drain_timeout_s={PATIENCE_S}", "speculation.method=off"]
    with serve_command(tiny(), log, *settings) as (process, endpoint):
        assert endpoint.raw("/v1/models", key=None)[0] == 401  # though the cluster's environment has no key
        stream = endpoint.complete(max_tokens=1500, stream=True, extra={"ignore_eos": True})
        process.terminate()
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 1500
        assert process.wait(PATIENCE_S) == 0
    assert "Traceback" not in log.read_text()
    assert not serve.status().applications


def test_a_replica_that_cannot_load_is_reported_with_its_cause(ray_cluster, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(RefusedError, match=r"^\S+ has no safetensors weights; pickled ones are never loaded$"):
        launch.run_server(Settings.parse({"model": str(tmp_path)}), port=free_port())
    assert not serve.status().applications


def test_an_unforeseen_failure_to_start_is_reported_too(ray_cluster, tiny, tmp_path, monkeypatch):
    (tmp_path / "no-start").touch()
    monkeypatch.setattr(launch, "plan_app", partial(plan_app, create=partial(FaultyEngine, tmp_path)))
    with pytest.raises(DraftlineError, match=r"^the engine did not start: MemoryError: no room for the weights$"):
        launch.run_server(Settings.parse({"model": tiny()}), port=free_port())


def test_a_port_in_use_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken, pytest.raises(RefusedError, match="--port"):
        launch.run_server(Settings.parse({"model": tiny()}), port=taken.getsockname()[1])


def test_an_open_address_without_a_key_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_API_KEY", " ")
    with pytest.raises(RefusedError, match=r"DRAFTLINE_API_KEY, or serve\.allow_no_key"):
        launch.run_server(Settings.parse({"model": str(tmp_path)}), host="0.0.0.0", port=free_port())
    with pytest.raises(RefusedError, match=r"DRAFTLINE_API_KEY, or serve\.allow_no_key"):
        build_app({"model": str(tmp_path)})


@pytest.mark.parametrize(
    ("host", "key", "allowed"), [("0.0.0.0", "", True), ("0.0.0.0", "secret", False), ("localhost", "", False)]
)
def test_a_key_or_a_loopback_address_or_the_setting_lets_it_go_on(tmp_path, monkeypatch, host, key, allowed):
    monkeypatch.setenv("DRAFTLINE_API_KEY", key)
    config = Settings.parse({"model": str(tmp_path), "serve": {"allow_no_key": allowed}})
    with pytest.raises(RefusedError, match=r"config\.json"):  # so nothing is ever served there
        launch.run_server(config, host=host, port=free_port())


def test_a_recipe_is_refused(tmp_path):
    recipe = {"model": "m", "steps": [{"name": "ask"}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "draftline.cli", "serve", str(tmp_path / "recipe.yaml")]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "cannot run steps" in refused.stderr) == (2, True)
    with pytest.raises(RefusedError, match="cannot run steps"):
        build_app(recipe)


def test_the_builder_scales_and_one_scrape_covers_all_replicas(ray_cluster, tiny, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_API_KEY", KEY)
    limits = {"model_name": MODEL, "autoscaling": {"min_replicas": 2, "max_replicas": 3}}
    endpoint = Endpoint(free_port())
    serve.start(http_options={"host": "127.0.0.1", "port": endpoint.port})
    try:
        serve.run(build_app({"model": {"name": tiny()}, "serve": limits, **QUICK_TO_LOAD}))
        assert (
            len({endpoint.complete(max_tokens=5, seed=2, extra={"ignore_eos": True}).choices[0].text for _ in range(8)})
            == 1
        )
        assert len({sample.labels["replica"] for sample in endpoint.samples()}) == 2
        assert endpoint.metrics()["generated_tokens_total"] == 40
        assert endpoint.raw("/metrics", key=None)[0] == 401
    finally:
        serve.shutdown()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding": {"n": 200}}, "serve.max_n"),
        ({"cluster": {"gpus_per_actor": 1}}, "cannot hold"),
        ({"serve": {"replica": 2}}, "did you mean 'replicas'"),
    ],
)
def test_the_builder_refuses_before_any_replica_starts(ray_cluster, tiny, monkeypatch, settings, message):
    monkeypatch.setenv("DRAFTLINE_API_KEY", KEY)
    with pytest.raises(RefusedError, match=message):
        build_app({"model": tiny(), **settings})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 2, "autoscaling": {"max_replicas": 4}}, "not both"),
        ({"autoscaling": {"min_replicas": 5, "max_replicas": 4}}, "cannot exceed"),
        ({"queue_limit": 8, "autoscaling": {"max_replicas": 4}}, "below queue_limit"),
        ({"parse_replies": True}, "no longer exists; delete it"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(RefusedError, match=message):
        ServeConfig.parse(settings)
