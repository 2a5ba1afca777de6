"""Checks `run_python` on HumanEval, and measures how many programs it runs in a second.

python benchmarks/sandbox.py FOLDER      # FOLDER holds humaneval.jsonl

Each problem's tests run against three solutions: the reference one, which must pass; one that returns None; and one
that exits with status 0 when the tests first call it. The last two must fail.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from draftline.pipelines.functions import FunctionError, Functions

SOLUTIONS = {
    "reference": (True, lambda problem: problem["canonical_solution"]),
    "wrong": (False, lambda problem: "    return None\n"),
    "early exit": (False, lambda problem: "    import os\n    os._exit(0)\n"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    lines = (parser.parse_args().folder / "humaneval.jsonl").read_text(encoding="utf-8").splitlines()
    problems = [json.loads(line) for line in lines]
    functions = Functions()
    functions.call("run_python", [{"code": "pass"}] * 16)  # starts the children, which test the sandbox
    faults = 0
    for name, (should_pass, solution) in SOLUTIONS.items():
        calls = [
            {"code": f"{problem['prompt']}{solution(problem)}\n{problem['test']}\ncheck({problem['entry_point']})\n"}
            for problem in problems
        ]
        start = time.perf_counter()
        results = functions.call("run_python", calls)
        rate = len(calls) / (time.perf_counter() - start)
        passed = sum(not isinstance(result, FunctionError) and result["ok"] for result in results)
        print(f"{name:<10}  {passed} of {len(calls)} passed, {rate:.1f} programs/s")
        for problem, result in zip(problems, results, strict=True):
            if isinstance(result, FunctionError) or result["ok"] != should_pass:
                faults += 1
                print(f"  unexpected for {problem['task_id']}: {result}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
