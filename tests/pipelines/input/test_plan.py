"""Chunks and parts bounded in bytes, the choice of a backend, and the preview."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline.engine import backends
from draftline.engine.backends import Hardware
from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.input import chunks
from draftline.pipelines.input import survey as planning
from draftline.pipelines.input.files import find_files
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.input.scan import scan_here
from draftline.pipelines.input.staging import read_staged
from draftline.pipelines.store.locations import Location, StorageError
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
    config, staging = bench.config(decoding__max_tokens=8, decoding__n=2), Location.parse(bench.folder / "staged")
    (file,), _ = find_files(config.input, None)
    assert max(chunk.table.nbytes for chunk in chunks.FileReader(file, config.input).chunks()) < 250_000

    plan = planning.survey_input(config, [file], None, staging, scan_here).plan(config, 1)
    reader, source = RowReader(config), plan.files[0].source
    parts = [
        reader.read(source, unit.start, read_staged(staging, 0, unit.start, unit.rows), plan.columns())[0]
        for unit in plan.units()
    ]
    assert [row.prompt for part in parts for row in part] == prompts
    assert max(sum(len(row.prompt) for row in part) for part in parts) < 200_000
    assert len(parts) < 20

    next((bench.folder / "staged").glob("0-row-1*")).unlink()
    with pytest.raises(StorageError, match="missing or damaged"):
        read_staged(staging, 0, 1000, 1000)
    assert "0-1.arrow" not in staging.names()  # so that the next run stages the file again


def test_a_part_is_small_where_its_output_would_be_large(bench):
    heavy = {"n": 128, "top_logprobs": 1000, "max_tokens": 24}
    bench.write("a.jsonl", [{"prompt": "x", "decoding": heavy if 50 <= at < 53 else None} for at in range(800)])
    read = Read(bench)
    assert [unit.rows for unit in read.survey.plan(read.config, 1).units()][:3] == [51, 1, 100]
    assert read.survey.plan(bench.config(decoding=heavy), 1).rows_per_part == 1


def test_the_backend_does_not_depend_on_the_order_of_rows(bench, monkeypatch):
    monkeypatch.setattr(backends, "vllm_installed", lambda: True)

    def backend(overrides):
        bench.write("a.jsonl", [{"prompt": "x", "decoding": each} for each in overrides])
        read = Read(bench)
        return planning.choose(read.config, read.survey.decodings, Hardware(gpu=True)).backend

    unusable = {"temperature": 3, "logit_bias": {"999": 1}}
    orders = itertools.permutations([{"temperature": 0.7}, {"temperature": 2.5}, unusable])
    assert {backend(order) for order in orders} == {"native"}
    assert backend([{"temperature": 0.7}, unusable]) == "vllm"


def test_the_preview_spells_out_terminal_escapes(bench, tiny, capsys):
    bench.write("a.jsonl", [{"id": "a\x1b[2J", "prompt": "\x1b]0;hi\x07"}, {"id": "b", "decoding": {"\x1b[1m": 1}}])
    preview_job(bench.config(model__name=tiny()))
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(shown in printed for shown in (r"a\x1b[2J", r"\x1b]0;hi\x07", r"\x1b[1m"))
