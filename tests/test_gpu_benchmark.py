"""benchmarks/gpu.py, on the CPU."""

import re
import subprocess
import sys

import pytest
import torch
import transformers

from benchmarks import gpu
from draftline.models.rope import Rope

TINY = ["--tiny", "--device", "cpu", "--repeats", "1"]
# Importing a module that is set to None fails, and so does connecting anywhere.
ISOLATED = (
    "import runpy, socket, sys; sys.modules['ray'] = None; socket.socket.connect = None; "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def test_it_checks_and_times_both_models_without_ray_or_a_network():
    run = subprocess.run([sys.executable, "-c", ISOLATED, gpu.__file__, *TINY], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    errors = re.findall(r"(?:samples|beams|drafts) +(\S+) +\S+ +ok", run.stdout)
    assert len(errors) == 6 and max(map(float, errors)) < 1e-4
    assert len(re.findall(r"\d+ +\d+ +[\d.]+x", run.stdout)) == 6


def test_it_fails_an_engine_that_is_wrong(monkeypatch, capsys):
    table = Rope.table
    monkeypatch.setattr(Rope, "table", lambda *arguments: table(*arguments).flip(1))
    assert gpu.main(["qwen3.5-0.8b", *TINY]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "parameters"), [("qwen3-8b", 8_190_735_360), ("qwen3.5-0.8b", 752_393_024)])
def test_the_shapes_add_up_to_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**gpu.SHAPES[name]))
    assert model.num_parameters() == parameters
