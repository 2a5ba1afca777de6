"""The peak memory of a job over very large rows, on the trivial engine.

    python benchmarks/job_memory.py [ROWS:KILOBYTES]... [--cap-gb 3] [--context 4096] [--format jsonl|parquet]

Each case is a job in a process of its own, with one actor. Prompts are truncated to the context, with a token
for each byte, and every row is written with its whole input. A job is stopped if any one of its processes is resident
above the cap.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from harness import trivial


def write_rows(path: Path, rows: int, size: int) -> None:
    """Each row is a slice of one random text, so that neither a dictionary nor the prefix cache can share them."""
    text = random.Random(0).randbytes(size // 2 + rows).hex()
    prompts = (text[number : number + size] for number in range(rows))
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts)
        return
    with pq.ParquetWriter(path, pa.schema({"prompt": pa.string()}), write_batch_size=1) as writer:
        for prompt in prompts:
            writer.write_table(pa.table({"prompt": [prompt]}))


def peaks_of(job: subprocess.Popen, cap: float) -> dict[str, int]:
    """The most resident bytes of the driver, and of any one process below it."""
    driver, peaks = psutil.Process(job.pid), {"driver": 0, "actor": 0}
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                role = "driver" if process == driver else "actor"
                peaks[role] = max(peaks[role], process.memory_info().rss)
        if max(peaks.values()) > cap:
            job.terminate()
        time.sleep(0.1)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["100:2200", "1000:2200", "1500:200", "15000:200"])
    parser.add_argument("--cap-gb", type=float, default=3)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl")
    arguments = parser.parse_args()
    for case in arguments.cases:
        rows, kilobytes = map(int, case.split(":"))
        with tempfile.TemporaryDirectory() as name:
            folder, source = Path(name), Path(name, f"rows.{arguments.format}")
            write_rows(source, rows, 1000 * kilobytes)
            settings = {
                "model": trivial.byte_model(folder / "model", context=arguments.context),
                "input": {"paths": str(source), "on_too_long": "truncate"},
                "output": {"path": str(folder / "out")},
                "cluster": {"actors": 1},
            }
            (folder / "job.yaml").write_text(json.dumps(settings))
            command = [*trivial.command(folder), "run", folder / "job.yaml"]
            with subprocess.Popen(command, stdout=sys.stderr) as job:
                peaks = peaks_of(job, arguments.cap_gb * 1e9)
            written = sum(pq.read_metadata(part).num_rows for part in folder.glob("out/part-*.parquet"))
        memory = ", ".join(f"{role} {peak / 1e6:,.0f} MB" for role, peak in peaks.items())
        print(f"{rows:,} rows of {kilobytes:,} KB: exit {job.returncode}, {written:,} rows written; {memory}")


if __name__ == "__main__":
    main()
