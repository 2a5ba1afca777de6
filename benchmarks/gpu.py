"""Check and time the native engine on a GPU, with random weights and no network, and write one JSON report.

    python benchmarks/gpu.py                    Qwen3-8B's and Qwen3.5-0.8B's shapes, in bfloat16
    python benchmarks/gpu.py qwen3.5-0.8b       one of them
    python benchmarks/gpu.py --tiny --device cpu --tests

Each part runs in a process of its own, so one that fails, crashes or hangs does not stop the rest. The exit status
is 1 if any part but a peer's timing failed or did not finish.
"""

import argparse
import json
import multiprocessing
import platform
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers
from harness import gpu_parts
from harness.gpu_parts import Record, Subject
from harness.random_models import SHAPES, TINY_SHAPE

import draftline
from draftline.models.kernels.cuda import KernelFallbackWarning

ROOT = Path(__file__).parent.parent
TESTS = [str(ROOT / "tests/models" / name) for name in ("test_triton.py", "test_triton_engine.py")]
PARTS = {
    "weights": gpu_parts.write_weights,
    "parity": gpu_parts.check_parity,
    "eager": gpu_parts.check_engine,
    "graphs": partial(gpu_parts.check_engine, cuda_graphs=True),
    "graphs, not reproducible": partial(gpu_parts.check_engine, cuda_graphs=True, reproducible=False),
}
PEERS = {"transformers": gpu_parts.time_transformers, "vllm": gpu_parts.time_vllm}
PART_SHARE = 0.4  # of the whole time, the most that one part may take


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(SHAPES), metavar="MODEL", help=" or ".join(SHAPES))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16, or float32 on the CPU")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the workloads")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after one to warm up")
    parser.add_argument("--tests", nargs="*", default=TESTS, metavar="PATH", help="for pytest; give none to skip them")
    parser.add_argument("--minutes", type=float, default=9.5, help="for everything")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check.json"))
    options = parser.parse_args()
    if unknown := set(options.models) - set(SHAPES):
        parser.error(f"unknown model {unknown.pop()}; choose from {', '.join(SHAPES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    options.dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    return options


def describe_machine(device: str) -> Record:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU; to try this command without one, add --tiny --device cpu")
    gpu = torch.cuda.get_device_properties(0) if device == "cuda" else None
    return {
        "gpu": gpu and {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "bytes": gpu.total_memory},
        "copy_bytes_per_second": gpu_parts.memory_bandwidth(device),
        "versions": {"draftline": draftline.__version__, "python": platform.python_version()}
        | {name: import_module(name).__version__ for name in ("torch", "triton", "transformers") if find_spec(name)},
    }


def run_tests(paths: list[str]) -> Record:
    import pytest

    passed, failures = set(), {}

    class Collector:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.failed:
                failures[report.nodeid] = report.longreprtext[-1000:]
            elif report.passed and report.when == "call":
                passed.add(report.nodeid)

    warnings.resetwarnings()
    status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *paths], plugins=[Collector()])
    return {"ok": status == 0, "passed": len(passed), "failures": failures}


def isolated(part: Callable[[], Record], seconds: float) -> Record:
    """The part's record. It runs in a fork, which may use CUDA only because this process never does."""
    if seconds <= 0:
        return {"ok": False, "error": "no time was left; raise --minutes"}
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report_back, args=(part, sender))
    process.start()
    sender.close()
    try:
        if receiver.poll(seconds):
            return receiver.recv()
        return {"ok": False, "error": f"it did not finish in {seconds:.0f} s; raise --minutes"}
    except EOFError:
        process.join()
        return {"ok": False, "error": f"its process ended with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def _report_back(part: Callable[[], Record], sender: Connection) -> None:
    warnings.simplefilter("error", KernelFallbackWarning)
    try:
        record = {"ok": True} | part()
    except Exception as error:
        record = {"ok": False, "error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    sys.stdout.flush()
    sender.send(record)


def main() -> int:
    options = parse_arguments()
    transformers.logging.disable_progress_bar()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    total = 60 * options.minutes
    deadline, parts = time.monotonic() + total, {}

    def note(name: str, record: Record) -> None:
        """The report is rewritten each time, so an interrupted run leaves what it had."""
        parts[name] = record
        settings = {"device": options.device, "dtype": options.dtype, "tiny": options.tiny}
        options.output.write_text(json.dumps({**settings, "parts": parts}, indent=2) + "\n")
        shown = {key: value for key, value in record.items() if key not in ("ok", "traceback", "failures")}
        rounded = json.loads(json.dumps(shown), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(f"{'ok' if record['ok'] else 'FAILED':<7}{name}: {json.dumps(rounded)}", flush=True)

    def run(name: str, part: Callable[..., Record], argument: object) -> None:
        started = time.monotonic()
        record = isolated(partial(part, argument), min(deadline - started, PART_SHARE * total))
        note(name, record | {"seconds": time.monotonic() - started})

    run("machine", describe_machine, options.device)
    if not parts["machine"]["ok"]:
        return 1
    with tempfile.TemporaryDirectory() as folder:
        subjects, bandwidth = {}, parts["machine"]["copy_bytes_per_second"]
        for name in options.models:
            shape = SHAPES[name] | (TINY_SHAPE if options.tiny else {})
            subjects[name] = Subject(
                f"{folder}/{name}", shape, options.device, options.dtype, options.tiny, options.repeats, bandwidth
            )
            for label, part in PARTS.items():
                if options.device == "cuda" or "graphs" not in label:
                    run(f"{name}: {label}", part, subjects[name])
            eager, graphs = (parts.get(f"{name}: {label}", {}).get("digest") for label in ("eager", "graphs"))
            if eager and graphs:
                note(f"{name}: graphs give the eager rows", {"ok": eager == graphs})
        for name, subject in subjects.items():
            run(f"{name}: transformers", PEERS["transformers"], subject)
        if options.tests:
            run("tests", run_tests, options.tests)
        for name, subject in subjects.items() if options.device == "cuda" and find_spec("vllm") else ():
            run(f"{name}: vllm", PEERS["vllm"], subject)
    print(f"The report is {options.output}")
    return int(any(not record["ok"] for name, record in parts.items() if not name.endswith(tuple(PEERS))))


if __name__ == "__main__":
    sys.exit(main())
