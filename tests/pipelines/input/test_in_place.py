"""Parquet on S3, planned from its footers and read where it lies."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.configs import DecodingConfig, InputConfig
from draftline.pipelines.input.source import Input
from tests.pipelines.input.reading import Read
from tests.s3_service import service_fixture  # noqa: F401


def upload(service, name, table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    (service.bucket / name).write(data := sink.getvalue().to_pybytes())
    return data


def long_rows(count, size, seed=0):
    rng = random.Random(seed)
    turns = [[{"role": "user", "content": rng.randbytes(size // 2).hex()}] for _ in range(count)]
    turns[7].append({"role": "assistant", "content": "done"})
    decodings = [{"n": 3} if at == 9 else None for at in range(count)]
    return pa.table({"id": range(count), "messages": turns, "decoding": decodings})


def count_fetches(service):
    sizes = []
    service.quirk = lambda request: sizes.append(request.range.ranges[0]) if request.range else None
    return lambda: sum(end - start for start, end in sizes)


def planned(service, rows_per_part):
    source = Input.find(InputConfig(paths=str(service.bucket)))
    survey = source.survey(DecodingConfig(), None, service.bucket / "_staged")
    return source, survey, survey.plan(DecodingConfig(), rows_per_part, 1)


def test_planning_reads_little_and_one_huge_row_group_is_fetched_once(service):
    table = long_rows(2500, 2000)
    size = len(upload(service, "a.parquet", table))
    fetched = count_fetches(service)
    source, survey, plan = planned(service, 30)
    assert fetched() < 0.05 * size
    assert (plan.rows_total, survey.final_assistants, [each.n for each in survey.decodings]) == (2500, 1, [3])
    assert plan.row_bytes == pytest.approx(2000, rel=0.1)

    units = list(plan.units())
    source.stage_again(plan, units, service.bucket / "_staged")
    assert service.bucket.names() == ["a.parquet"]
    reader = pickle.loads(pickle.dumps(source.reader(plan, service.bucket / "_staged")))
    reader.read(units[0])
    assert fetched() < 0.6 * size
    random.Random(0).shuffle(units)
    with ThreadPoolExecutor(4) as threads:
        parts = dict(zip(units, threads.map(reader.read, units), strict=True))
    assert [record for unit in sorted(units) for record in parts[unit].records()] == table.to_pylist()
    assert fetched() < 1.1 * size


@pytest.mark.parametrize("limit", [None, 130])
def test_the_rows_are_those_of_a_local_copy(bench, service, limit):
    tables = {
        "lang=fr/a.parquet": pa.table({"prompt": [f"p{at}" for at in range(120)], "n": range(120)}),
        "lang=fr/b.parquet": pa.table({"prompt": pa.array([], pa.string())}),
        "lang=ga/c.parquet": pa.table({"ID": ["x", None, "y"], "text": ["a", "b", "c"], "n": [0.5, 1, 2]}),
        "lang=ga/d.parquet": pa.table({"text": ["d"] * 20, "meta": pa.array(['{"a": 1}'] * 20, pa.json_())}),
    }
    for name, table in tables.items():
        (bench.input / name).parent.mkdir(exist_ok=True)
        (bench.input / name).write_bytes(upload(service, name, table, row_group_size=50))
    local, remote = (
        Read(bench, limit, input__paths=str(path), output__rows_per_part=35) for path in (bench.input, service.bucket)
    )
    assert (remote.prompts, remote.inputs, remote.records) == (local.prompts, local.inputs, local.records)
    assert [row.origin for row in remote.rows] == [row.origin for row in local.rows]
    assert not remote.staging.names()


def test_a_repeated_id_is_refused(service):
    upload(service, "a.parquet", pa.table({"id": [1, 2, 1], "prompt": ["a", "b", "c"]}))
    with pytest.raises(RefusedError, match=r"a\.parquet row 1 and a\.parquet row 3"):
        planned(service, 1)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_file_that_changes_under_the_job_is_noticed(service, is_open):
    upload(service, "a.parquet", long_rows(2500, 2000))
    source, _, plan = planned(service, 100)
    reader, units = source.reader(plan, None), list(plan.units())
    if is_open:
        reader.read(units[0])
    upload(service, "a.parquet", long_rows(2500, 2000, seed=1))
    for _ in range(2):
        with pytest.raises(DraftlineError, match=r"a\.parquet.* has changed under the job"):
            reader.read(units[-1])
    assert list(Input.find(source.config).changes(plan, None)) == ["the input file a.parquet has changed"]


def test_an_outage_in_the_middle_of_a_row_group_is_waited_out(service, monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda seconds: None)
    table = long_rows(1500, 2000)
    upload(service, "a.parquet", table)
    source, _, plan = planned(service, 100)
    reader, units = source.reader(plan, None), list(plan.units())
    reader.read(units[0])
    faults = [(500, "InternalError")] * 3
    service.quirk = lambda request: faults.pop() if faults else None
    assert reader.read(units[-1]).records() == table[-100:].to_pylist()
    assert not faults
