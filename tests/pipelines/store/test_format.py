"""A folder written in a released format must open and resume in every later version. Never write one again."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.actors.model import Loader
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.report import write_page
from draftline.pipelines.export.status import read_report
from draftline.pipelines.export.train_head import _examples
from draftline.pipelines.store.folder import OutputFolder
from tests.pipelines.engines import expected_tokens

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1"
FIXTURES = FIXTURE.parent
MODEL = FIXTURES / "head-format-1" / "model"
FORMAT_2_STEPS = [
    {
        "name": "solve",
        "decoding": {"n": 2},
        "columns": {"digit": "left(content, 1)::INT"},
        "keep": "digit % 2 = input.parity",
        "until": {"kept": 1, "max_n": 4},
    },
    {"name": "again", "history": "solve", "template": "Not {{ solve.digit }}?"},
]


@pytest.fixture
def old_job(bench):
    shutil.copytree(FIXTURE, bench.folder, dirs_exist_ok=True)
    return bench


def test_an_interrupted_version_1_job_resumes(old_job, ray_cluster):
    kept = [part.read_bytes() for part in old_job.parts()]
    report = old_job.run(decoding={"n": 2, "seed": 7})
    assert (report.state, report.rows_done, report.errors) == ("complete", 6, {"invalid_row": 1})
    assert sorted(old_job.engine_rows()) == ["e", "f"]
    assert [part.read_bytes() for part in old_job.parts()[:2]] == kept
    assert [(row["id"], row["token_ids"]) for row in old_job.rows() if not row["error_code"]] == [
        (row_id, expected_tokens(row_id, index, 7)) for row_id in "acdef" for index in (0, 1)
    ]
    assert old_job.rows()[-1]["input"] == {"id": "f", "prompt": "sixth", "meta": '{"k": 1}'}
    assert all(pq.read_schema(part) == pq.read_schema(old_job.parts()[0]) for part in old_job.parts())
    assert (report.finish_reasons, report.rows_kept) == ({"stop": 10, "error": 1}, 10)


def test_a_version_1_job_over_alpaca_rows_resumes_with_its_own_prompts(inline, tmp_path):
    """`expected` holds the parts that the release wrote, and that were then taken out of the folder."""
    shutil.copytree(FIXTURES / "format-1-alpaca", tmp_path, dirs_exist_ok=True)
    inline.model, inline.loader = MODEL, Loader()
    settings = {"decoding": {"max_tokens": 6, "seed": 7}, "engine__kv_cache_gib": 0.02}
    with pytest.raises(RefusedError, match=r'input.context_column was unset and is now "input"'):
        inline.run(**settings, input__context_column="input")
    inline.run(**settings)
    expected, resumed = pq.read_table(tmp_path / "expected"), pq.read_table(inline.output)[2:]
    assert resumed.schema == expected.schema
    same = ["id", "prompt_token_ids", "token_ids", "text", "finish_reason", "input"]
    assert resumed.select(same) == expected.select(same)

    inline.output = tmp_path / "new"
    assert inline.run(**settings, reuse=tmp_path / "out").reused_candidates == 0
    old_prompts = expected["prompt_token_ids"].to_pylist()
    assert all(row["prompt_token_ids"] not in old_prompts for row in inline.rows())


def test_a_version_1_folder_opens_in_export_report_and_train_head(tmp_path):
    out = str(shutil.copytree(FIXTURE / "out", tmp_path / "out"))
    for name, file_format in (("a.parquet", "jsonl"), ("batch.jsonl", "openai-batch")):
        with pytest.raises(DraftlineError, match="only 4 of 6"):
            export_results(out, str(tmp_path / name), file_format)
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == pq.read_table(out).to_pylist()
    first = json.loads((tmp_path / "batch.jsonl").read_text().splitlines()[0])
    assert [choice["message"]["content"] for choice in first["response"]["body"]["choices"]] == ["a/0", "a/1"]
    write_page(out)
    assert "4 of 6 input rows done" in (tmp_path / "out/_report.html").read_text()
    assert [example.id for example in _examples(OutputFolder.open(out))] == list("aaccdd")


def test_an_interrupted_version_2_recipe_resumes(inline, tmp_path):
    shutil.copytree(FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    inline.model = MODEL
    kept = {part: part.read_bytes() for part in inline.output.glob("*/part-*")}
    assert [step.parts_done for step in read_report(inline.output, verify=True).steps.values()] == [2, 1]
    assert inline.run(steps=FORMAT_2_STEPS).state == "complete"
    assert {part: part.read_bytes() for part in kept} == kept
    resumed, inline.output = [inline.rows("solve"), inline.rows("again")], tmp_path / "fresh"
    inline.run(steps=FORMAT_2_STEPS)
    assert resumed == [inline.rows("solve"), inline.rows("again")]


@pytest.mark.parametrize(("key", "message"), [("format_version", "newer Draftline"), ("sampler_version", "sampler")])
def test_another_version_is_refused(old_job, key, message):
    path = old_job.output / "_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 99}))
    with pytest.raises(RefusedError, match=message):
        old_job.run(decoding={"n": 2, "seed": 7})


def test_a_job_whose_rows_all_failed_is_a_failure(bench, ray_cluster):
    bench.write("a.jsonl", [{"prompt": ""}])
    with pytest.raises(DraftlineError, match=r"every row failed.*a.jsonl line 1"):
        bench.run()
    assert read_report(bench.output).state == "complete"
