"""A folder written in a released format must open and resume in every later version. Never write one again."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.actors.model import Loader
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.report import write_page
from draftline.pipelines.export.status import read_report
from draftline.pipelines.export.train_head import _examples
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.locations import Location
from tests.pipelines.engines import expected_tokens
from tests.pipelines.test_recipe import drawn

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


def test_an_interrupted_version_1_job_resumes(old_job):
    old_job.on_ray, before = False, pq.read_table(old_job.output)
    report = old_job.run(decoding={"n": 2, "seed": 7})
    assert (report.state, report.rows_done, report.errors) == ("complete", 6, {"invalid_row": 1})
    assert sorted(old_job.engine_rows()) == ["e", "f"]
    same = [name for name in before.column_names if name != "error_message"]
    assert pq.read_table(old_job.output)[: len(before)].select(same) == before.select(same)
    assert [(row["id"], row["token_ids"]) for row in old_job.rows() if not row["error_code"]] == [
        (row_id, expected_tokens(row_id, index, 7)) for row_id in "acdef" for index in (0, 1)
    ]
    assert old_job.rows()[-1]["input"] == {"id": "f", "prompt": "sixth", "meta": '{"k": 1}'}
    assert all(pq.read_schema(part) == pq.read_schema(old_job.parts()[-1]) for part in old_job.parts())
    assert (report.finish_reasons, report.rows_kept) == ({"stop": 10, "error": 1}, 10)


def test_a_version_1_job_whose_prompts_would_change_is_refused_with_the_command_that_carries_on(inline, tmp_path):
    """`expected` holds the parts that the release wrote, and that were then taken out of the folder."""
    shutil.copytree(FIXTURES / "format-1-alpaca", tmp_path, dirs_exist_ok=True)
    inline.model, inline.loader = MODEL, Loader()
    settings = {"decoding": {"max_tokens": 6, "seed": 7}, "engine__kv_cache_gib": 0.02}
    stored = {path: path.read_bytes() for path in inline.output.glob("*.*")}
    with pytest.raises(RefusedError, match=f"another prompt.*--output {inline.output}-2 --reuse {inline.output}"):
        inline.run(**settings)
    assert {path: path.read_bytes() for path in inline.output.glob("*.*")} == stored

    inline.run(
        **settings,
        input__context_column=None,
        input__special_tokens="parse",
        input__final_assistant="reply",
        input__tools_column=None,
        input__chat_template_kwargs_column=None,
    )
    expected, resumed = pq.read_table(tmp_path / "expected"), pq.read_table(inline.output)[2:]
    same = ["id", "prompt_token_ids", "token_ids", "text", "finish_reason", "input"]
    assert resumed.select(same) == expected.select(same)


def test_a_version_1_folder_opens_in_export_report_and_train_head(tmp_path):
    out = str(shutil.copytree(FIXTURE / "out", tmp_path / "out"))
    for name, file_format in (("a.parquet", "jsonl"), ("batch.jsonl", "openai-batch")):
        with pytest.raises(DraftlineError, match="only 4 of 6"):
            export_results(out, str(tmp_path / name), file_format)
    stored = pq.read_table(out)
    assert pq.read_table(tmp_path / "a.parquet").select(stored.column_names).to_pylist() == stored.to_pylist()
    first = json.loads((tmp_path / "batch.jsonl").read_text().splitlines()[0])
    assert [choice["message"]["content"] for choice in first["response"]["body"]["choices"]] == ["a/0", "a/1"]
    write_page(out)
    assert "4 of 6 input rows done" in (tmp_path / "out/_report.html").read_text()
    assert [example.id for example in _examples(OutputFolder.open(out))] == list("aaccdd")


@pytest.fixture
def old_recipe(inline, tmp_path):
    shutil.copytree(FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    inline.model = MODEL
    return inline


def test_a_version_2_recipe_opens_whole(old_recipe):
    assert [step.parts_done for step in read_report(old_recipe.output, verify=True).steps.values()] == [2, 1]
    for step in ("solve", "again"):
        stored = pq.read_table(old_recipe.output / step).drop_columns("input")
        read = pa.concat_tables(OutputFolder.open(old_recipe.output / step).tables())
        assert read.select(stored.column_names).to_pylist() == stored.to_pylist()
        assert read["completion_tokens"].to_pylist() == [
            tokens and len(tokens) for tokens in stored["token_ids"].to_pylist()
        ]


@pytest.mark.parametrize("writes", [0, 1, 2, 3, 5, None])
def test_a_version_2_recipe_resumes_whenever_its_migration_is_killed(old_recipe, tmp_path, monkeypatch, writes):
    had = {(row["id"], row["index"]) for step in ("solve", "again") for row in old_recipe.rows(step)}
    write, left = Location.write, itertools.count(writes or 0, -1)

    def dying(location, *arguments, **options):
        if options.get("replace", True) and "_staged" not in location.path and next(left) <= 0:
            raise DraftlineError("killed")
        return write(location, *arguments, **options)

    if writes is not None:
        with monkeypatch.context() as patch, contextlib.suppress(DraftlineError):
            patch.setattr(Location, "write", dying)
            old_recipe.run(steps=FORMAT_2_STEPS)
        assert not read_report(old_recipe.output, verify=True).problems
    assert old_recipe.run(steps=FORMAT_2_STEPS).state == "complete"
    assert not had & set(drawn(old_recipe))
    resumed, old_recipe.output = [old_recipe.rows("solve"), old_recipe.rows("again")], tmp_path / "fresh"
    old_recipe.run(steps=FORMAT_2_STEPS)
    assert resumed == [old_recipe.rows("solve"), old_recipe.rows("again")]


def test_reuse_copies_from_a_version_2_recipe(old_recipe, tmp_path):
    old = old_recipe.output
    had = sum(not row["error_code"] for step in ("solve", "again") for row in old_recipe.rows(step))
    manifest = old / "_manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/format-2/model", str(MODEL)))  # as if it had run here
    old_recipe.output = tmp_path / "new"
    assert old_recipe.run(steps=FORMAT_2_STEPS, reuse=old).reused_candidates == had


@pytest.mark.parametrize(("key", "message"), [("format_version", "newer Draftline"), ("sampler_version", "sampler")])
def test_another_version_is_refused(old_job, key, message):
    path = old_job.output / "_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 99}))
    with pytest.raises(RefusedError, match=message):
        old_job.run(decoding={"n": 2, "seed": 7})


def test_a_job_whose_rows_all_failed_is_a_failure(bench):
    bench.on_ray = False
    bench.write("a.jsonl", [{"prompt": ""}])
    with pytest.raises(DraftlineError, match=r"every row failed.*a.jsonl line 1"):
        bench.run()
    assert read_report(bench.output).state == "complete"
