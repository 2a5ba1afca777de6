"""Timing a whole job on a workload's prompts."""

import contextlib
import copy
import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import draftline
from draftline.configs.settings_file import assign


def numbered(conversations: list, rows: int) -> list:
    """Repeats the conversations as often as needed. Numbering keeps the repeats out of the prefix cache."""
    return [
        [{**first, "content": f"Question {number + 1}. {first['content']}"}, *rest]
        for number, (first, *rest) in zip(range(rows), cycle(conversations))
    ]


def time_job(settings: dict, conversations: list) -> tuple[float, int]:
    """The job's seconds, start-up aside, and its generated tokens."""
    settings = copy.deepcopy(settings)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "rows.jsonl")
        rows = ({"id": number, "messages": messages} for number, messages in enumerate(conversations))
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        assign(settings, "input.paths", source)
        assign(settings, "output.path", f"{folder}/out")
        with contextlib.redirect_stdout(sys.stderr):
            report = draftline.run_job(draftline.JobConfig.parse(settings))
    return report.seconds, report.generated_tokens
