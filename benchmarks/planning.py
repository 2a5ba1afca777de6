"""How much of a Parquet input on S3 is fetched to plan a job, and to read all its parts in one process.

    python benchmarks/planning.py [--megabytes 1000] [--files 4] [--row-group-rows N] [--row-bytes 2000]

S3 is a moto server on 127.0.0.1, which counts the bytes that it sends. Each row has a random id and a conversation.
"""

import argparse
import logging
import os
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from draftline.configs import DecodingConfig, InputConfig
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.locations import Location


class CountingS3:
    def __init__(self) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.sent = self.requests = 0
        self._moto = DomainDispatcherApplication(create_backend_app)
        server = make_server("127.0.0.1", 0, self)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.port}",
            AWS_ACCESS_KEY_ID="fake",
            AWS_SECRET_ACCESS_KEY="fake",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
        self.requests += 1
        for piece in self._moto(environ, start_response):
            self.sent += len(piece)
            yield piece

    def report(self, what: str, size: int, started: float) -> None:
        fetched = f"{self.sent / 1e6:,.1f} MB ({self.sent / size:.2%}) in {self.requests:,} requests"
        print(f"{what}: {fetched}, {time.monotonic() - started:.1f} s")
        self.sent = self.requests = 0


def parquet_file(rows: int, row_bytes: int, row_group_rows: int | None, rng: random.Random) -> bytes:
    ids = [rng.randbytes(16).hex() for _ in range(rows)]
    messages = [[{"role": "user", "content": rng.randbytes(row_bytes // 2).hex()}] for _ in range(rows)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": ids, "messages": messages}), sink, row_group_size=row_group_rows)
    return sink.getvalue().to_pybytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--row-group-rows", type=int, help="unset, each file is one row group")
    parser.add_argument("--row-bytes", type=int, default=2000)
    parser.add_argument("--plan-only", action="store_true")
    arguments = parser.parse_args()

    s3, rng = CountingS3(), random.Random(0)
    bucket = Location.parse("s3://planning")
    bucket.fs.mkdir(bucket.path)
    rows, size = arguments.megabytes * 10**6 // arguments.row_bytes // arguments.files, 0
    for number in range(arguments.files):
        data = parquet_file(rows, arguments.row_bytes, arguments.row_group_rows, rng)
        (bucket / f"in/{number}.parquet").write(data)
        size += len(data)
    print(f"Input: {size / 1e6:,.0f} MB, {rows * arguments.files:,} rows in {arguments.files} file(s)")

    s3.sent, s3.requests, started = 0, 0, time.monotonic()
    source, staging = Input.find(InputConfig(paths=[f"{bucket}/in"])), bucket / "staged"
    plan = source.survey(DecodingConfig(), None, staging).plan(DecodingConfig(), None, 1)
    s3.report("Planning", size, started)
    print(f"Staged: {len(staging.names())} file(s)")
    if not arguments.plan_only:
        reader, started = source.reader(plan, staging), time.monotonic()
        parts = [len(reader.read(unit)) for unit in plan.units()]
        s3.report(f"Reading {sum(parts):,} rows as {len(parts):,} parts", size, started)


if __name__ == "__main__":
    main()
