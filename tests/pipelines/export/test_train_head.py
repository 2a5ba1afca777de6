"""`draftline train-head` on a real job's output, and a stored head that every later version must load."""

from pathlib import Path

import pytest

import draftline
from draftline.actors.model import Loader
from draftline.pipelines.export.train_head import train_head_from_output

STORED = Path(__file__).parents[2] / "fixtures" / "head-format-1"
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}


def accepted_share(model, head):
    with draftline.LLM(model, mtp_head=head, speculation={"method": "mtp", "adaptive": False}) as llm:
        llm.generate([[first, 3, 1] for first in range(8)], **GREEDY)
        return llm.stats()["accepted_tokens"] / llm.stats()["generated_tokens"]


def test_a_head_of_format_1_loads_and_drafts():
    assert accepted_share(STORED / "model", STORED / "head") > 0.3


@pytest.mark.usefixtures("ray_cluster")
def test_a_jobs_output_trains_a_head_for_its_model(bench, capsys):
    bench.model, bench.loader, head = str(STORED / "model"), Loader(), bench.folder / "head"
    bench.write("a.jsonl", [{"prompt": [n % 8, n // 8 % 8, n // 64]} for n in range(200)] + [{"prompt": ""}])
    bench.run(decoding=GREEDY)

    report = train_head_from_output(str(bench.output), str(head), epochs=6)

    assert (report.examples, report.held_out_rows) == (180, 20)
    assert f"tokens per step: {report.tokens_per_step:.2f}" in capsys.readouterr().out
    assert accepted_share(bench.model, head) > 0.3
    with pytest.raises(draftline.RefusedError, match="not empty"):
        train_head_from_output(str(bench.output), str(head))
