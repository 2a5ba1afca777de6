"""Chunks and parts bounded in bytes, the choice of a backend, and the preview."""

import itertools
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.driver.run import Options
from draftline.pipelines.input import chunks
from draftline.pipelines.input import survey as planning
from draftline.pipelines.input.plan import Plan
from draftline.pipelines.input.staging import read_staged
from draftline.pipelines.store.locations import StorageError
from tests.pipelines.input.reading import Read


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_chunks_and_parts_are_bounded_in_bytes_and_hold_every_row_once(bench, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(planning, "_PART_BYTES", 1_000_000)
    rng = random.Random(0)
    prompts = [f"{at} " + "x" * (rng.randrange(4000) if 900 < at < 1400 else 5) for at in range(2500)]
    if name == "a.jsonl":
        bench.write(name, [{"prompt": prompt} for prompt in prompts])
    else:
        pq.write_table(pa.table({"prompt": prompts}), bench.input / name)
    read = Read(bench, decoding__max_tokens=8, decoding__n=2)
    reader = chunks.FileReader(read.source.files[0], read.config.input)
    assert max(chunk.table.nbytes for chunk in reader.chunks()) < 250_000
    parts, staging = [part.records() for part in read.parts], read.staging
    assert [row["prompt"] for part in parts for row in part] == prompts
    assert max(sum(len(row["prompt"]) for row in part) for part in parts) < 200_000
    assert len(parts) < 20

    next(Path(staging.path).glob("0-row-1*")).unlink()
    with pytest.raises(StorageError, match="missing or damaged"):
        read_staged(staging, 0, 1000, 1000)
    assert "0-1.arrow" not in staging.names()  # so that the next run stages the file again


def test_tiny_files_share_parts_but_batch_requests_and_large_files_do_not(bench):
    request = {"url": "/v1/completions", "body": {"prompt": "x"}}
    for number, rows in enumerate([2, 0, 2, 1, 3, 7, 1]):
        bench.write(f"{number}.jsonl", [{"prompt" if number % 2 else "text": f"{number}.{at}"} for at in range(rows)])
    bench.write("7.jsonl", [request | {"custom_id": "a"}])
    bench.write("8.jsonl", [request | {"custom_id": "b"}])
    read = Read(bench, output__rows_per_part=5)
    units = list(read.plan.units())
    assert [unit.rows for unit in units] == [5, 3, 5, 2, 1, 2]
    assert [read.plan.has_batch_requests(unit) for unit in units] == [False] * 5 + [True]
    assert [row.prompt for row in read.rows[:5]] == ["0.0", "0.1", "2.0", "2.1", "3.0"]
    assert [row.id for row in read.rows[:5]] == ["0.jsonl:1", "0.jsonl:2", "2.jsonl:1", "2.jsonl:2", "3.jsonl:1"]

    (Path(read.staging.path) / "2-0.arrow").unlink()
    read.source.stage_again(read.plan, units[:1], read.staging)
    assert read.reader.read(units[0]).records() == read.records[:5]
    assert read.source.first_rows(read.plan, 6).records() == read.records[:6]


def test_a_plan_that_an_earlier_release_stored_gives_each_file_its_own_parts():
    stored = json.loads((Path(__file__).parents[2] / "fixtures/format-1-alpaca/out/_manifest.json").read_text())
    assert list(Plan.model_validate(stored["plan"]).units()) == [(0, 0, 0, 2), (1, 0, 2, 2), (2, 1, 0, 1)]


@pytest.mark.parametrize("seed", range(5))
def test_columns_and_rows_are_the_same_under_any_limit_and_size_of_part(bench, seed):
    rng = random.Random(seed)
    values = [4, 2.5, None, "a", [1], {"k": 1}, {"j": "x"}]
    kinds = {name: rng.sample(values, 2) for name in ("a", "b", "c", "id", "messages")}
    for number in range(3):
        rows = [{name: rng.choice(each) for name, each in kinds.items() if rng.random() < 0.2} for _ in range(4)]
        rows = [row | {"prompt": "x"} | ({"id": rng.random()} if "id" in row else {}) for row in rows]
        bench.write(f"{number}.jsonl", rows)
    pq.write_table(pa.table({"prompt": ["y"], "d": [1]}), bench.input / "3.parquet")
    whole = Read(bench)
    for limit in (1, 4, 5, 12):
        read = Read(bench, limit=limit, output__rows_per_part=rng.randint(1, 9))
        assert read.survey.schema.equals(whole.survey.schema, check_metadata=True)
        assert (read.inputs, read.prompts) == (whole.inputs[:limit], whole.prompts[:limit])
        assert json.dumps(read.records) == json.dumps(whole.records[:limit])


def test_looking_past_the_limit_has_an_end_and_ignores_faults(bench, monkeypatch):
    monkeypatch.setattr("draftline.pipelines.input.scan._LOOKAHEAD_ROWS", 1000)
    bench.write("a.jsonl", [{"prompt": "x", "n": 1}] * 1500 + [{"prompt": "x", "n": "late"}])
    (bench.input / "b.parquet").write_bytes(b"PAR1 cut short")
    assert Read(bench, limit=1).survey.schema.field("n").type == pa.int64()
    assert Read(bench, limit=1000).survey.schema.field("n").type == pa.string()


def test_records_keep_their_own_values_whatever_other_rows_hold(bench):
    records = [
        {"prompt": "a", "answer": 4, "meta": {"level": 1}},
        {"prompt": "b", "answer": 2.5, "meta": {"tone": "dry"}},
    ]
    bench.write("a.jsonl", records)
    assert json.dumps(Read(bench).records) == json.dumps(records)


def test_a_part_is_small_where_its_output_would_be_large(bench):
    heavy = {"n": 128, "top_logprobs": 1000, "max_tokens": 24}
    bench.write("a.jsonl", [{"prompt": "x", "decoding": heavy if 50 <= at < 53 else None} for at in range(800)])
    read = Read(bench)
    assert [unit.rows for unit in read.plan.units()][:3] == [51, 1, 100]
    assert read.survey.plan(bench.config(decoding=heavy).decoding, None, 1).rows_per_part == 1


def test_the_examples_of_rows_settings_hold_each_extreme_in_any_order(bench):
    def examples(overrides):
        bench.write("a.jsonl", [{"prompt": "x", "decoding": each} for each in overrides])
        return [(each.temperature, each.logit_bias) for each in Read(bench).survey.decodings]

    rows = [*({"temperature": each} for each in (0.005, 0.7, 2.5)), {"temperature": 3, "logit_bias": {"999": 1}}]
    for order in itertools.permutations(rows):
        assert examples(order) == [(2.5, {}), (0.005, {}), (3, {999: 1})]


def test_the_preview_spells_out_terminal_escapes(bench, tiny, capsys):
    bench.write("a.jsonl", [{"id": "a\x1b[2J", "prompt": "\x1b]0;hi\x07"}, {"id": "b", "decoding": {"\x1b[1m": 1}}])
    preview_job(bench.config(model__name=tiny()), Options())
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(shown in printed for shown in (r"a\x1b[2J", r"\x1b]0;hi\x07", r"\x1b[1m"))


@pytest.mark.parametrize("sizes", [[3000], [1500, 2, 1498], [10] * 300])
def test_with_several_actors_the_last_parts_are_small_and_every_row_is_in_one(bench, sizes):
    for number, rows in enumerate(sizes):
        bench.write(f"{number:03}.jsonl", [{"prompt": "x"}] * rows)
    read = Read(bench)
    plan = read.survey.plan(read.config.decoding, None, 2)
    units = list(plan.units())
    spans = [span for unit in units for span in plan.spans(unit)]
    covered = [(span.file, span.start + row) for span in spans for row in range(span.rows)]
    assert covered == [(file, row) for file, rows in enumerate(sizes) for row in range(rows)]
    assert units[0].rows >= 180
    assert max(unit.rows for unit in units[-8:]) <= 3000 // 256
    assert max(unit.rows for unit in list(read.survey.plan(read.config.decoding, 100, 2).units())[-8:]) == 100
