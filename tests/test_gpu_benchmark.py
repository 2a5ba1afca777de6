"""benchmarks/gpu.py, on the CPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import draftline

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
# Importing a module that is set to None fails, and so does connecting anywhere.
ISOLATED = f"""
import os, socket, sys
sys.modules['ray'] = None
socket.socket.connect = None
sys.path.insert(0, {str(BENCHMARKS)!r})
import gpu
"""


def check(folder, *arguments, change=""):
    """The exit status and the report's parts."""
    options = ["--tiny", "--device", "cpu", "--repeats", "1", "--minutes", "30", "--output", folder / "report.json"]
    program = f"{ISOLATED}\n{change}\nsys.exit(gpu.main())"
    run = subprocess.run([sys.executable, "-c", program, *options, *arguments], capture_output=True, text=True)
    assert "The report is" in run.stdout, run.stdout + run.stderr
    return run.returncode, json.loads((folder / "report.json").read_text())["parts"]


def test_it_checks_and_times_both_models_without_ray_or_a_network(tmp_path):
    (tmp_path / "test_one.py").write_text("def test_one(): pass")
    status, parts = check(tmp_path, "--tests", tmp_path / "test_one.py")
    assert status == 0, parts
    assert parts["tests"]["passed"] == 1
    for model in ("qwen3-8b", "qwen3.5-0.8b"):
        errors = [own["draftline"] for own in parts[f"{model}: parity"]["rms_error"].values()]
        assert len(errors) == 3 and max(errors) < 1e-4
        assert parts[f"{model}: eager"]["repeated"] == parts[f"{model}: eager"]["rows"] == 8
        for engine in ("eager", "transformers"):
            speeds = parts[f"{model}: {engine}"]["tokens_per_second"].values()
            assert len(speeds) == 3 and min(speeds) > 0


def test_a_wrong_engine_fails_it_and_a_failed_part_does_not_stop_the_rest(tmp_path):
    change = """
from draftline.models.rope import Rope
table = Rope.table
Rope.table = lambda *arguments: table(*arguments).flip(1)
gpu.PARTS["eager"] = lambda subject: os._exit(3)
gpu.PEERS["transformers"] = lambda subject: gpu.isolated(lambda: gpu.time.sleep(60), 0.1)
"""
    (tmp_path / "test_two.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2")
    status, parts = check(tmp_path, "qwen3.5-0.8b", "--tests", tmp_path / "test_two.py", change=change)
    assert status == 1
    assert [name for name, record in parts.items() if record["ok"]] == ["machine", "qwen3.5-0.8b: weights"]
    assert parts["qwen3.5-0.8b: parity"]["rms_error"]["samples"]["draftline"] > 0.002
    assert "status 3" in parts["qwen3.5-0.8b: eager"]["error"]
    assert "did not finish" in parts["qwen3.5-0.8b: transformers"]["error"]
    assert (parts["tests"]["passed"], len(parts["tests"]["failures"])) == (1, 1)


@pytest.mark.parametrize(("name", "parameters"), [("qwen3-8b", 8_190_735_360), ("qwen3.5-0.8b", 752_393_024)])
def test_the_shapes_add_up_to_the_published_sizes(monkeypatch, name, parameters):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.random_models import SHAPES

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPES[name]))
    assert model.num_parameters() == parameters


def test_a_steps_bytes_are_its_weights_and_its_rows_keys_and_values(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.gpu_parts import step_bytes
    from harness.random_models import SHAPES

    weights, keys_and_values = 8_190_735_360 - 151936 * 4096, 64 * 160 * 36 * 2 * 8 * 128
    assert step_bytes(SHAPES["qwen3-8b"], "bfloat16", rows=64, context=160) == 2 * (weights + keys_and_values)


def test_vllms_cpu_build_is_not_timed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.gpu_parts import time_vllm

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    monkeypatch.setitem(
        sys.modules, "vllm.platforms", SimpleNamespace(current_platform=SimpleNamespace(is_cpu=lambda: 1))
    )
    with pytest.raises(RuntimeError, match="built for the CPU"):
        time_vllm(None)


def test_the_engine_is_checked_with_its_default_cache(monkeypatch, tiny):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness.gpu_parts import Subject

    subject = Subject(str(tiny()), {}, "cpu", "float32", tiny=True, runs=1, bandwidth=1.0)
    with subject.engine() as checked, draftline.LLM(tiny(), dtype="float32", engine={"device": "cpu"}) as default:
        assert checked.stats()["pages_total"] == default.stats()["pages_total"]
