"""Killed actors and drivers, rival drivers and failing disks, on real Ray."""

import errno
import os
import signal
import threading
from dataclasses import dataclass

import psutil
import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.status import read_report
from tests.pipelines.engines import Trivial, expected_tokens
from tests.processes import commands, read_each


def assert_whole(bench, rows):
    ids = [f"a.jsonl:{number}" for number in range(1, rows + 1)]
    assert [(row["id"], row["token_ids"]) for row in bench.rows()] == [(id, expected_tokens(id, 0)) for id in ids]


def test_a_row_that_always_kills_its_actor_is_set_aside(bench, ray_cluster):
    bench.write("a.jsonl", [{"id": n, "prompt": "POISON" if n == 45 else "x"} for n in range(120)])
    report = bench.run(output__rows_per_part=40)
    rows = bench.rows()
    assert report.errors == {"engine_crash": 1}
    assert (rows[45]["id"], rows[45]["error_code"]) == ("45", "engine_crash")
    assert [row["token_ids"] for row in rows] == [None if n == 45 else expected_tokens(n, 0) for n in range(120)]
    assert len(bench.loader.read("loads")) == 6


def test_interrupted_then_killed_then_raced_a_job_still_has_each_row_once(bench, ray_cluster):
    bench.write("a.jsonl", [{"prompt": "WAIT"}] * 8)
    bench.signal("three-may-go")
    settings = {"output__rows_per_part": 1}

    private = bench.start(**settings)
    bench.wait_until(lambda: len(bench.parts()) == 3)
    family = psutil.Process(private.pid).children(recursive=True)
    sockets = read_each(family, psutil.Process.net_connections).values()
    listening = {link.laddr.ip for links in sockets for link in links if link.status == "LISTEN"}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in command for command in commands(family).values())  # it would call cloud metadata
    private.send_signal(signal.SIGINT)
    printed = private.communicate()[0]
    assert private.returncode == 130
    assert "the same command resumes" in printed
    assert not any(noise in printed for noise in ("Traceback", "raylet", ".cc:", "INFO", "WARNING"))
    assert (read_report(bench.output).state, read_report(bench.output).rows_done) == ("incomplete", 3)
    finished = {row["id"] for row in bench.rows()}

    (bench.folder / "three-may-go").unlink()
    (bench.folder / "rows").unlink()
    doomed, rival = (bench.start(**settings, cluster__address=ray_cluster) for _ in range(2))
    with bench.in_background(**settings):
        bench.wait_until(lambda: len(bench.engine_rows()) == 3 * 5)
        doomed.kill()
    assert rival.wait() == 0, rival.stdout.read()
    assert not finished & set(bench.engine_rows())
    assert_whole(bench, 8)


@dataclass(frozen=True)
class FailingDisk(Trivial):
    """The actor's first write fails, its second kills it half-way, and after that the disk fills up."""

    def engine(self, config):
        sync = os.fsync
        turn = threading.Lock()  # parts are written side by side, and each write needs a number of its own

        def failing_sync(descriptor):
            with turn:
                self.log("writes", None)
                count = len(self.read("writes"))
                if count == 1:
                    raise OSError(errno.EIO, "I/O error")
                if count == 2:
                    os.ftruncate(descriptor, 100)
                    os._exit(9)
                if count > 3:
                    raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        os.fsync = failing_sync
        return super().engine(config)


def test_failed_torn_and_out_of_space_writes_lose_nothing(bench, ray_cluster):
    bench.write("a.jsonl", [{"prompt": "x"}] * 10)
    bench.loader = FailingDisk(bench.folder)
    with pytest.raises(DraftlineError, match=r"the disk is full.*run the same command again") as failure:
        bench.run(output__rows_per_part=2)
    assert not isinstance(failure.value, RefusedError)
    assert len(bench.loader.read("loads")) == 2
    assert list(bench.output.glob("_*.tmp"))
    assert not read_report(bench.output).problems

    bench.loader = Trivial(bench.folder)
    bench.run(output__rows_per_part=2)
    assert_whole(bench, 10)
    assert not list(bench.output.glob("_*.tmp"))
