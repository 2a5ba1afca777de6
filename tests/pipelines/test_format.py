"""A folder written in format version 1 must open and resume in every later version. Never write it again."""

import json
import shutil
from pathlib import Path

import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.output.report import read_report
from tests.pipelines.engines import expected_tokens

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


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
