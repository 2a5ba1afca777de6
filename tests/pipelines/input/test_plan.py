"""Chunks and parts bounded in bytes, the choice of a backend, and the preview."""

import itertools
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.input import chunks
from draftline.pipelines.input import survey as planning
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
    preview_job(bench.config(model__name=tiny()))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(shown in printed for shown in (r"a\x1b[2J", r"\x1b]0;hi\x07", r"\x1b[1m"))
