"""A contender in a process of its own, which loads once and is suspended whenever it is not being timed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from harness import contenders
from harness.workloads import Workload


class WorkerError(RuntimeError):
    pass


class Worker:
    """Starts loading at once. What the contender prints goes to `log`."""

    def __init__(self, python: str, contender: type, options: dict, log: Path, preload: str | None = None) -> None:
        self._log = log
        search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, "-m", __name__, contender.__name__, json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
                env=os.environ | {"PYTHONPATH": search_path} | ({"LD_PRELOAD": preload} if preload else {}),
                process_group=0,  # so that signals reach vLLM's own children too
            )

    def wait_until_loaded(self) -> str:
        """Gives the contender's version."""
        return self._reply()["version"]

    def run(self, workload: Workload) -> dict:
        """Time the workload from an empty cache. Gives `seconds`, `outputs` and the change in the engine's `stats`."""
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # the missing reply reports it
            print(json.dumps(asdict(workload)), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        try:
            with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(10)
        finally:  # also after a second Ctrl-C
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _reply(self) -> dict:
        line = self._process.stdout.readline()
        if not line:
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-15:])
            raise WorkerError(f"a worker failed, and {self._log} ends:\n{ending}")
        self._signal(signal.SIGSTOP)  # idle engines spin, which would slow the one being timed
        return json.loads(line)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _timed(contender, workload: Workload) -> dict:
    contender.reset()
    before = contender.stats()
    start = time.perf_counter()
    outputs = [output for batch in workload.batches() for output in contender.generate(batch, workload)]
    seconds = time.perf_counter() - start
    stats = {key: value - before.get(key, 0) for key, value in contender.stats().items() if key.endswith("_tokens")}
    return {"seconds": seconds, "outputs": outputs, "stats": stats}


def _serve(name: str, options: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # libraries print to standard output
        contender = getattr(contenders, name)(**json.loads(options))
        print(json.dumps({"version": contender.version}), file=replies)
        for line in sys.stdin:
            print(json.dumps(_timed(contender, Workload(**json.loads(line)))), file=replies)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
