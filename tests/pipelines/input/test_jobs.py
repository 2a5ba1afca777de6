"""Inputs of each kind, through whole recipes in this process."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from tests.pipelines.input.test_input_datasets import UNUSUAL_COLUMNS, UUID
from tests.s3_service import service_fixture  # noqa: F401


def test_seeds_run_and_resume_and_the_kept_replies_are_the_next_jobs_prompts(inline):
    seeds = {"rows": 5, "columns": {"topic": ["tides", "moss"]}}
    steps = [{"name": "ask", "template": "On {{ topic }}", "decoding": {"n": 2}, "keep": "index = 1"}]
    settings = {"input": {"seeds": seeds}, "steps": steps, "output__rows_per_part": 2}
    inline.run(**settings)
    rows = inline.rows("ask")
    (inline.output / "ask/part-000001.parquet").unlink()
    inline.run(**settings)
    assert inline.rows("ask") == rows
    with pytest.raises(RefusedError, match=r"input\.seeds"):
        inline.run(**settings | {"input": {"seeds": seeds | {"rows": 6}}})

    first, inline.output = inline.output, inline.folder / "second"
    inline.run(input__paths=first / "ask")
    assert [row["id"] for row in inline.rows()] == [f"seeds:{number}/1" for number in range(1, 6)]
    for row, source in zip(inline.rows(), rows[1::2], strict=True):
        assert row["input"]["content"] == source["content"]
        assert source["content"] in row["prompt_messages"]


def test_unusual_parquet_types_on_s3_pass_through_every_step(inline, service):
    columns = {name.replace(" ", "_"): column for name, (column, *_) in UNUSUAL_COLUMNS.items()}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    (service.bucket / "a.parquet").write(sink.getvalue().to_pybytes())
    template = "{{ uuid }} {{ json.a[1] }} {{ tensor[1] }}"
    values = {"joined": "concat_ws(' ', input.uuid, input.json->>'$.a[1]', input.tensor[2], input.decimal256 * 2)"}
    steps = [{"name": name, "template": template, "columns": values, "keep": "true"} for name in ("one", "two")]
    inline.run(input__paths=str(service.bucket), steps=steps)
    for step in ("one", "two"):
        (row,) = inline.rows(step)
        assert f"{UUID} b 2.5" in row["prompt_messages"]
        assert row["joined"] == f"{UUID} b 2.5 3.00"
