"""Input and output on a real S3 server on loopback."""

import json
import re
import threading

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.publish import publish
from draftline.pipelines.export.status import read_report
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.locations import Location
from tests.conftest import FAKE_AWS
from tests.pipelines.engines import expected_tokens

PATHS = {"input__paths": ["s3://bucket/in"], "output__path": "s3://bucket/out"}


class FaultyS3:
    """moto, behind a front that answers the next `count` requests that match `pattern` with an error."""

    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._counting = threading.Lock()
        self.fail("", 0, 0)

    def fail(self, pattern, status, count):
        self._pattern, self._status, self.failures_left = pattern, status, count

    def __call__(self, environ, start_response):
        matches = bool(re.match(self._pattern, f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"))
        with self._counting:
            fails = matches and self.failures_left > 0
            self.failures_left -= fails
        if not fails:
            return self._moto(environ, start_response)
        Request(environ).get_data()
        code = {503: "SlowDown", 403: "AccessDenied"}[self._status]
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return Response(body, self._status, mimetype="application/xml")(environ, start_response)


@pytest.fixture
def s3(monkeypatch, ray_cluster):
    front = FaultyS3()
    server = make_server("127.0.0.1", 0, front, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in (FAKE_AWS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    front.client = boto3.Session().client("s3")
    front.client.create_bucket(Bucket="bucket")
    front.put = lambda key, body: front.client.put_object(Bucket="bucket", Key=key, Body=body)
    front.get = lambda key: front.client.get_object(Bucket="bucket", Key=key)["Body"].read()
    front.stored = lambda: [entry["Key"] for entry in front.client.list_objects_v2(Bucket="bucket")["Contents"]]
    front.put("in/a.jsonl", "".join(json.dumps({"id": f"a{n}", "prompt": "x"}) + "\n" for n in range(5)))
    yield front
    front.fail("", 0, 0)
    for key in front.stored():
        front.client.delete_object(Bucket="bucket", Key=key)
    server.shutdown()


def test_a_throttled_job_is_complete(bench, s3):
    shard = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": ["b0"], "prompt": ["y"]}), shard)
    s3.put("in/b.parquet", shard.getvalue().to_pybytes())
    s3.put("in/_SUCCESS", b"")
    s3.put("in/", b"")
    s3.fail("PUT /bucket/out/part-", 503, 3)

    bench.run(**PATHS, output__rows_per_part=3)

    assert s3.failures_left == 0
    parts = [f"out/part-00000{number}.parquet" for number in range(3)]
    assert [key for key in s3.stored() if key.startswith("out")] == ["out/_manifest.json", *parts]
    rows = [row for part in parts for row in pq.read_table(pa.BufferReader(s3.get(part))).to_pylist()]
    ids = ["a0", "a1", "a2", "a3", "a4", "b0"]
    assert [(row["id"], row["token_ids"]) for row in rows] == [(row_id, expected_tokens(row_id, 0)) for row_id in ids]
    assert FAKE_AWS["AWS_SECRET_ACCESS_KEY"].encode() not in s3.get("out/_manifest.json")
    assert read_report("s3://bucket/out").state == "complete"
    export_results("s3://bucket/out", "s3://bucket/all.jsonl", "jsonl")
    assert [json.loads(line)["id"] for line in s3.get("all.jsonl").splitlines()] == ids
    for split in ({"test": 0.5}, {}):
        publish("s3://bucket/out", "s3://bucket/published", format="jsonl", split=split)
    assert (Location.parse("s3://bucket/published") / "data").names() == ["train-00000-of-00001.parquet"]
    bench.run(**PATHS)
    assert len(bench.loader.read("loads")) == 1

    folder = OutputFolder.open("s3://bucket/out")
    unit = next(folder.manifest.plan.units())
    table, footer, original = folder.read_part(unit), folder.footer_of(unit), s3.get(parts[0])
    folder.commit(unit, table[:1], footer, replace=False)
    assert s3.get(parts[0]) == original
    s3.put("out/_manifest.json", b"another job's")
    with pytest.raises(DraftlineError, match="cannot find this job"):
        folder.commit(unit, table, footer, replace=True)


@pytest.mark.parametrize("pattern", ["PUT ", ".* /bucket"])
def test_denied_access_is_refused_before_the_model_loads(bench, s3, pattern):
    s3.fail(pattern, 403, 1000)
    with pytest.raises(RefusedError, match=r"s3://bucket/.*access denied"):
        bench.run(**PATHS)
    assert not bench.loader.read("loads")


def test_a_missing_bucket_is_refused(bench, s3):
    with pytest.raises(RefusedError, match=r"s3://nowhere/out.*bucket"):
        bench.run(**PATHS | {"output__path": "s3://nowhere/out"})
