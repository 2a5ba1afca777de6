"""The time and memory of `dedup`, `decontaminate` and `select`, each as a whole job, on rows of 200 words.

    python benchmarks/curation.py FOLDER [--rows 100000 1000000] [--steps dedup ...] [--sets mixed repeated]
    python benchmarks/curation.py FOLDER --rows 100000 --steps dedup --sets mixed --datatrove VENV/bin/python

In the set `mixed`, one row in 20 is an earlier row with one word changed, and one in 1,000 is a test item. In
`repeated`, a tenth of the rows are one text as well. The sets are kept in FOLDER, and `--steps` with no name only
writes them. Times run from the command's start to its end, so they include starting Ray and writing every row.
datatrove needs an environment with `datatrove[processing]`, spacy and orjson.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.compute as pc
import pyarrow.dataset as ds

WORDS, VOCABULARY, TEST_ITEMS, FILES, BATCH = 200, 30_000, 5_000, 16, 1_000
STEPS = {
    "dedup": {"text": "input.text"},
    "decontaminate": {"text": "input.text"},
    "select": {"by": "input.quality", "fraction": 0.5},
}


def random_words(seed: int, rows: int) -> np.ndarray:
    """[rows, WORDS] numbers of words, whose frequencies fall as 1 / rank, as a language's do."""
    return (VOCABULARY ** np.random.default_rng(seed).random((rows, WORDS))).astype(int) - 1


def write_set(folder: Path, rows: int, repeated: bool) -> None:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(VOCABULARY)], object)
    tests = random_words(0, TEST_ITEMS)
    (folder / "rows").mkdir(parents=True, exist_ok=True)
    for number, starts in enumerate(np.array_split(np.arange(0, rows, BATCH), FILES)):
        with (folder / "rows" / f"{number:02d}.jsonl").open("w") as file:
            for start in starts.tolist():
                words = random_words(start + 1, BATCH)
                words[1::20] = random_words(rng.integers(start // BATCH + 1) * BATCH + 1, BATCH)[2::20]
                words[1::20, rng.integers(WORDS)] = rng.integers(VOCABULARY)
                words[3] = tests[rng.integers(TEST_ITEMS)]
                if repeated:
                    words[::10] = random_words(1, 1)
                for row, text in enumerate(vocabulary[words[: rows - start]], start):
                    file.write(json.dumps({"id": f"r{row}", "text": " ".join(text), "quality": rng.random()}) + "\n")
    lines = (json.dumps({"question": " ".join(text)}) + "\n" for text in vocabulary[tests])
    (folder / "test.jsonl").write_text("".join(lines))


def measure(command: list) -> str:
    """Run `command`, and describe its time and the peak resident memory of its largest process."""
    peak, cpu, started = 0, {}, time.perf_counter()
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=log) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in [job, *job.children(recursive=True)]:
                    peak = max(peak, process.memory_info().rss)
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.25)
        if job.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-4000:])
    return f"{time.perf_counter() - started:.1f} s, {sum(cpu.values()):.0f} s of CPU, {peak / 1e6:,.0f} MB"


def run_draftline(data: Path, kind: str, work: Path) -> str:
    step = {"name": "step", "kind": kind, **STEPS[kind]}
    step |= {"against": str(data / "test.jsonl")} if kind == "decontaminate" else {}
    settings = {"input": {"paths": str(data / "rows")}, "output": {"path": str(work / "out")}, "steps": [step]}
    (work / "job.yaml").write_text(json.dumps(settings))
    figures = measure([sys.executable, "-m", "draftline.cli", "run", work / "job.yaml"])
    parts = ds.dataset(list(work.glob("out/**/part-*.parquet")))
    return f"{figures}; {parts.count_rows(filter=pc.field('kept')):,} rows kept"


def run_datatrove(data: Path, python: str, work: Path) -> str:
    script = Path(__file__).with_name("harness") / "datatrove_minhash.py"
    figures = measure([python, script, data / "rows", work, str(len(os.sched_getaffinity(0)))])
    kept = sum(1 for file in work.glob("kept/*.jsonl") for _ in file.open())
    return f"{figures}; {kept:,} rows kept"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--steps", nargs="*", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--sets", nargs="+", choices=["mixed", "repeated"], default=["mixed", "repeated"])
    parser.add_argument("--datatrove", metavar="PYTHON")
    arguments = parser.parse_args()
    for name, rows in itertools.product(arguments.sets, arguments.rows):
        data = arguments.folder.resolve() / f"{name}-{rows}"
        if not (data / "test.jsonl").exists():
            write_set(data, rows, name == "repeated")
        runs = [(kind, run_draftline, kind) for kind in arguments.steps]
        runs += [("datatrove", run_datatrove, arguments.datatrove)] if arguments.datatrove else []
        for label, run, argument in runs:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
                print(f"{label}, {rows:,} rows, {name}: {run(data, argument, Path(work).resolve())}", flush=True)


if __name__ == "__main__":
    main()
