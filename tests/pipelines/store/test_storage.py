"""Names, outages and the ways in which other services differ from S3, on a real S3 server on loopback."""

import logging
import pickle
from types import SimpleNamespace

import pytest

from draftline.pipelines.store.locations import Location, StorageError
from tests.processes import free_port
from tests.s3_service import service_fixture  # noqa: F401


@pytest.fixture
def clock(monkeypatch):
    """Each failed attempt takes 5 seconds by this clock, and `at[seconds]` is called when they have passed."""
    clock = SimpleNamespace(now=0, at={})

    def pause(seconds):
        clock.now += 5
        clock.at.pop(clock.now, lambda: None)()

    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=pause)
    for module in ("draftline.pipelines.store.outages", "tenacity", "tenacity.nap"):
        monkeypatch.setattr(f"{module}.time", fake)
    return clock


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*", "run{1,2}", "run"])
def test_a_name_is_never_a_pattern(service, tmp_path, name):
    for root in (service.bucket, Location.parse(tmp_path)):
        for folder in (name, "run1"):
            for file in ("a", "deep/b"):
                (root / folder / file).write(folder.encode())
        assert (root / name).names() == ["a", "deep"]
        assert (root / name / "a").read() == name.encode()
        (root / name / "a").remove()
        assert (root / name).names() == ["deep"]
        (root / name).remove()
        assert root.names() == ["run1"]
        assert [(root / "run1" / file).read() for file in ("a", "deep/b")] == [b"run1"] * 2


@pytest.mark.parametrize(
    "use", [lambda file: file.write(b"x"), Location.read, Location.exists, lambda file: not file.names()]
)
def test_minutes_without_s3_are_waited_out_aloud(service, clock, caplog, use):
    (service.bucket / "file").write(b"x")
    service.stop()
    clock.at[240] = service.start
    with caplog.at_level(logging.WARNING):
        assert use(service.bucket / "file") is not None
    assert clock.now == 240
    assert caplog.text.count("S3 is not answering") == 1


def test_the_wait_has_an_end_which_comes_sooner_for_an_address_that_never_answered(service, clock, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 2)
    (service.bucket / "file").write(b"x")
    service.quirk = lambda request: (500, "InternalError")
    with pytest.raises(StorageError, match="cannot write"):
        (service.bucket / "file").write(b"x")
    assert clock.now == 600

    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    nowhere = Location.parse("s3://bucket/file")
    with pytest.raises(StorageError, match="AWS_ENDPOINT_URL"):
        nowhere.read()
    assert clock.now == 600 + 45
    with pytest.raises(StorageError):
        nowhere.remove()  # cleaning up does not wait again
    assert clock.now == 600 + 45
    clock.now += 200
    with pytest.raises(StorageError):
        pickle.loads(pickle.dumps(nowhere)).read()  # as an actor gets it
    assert clock.now == 845 + 600


@pytest.mark.parametrize("provider", ["aws", "minio", "backblaze"])
def test_the_first_writer_wins(service, provider):
    file = service.bucket / "part"

    def quirk(request):
        if "If-None-Match" in request.headers and provider == "backblaze":
            return 501, "NotImplemented"
        if "If-None-Match" in request.headers and provider == "minio" and written:
            return 412, "PreconditionFailed"

    written, service.quirk = False, quirk
    written = file.write(b"first", replace=False)
    assert (written, file.write(b"second", replace=False), file.read()) == (True, False, b"first")


def test_a_long_file_goes_up_in_equal_parts_as_r2_requires(service, monkeypatch):
    monkeypatch.setattr(service.bucket.fs, "default_block_size", 5 * 2**20)
    sizes = []
    service.quirk = lambda request: sizes.append(request.content_length) if "partNumber" in request.args else None
    pieces = [bytes([number]) * (number * 2**20 + 1) for number in (3, 4, 1, 5, 4)]
    with (service.bucket / "export").writing() as file:
        for piece in pieces:
            file.write(piece)
    assert len(sizes) > 2 and len(set(sizes[:-1])) == 1 and sizes[-1] <= sizes[0]
    assert (service.bucket / "export").read() == b"".join(pieces)


def test_nothing_needs_the_checksum_headers_or_bulk_deletes_that_google_refuses(service):
    def quirk(request):
        names = [name.lower() for name in request.headers.keys()]  # noqa: SIM118 (iterating gives pairs)
        if "delete" in request.args or any("checksum-algorithm" in name or "checksum-crc" in name for name in names):
            return 400, "InvalidArgument"

    service.quirk = quirk
    (service.bucket / "out/part").write(b"x", replace=False)
    with (service.bucket / "out/export").writing() as file:
        file.write(b"y")
    assert (service.bucket / "out").names() == ["export", "part"]
    (service.bucket / "out").remove()
    assert not service.bucket.names()
