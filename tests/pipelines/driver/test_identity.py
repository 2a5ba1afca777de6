"""What makes two runs the same job, and what a folder remembers about its own."""

import json
import logging
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime

import duckdb
import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.publish import publish
from draftline.pipelines.export.report import write_page
from draftline.pipelines.export.status import read_report
from tests.pipelines.conftest import ROOT
from tests.pipelines.dice import Dice
from tests.pipelines.test_recipe import drawn, questions


@dataclass(frozen=True)
class Elsewhere(Dice):
    """Another machine, whose backend cuts the context to `fits` unless it is told a length."""

    kernel_path: str = "dice"
    fits: int = 200
    reproducible: bool = True

    def engine(self, config):
        engine = super().engine(config)
        engine.kernel_path, engine.context_length = self.kernel_path, config.model.max_length or self.fits
        engine.reproducible = self.reproducible
        self.log("lengths", engine.context_length)
        logging.getLogger("draftline.engine").warning("something about the rows")
        return engine


@pytest.fixture
def dated(inline):
    """Its chat template prints the date."""
    inline.model = shutil.copytree(inline.model, inline.folder / "dated")
    template = inline.model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + template.read_text())
    inline.write("a.jsonl", [*questions(3), {"id": "flaky", "question": "Sum"}])
    return inline


def test_the_date_is_stored_and_kept_by_a_retry_and_by_reuse(dated):
    first = dated.run(input__date="2020-02-03", output__rows_per_part=4)
    before = dated.rows()
    dated.signal("fixed")
    drawn(dated)
    dated.run(retry_failed=True)
    assert (drawn(dated), dated.rows()[:3]) == ([("flaky", 0)], before[:3])
    with pytest.raises(RefusedError, match=r'input.date was "2020-02-03" and is now "2020-02-04"'):
        dated.run(input__date="2020-02-04")

    dated.output = dated.folder / "copy"
    assert dated.run(reuse=first.output).reused_candidates == 4
    dated.output = dated.folder / "other-day"
    report = dated.run(reuse=first.output, input__date="2020-02-04")
    assert report.warnings == ["--reuse copied little: of 4 rows, 4 have another prompt"]
    dated.output, today = dated.folder / "today", datetime.now(UTC).date().isoformat()
    dated.run()
    assert json.loads((dated.output / "_manifest.json").read_text())["settings"]["input"]["date"] >= today


def test_a_resume_minds_the_order_of_a_schemas_properties_but_not_of_biases(inline):
    inline.write("a.jsonl", questions(1))
    properties = {"a": {"type": "integer"}, "b": {"type": "string"}}
    inline.run(decoding={"json_schema": {"properties": properties}, "logit_bias": {5: 1, 6: 2}})
    inline.run(decoding={"json_schema": {"properties": properties}, "logit_bias": {6: 2, 5: 1}})
    with pytest.raises(RefusedError, match=r"decoding.json_schema has its keys in another order"):
        inline.run(
            decoding={"json_schema": {"properties": dict(reversed(properties.items()))}, "logit_bias": {5: 1, 6: 2}}
        )


def test_a_resume_elsewhere_keeps_the_context_length_and_the_folder_tells_of_the_mixture(inline):
    inline.write("a.jsonl", questions(4))
    inline.loader = Elsewhere(inline.folder, kernel_path="native cpu avx2", fits=100)
    first = inline.run(output__rows_per_part=2)
    assert (first.kernel_paths, first.warnings) == (["native cpu avx2"], ["something about the rows"])
    shutil.copytree(inline.output, inline.folder / "first")
    inline.parts()[1].unlink()
    inline.loader = Elsewhere(inline.folder, kernel_path="native cuda sm90", fits=50)
    inline.run()
    assert inline.loader.read("lengths") == [100, 100]
    mixture = "its rows are a mixture (native cpu avx2; native cuda sm90)"
    assert [warning[: len(mixture)] for warning in read_report(inline.output).warnings] == [
        "something about the rows",
        mixture,
    ]

    inline.output = inline.folder / "more"
    assert mixture in inline.run(reuse=inline.folder / "first", decoding__n=2).describe()


def card_of(bench):
    publish(str(bench.output), str(bench.folder / "published"))
    return (bench.folder / "published/README.md").read_text()


def test_the_card_promises_nothing_after_a_fall_back_nor_of_rows_copied_from_one(inline):
    inline.write("a.jsonl", questions(2))
    assert inline.run().reproducible and "| yes |" in card_of(inline)
    inline.output, inline.loader = inline.folder / "fallen", Elsewhere(inline.folder, reproducible=False)
    assert not inline.run().reproducible and "| not promised |" in card_of(inline)
    inline.output, inline.loader = inline.folder / "copied", Dice(inline.folder)
    assert not inline.run(reuse=inline.folder / "fallen").reproducible


def test_the_card_of_a_mixture_promises_nothing_and_names_no_server(inline):
    inline.write("a.jsonl", questions(2))
    inline.run(output__rows_per_part=1)
    inline.parts()[1].unlink()
    inline.loader = Elsewhere(inline.folder, kernel_path="api http://teacher.internal:8000/v1")
    inline.run()
    card = card_of(inline)
    assert "| not promised |" in card and "a mixture" in card and "teacher" not in card


def test_the_inputs_warnings_stay_with_the_data(inline):
    inline.write("a.jsonl", [*questions(3), "{broken"])
    inline.run()
    [warning] = read_report(inline.output).warnings
    assert warning.startswith("1 record(s) cannot be used")
    write_page(str(inline.output))
    assert "1 record(s) cannot be used" in (inline.output / "_report.html").read_text()


def test_the_manifest_names_duckdb_and_a_version_that_no_earlier_release_had(inline):
    inline.write("a.jsonl", questions(1))
    inline.run()
    versions = json.loads((inline.output / "_manifest.json").read_text())["versions"]
    earlier = json.loads((ROOT / "tests/fixtures/format-2/out/solve/_manifest.json").read_text())["versions"]
    assert versions["duckdb"] == duckdb.__version__
    assert versions["draftline"] != earlier["draftline"]
    assert versions["draftline"] in (ROOT / "CHANGELOG.md").read_text()


def test_a_small_job_whose_rows_mostly_fail_is_a_failure_each_time(inline):
    inline.write("a.jsonl", [{"prompt": "x"}] + [{"prompt": ""}] * 198)
    for _ in range(2):
        with pytest.raises(DraftlineError, match=r"198 of 199 rows failed, more than output.max_error_fraction"):
            inline.run()
    assert inline.run(output__max_error_fraction=1).state == "complete"


def test_a_final_assistant_turn_is_refused_before_the_run(inline):
    inline.write(
        "a.jsonl", [{"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]}]
    )
    with pytest.raises(RefusedError, match=r"(?s)final_assistant.*drop.*continue.*reply"):
        inline.run()
    assert not inline.output.exists()
    inline.run(input__final_assistant="drop")
    assert json.loads(inline.rows()[0]["prompt_messages"]) == [{"role": "user", "content": "2+2?"}]


def test_an_unexpected_exception_in_a_worker_is_named(inline, monkeypatch):
    inline.write("a.jsonl", questions(1))
    monkeypatch.setattr("draftline.pipelines.generation.rounds.results_table", lambda results: 1 / 0)
    with pytest.raises(DraftlineError, match=r"part-000000.parquet with ZeroDivisionError: division by zero"):
        inline.run()


def test_the_plan_says_int8(inline, capsys):
    inline.write("a.jsonl", questions(1))
    inline.run(model__quantization="int8")
    assert f"Model    {inline.model} (int8)" in capsys.readouterr().err
