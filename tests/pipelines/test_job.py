"""Jobs on real Ray, with the trivial engine."""

import json
import os
import shutil
from dataclasses import replace

import duckdb
import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.status import read_report
from tests.pipelines.engines import expected_tokens, write_model

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_every_row_of_untidy_shards_is_accounted_for(bench, capsys, monkeypatch):
    monkeypatch.setattr("draftline.pipelines.input.scan._BYTES_WORTH_TASKS", 0)  # as a large job does
    carried = [1, "a", None, {}, {"k": 1}]
    bench.write("a-good.jsonl", [{"id": f"g{n}", "prompt": "hi", "meta": meta} for n, meta in enumerate(carried)])
    null_content = [{"role": "user", "content": None}]
    bench.write("b-bad.jsonl", [{"prompt": None}, {"prompt": ""}, {"prompt": []}, {"prompt": null_content}, '{"pro'])
    bench.write("c-empty.jsonl", [])
    bench.write("d-edge.jsonl", [{"id": f"L{n}", "prompt": "x" * n, "late": n} for n in (255, 256, 257)])
    (bench.input / "e.csv").write_text("ID,Prompt\nupper,hi\n")

    report = bench.run(decoding__n=2, decoding__seed=5, engine__vllm_args={"extra": {"api_key": "hunter2"}})

    rows = bench.rows()
    good = [row for row in rows if row["finish_reason"] == "stop"]
    assert [(row["id"], row["index"], row["token_ids"]) for row in good] == [
        (row_id, index, expected_tokens(row_id, index, 5))
        for row_id in ["g0", "g1", "g2", "g3", "g4", "L255", "upper"]
        for index in (0, 1)
    ]
    assert [
        (row["id"], row["error_code"], row["error_message"].partition(":")[0]) for row in rows if row not in good
    ] == [
        *((f"b-bad.jsonl:{line}", "invalid_row", f"b-bad.jsonl line {line}") for line in range(1, 6)),
        ("L256", "prompt_too_long", "d-edge.jsonl line 2"),
        ("L257", "prompt_too_long", "d-edge.jsonl line 3"),
    ]
    assert [row["input"]["meta"] for row in good[:10:2]] == ["1", '"a"', None, "{}", '{"k": 1}']
    assert good[10]["input"]["late"] == 255
    schemas = [pq.read_schema(part) for part in bench.parts()]
    assert all(schema.equals(schemas[0], check_metadata=True) for schema in schemas)
    assert len(duckdb.sql(f"select * from '{bench.output}/*.parquet'").fetchall()) == 21
    assert (report.state, report.rows_done, report.rows_failed) == ("complete", 14, 7)
    assert (report.prompt_tokens, report.generated_tokens, report.drafted_tokens) == (6 * 2 + 255, 28, 21)
    assert read_report(bench.output) == replace(report, seconds=0)
    assert sorted(os.listdir(bench.output)) == ["_manifest.json", *(part.name for part in bench.parts())]
    printed = capsys.readouterr()
    assert "1 record(s) cannot be used" in printed.err
    assert "hunter2" not in printed.out + printed.err + (bench.output / "_manifest.json").read_text()

    export_results(str(bench.output), str(bench.folder / "all.jsonl"), "jsonl")
    lines = [json.loads(line) for line in (bench.folder / "all.jsonl").read_text().splitlines()]
    assert [(line["id"], line["index"]) for line in lines] == [(row["id"], row["index"]) for row in rows]
    assert [line["input"]["meta"] for line in lines[:10:2]] == carried


def test_one_file_spreads_over_two_actors_and_a_slow_first_part_holds_nothing_up(bench):
    bench.write("a.jsonl", [{"id": n, "prompt": "WAIT" if n == 0 else "x"} for n in range(60)])
    bench.loader = replace(bench.loader, actors=2)
    with bench.in_background(output__rows_per_part=17, cluster__actors=2, engine__max_sequences=50):
        bench.wait_until(lambda: len(bench.parts()) == 3)
        assert [row["id"] for row in bench.rows()] == [str(n) for n in range(17, 60)]
        assert (read_report(bench.output).state, read_report(bench.output).rows_done) == ("incomplete", 43)
    assert [row["id"] for row in bench.rows()] == [str(n) for n in range(60)]
    assert len({process for _, process in bench.loader.read("rows")}) == 2


def test_the_engine_keeps_refilling_while_each_part_waits_for_a_long_row(bench):
    bench.write("a.jsonl", [{"prompt": "x" if n % 32 else "WAIT"} for n in range(16 * 32)])
    with bench.in_background(output__rows_per_part=32, engine__max_sequences=16):
        bench.wait_until(lambda: len(bench.engine_rows()) == 16 * 32)  # the whole batch is now long rows
        assert not bench.parts()
    assert len(bench.rows()) == 16 * 32


def test_resume_reads_only_what_is_missing_and_refuses_changes(bench):
    for shard in range(100):
        bench.write(f"{shard:02}.jsonl", [{"prompt": "FLAKY" if (shard, n) == (7, 1) else "x"} for n in range(3)])
    assert bench.run(decoding__seed=1, output__rows_per_part=3).errors == {"flaky": 1}
    before = bench.rows()

    os.utime(bench.input / "00.jsonl", (0, 0))
    assert bench.run(decoding__seed=1).state == "complete"
    assert len(bench.loader.read("loads")) == 1

    other_model = write_model(bench.folder / "other", context=128)
    for change, message in [
        ({"decoding__seed": 2}, "decoding.seed was 1 and is now 2"),
        ({"model__name": other_model}, "model.name was"),
        ({"model__dtype": "bfloat16"}, 'model.dtype was "float32"'),
        ({"engine__backend": "vllm"}, 'engine.backend was "native"'),
        ({"input__template": "{{ prompt }}!"}, "input.template was unset"),
        ({"input__paths": [f"{bench.input}/[0-8]*"]}, "90.jsonl is gone"),
        ({"limit": 5}, "--limit was unset and is now 5"),
    ]:
        with pytest.raises(RefusedError, match=message):
            bench.run(**{"decoding__seed": 1} | change)
    for path, message in [
        (bench.input / "03.jsonl", "03.jsonl has changed"),
        (bench.folder / "model/config.json", "model"),
    ]:
        original = path.read_text()
        path.write_text(original.replace("x", "y"))
        with pytest.raises(RefusedError, match=message):
            bench.run(decoding__seed=1)
        path.write_text(original)

    parts = bench.parts()
    parts[42].write_bytes(parts[42].read_bytes()[:100])
    assert read_report(bench.output).problems == ["part-000042.parquet is damaged; running the job again replaces it"]
    written = [part.stat().st_mtime_ns for part in parts]
    (bench.folder / "rows").unlink()
    bench.signal("fixed")
    report = bench.run(decoding__seed=1, retry_failed=True, speculation__method="off", cluster__cpus_per_actor=1)

    assert sorted(bench.engine_rows()) == ["07.jsonl:2", "42.jsonl:1", "42.jsonl:2", "42.jsonl:3"]
    assert [n for n, part in enumerate(parts) if part.stat().st_mtime_ns != written[n]] == [7, 42]
    after = bench.rows()
    assert after[:22] + after[23:] == before[:22] + before[23:]
    assert (after[22]["id"], after[22]["token_ids"]) == ("07.jsonl:2", expected_tokens("07.jsonl:2", 0, 1))
    assert (report.rows_failed, report.generated_tokens) == (0, 600)

    shutil.copy(parts[0], bench.output / "part-000100.parquet")
    with pytest.raises(RefusedError, match=r"part-000100.parquet is not part of this job"):
        bench.run(decoding__seed=1)


def test_too_many_errors_stop_the_job_and_keep_it_stopped(bench):
    bench.write("a.jsonl", [{"prompt": "WAIT" if n >= 200 else "" if n % 4 else "x"} for n in range(300)])
    for _ in range(2):
        with pytest.raises(
            DraftlineError, match=r"150 of the first 200 rows failed.*a.jsonl line 2: the prompt is empty"
        ) as stop:
            bench.run(output__rows_per_part=100)
        assert not isinstance(stop.value, RefusedError)
    assert read_report(bench.output).rows_done == 200
    assert len(bench.loader.read("loads")) == 1
    with pytest.raises(DraftlineError, match="only 200 of 300"):
        export_results(str(bench.output), str(bench.folder / "some.jsonl"), "jsonl")


def test_error_rows_that_finish_early_do_not_stop_a_sound_job(bench):
    bench.write("a.jsonl", [{"prompt": "WAIT"}] * 300 + [{"prompt": ""}] * 300)
    with bench.in_background(output__rows_per_part=300):
        bench.wait_until(bench.parts)
    assert read_report(bench.output).errors == {"invalid_row": 300}


def test_a_model_that_refuses_to_load_leaves_the_folder_free(bench):
    bench.write("a.jsonl", [{"prompt": "x"}])
    bench.loader = replace(bench.loader, refuse=True)
    with pytest.raises(RefusedError, match="this model cannot be loaded"):
        bench.run()
    assert os.listdir(bench.output) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cluster__gpus_per_actor": 1}, "it can have 0 GPUs"),
        ({"engine__device": "cuda"}, "it can have 0 GPUs"),
        ({"cluster__cpus_per_actor": 3, "cluster__actors": 2}, r"2 actor\(s\) with 3 CPU"),
        ({"input__chat": True}, "has no chat template"),
        ({"input__continuation_column": "answer"}, "no column is named 'answer'"),
        ({"input__id_column": "key"}, "a.jsonl has no column 'key'"),
    ],
)
def test_a_refusal_comes_before_any_model_and_leaves_nothing(bench, settings, message):
    bench.write("a.jsonl", [{"prompt": "x"}])
    with pytest.raises(RefusedError, match=message):
        bench.run(**settings)
    assert not bench.output.exists()
    assert not bench.loader.read("loads")


def test_a_folder_of_other_files_is_left_alone(bench):
    bench.write("a.jsonl", [{"prompt": "x"}])
    bench.output.mkdir()
    (bench.output / "thesis.txt").write_text("mine")
    with pytest.raises(RefusedError, match=r"already holds other files \(thesis.txt\)"):
        bench.run()
    assert os.listdir(bench.output) == ["thesis.txt"]
