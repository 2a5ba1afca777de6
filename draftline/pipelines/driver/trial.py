"""`draftline try`: every step on the first few rows, in this process, with nothing left behind."""

import contextlib
import json
import tempfile
import textwrap
from collections.abc import Iterator
from typing import Any

from draftline.console import say, show
from draftline.errors import shortened
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.executors import Executor
from draftline.pipelines.driver.run import Options, Run
from draftline.pipelines.export.dataset import row_lines
from draftline.pipelines.export.json_lines import encode
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.locations import Location
from draftline.prompts.conversation import text_of

_CHARACTERS_SHOWN = 2000
_OF_A_REPLY = ("reasoning", "content", "tool_calls", "finish_reason", "score")


def try_job(executor: Executor, config: JobConfig, options: Options, *, as_json: bool = False) -> None:
    """Runs the job into a temporary folder and shows its rows, which are thus those that `run` would give."""
    with (
        tempfile.TemporaryDirectory(prefix="draftline-try-") as folder,
        contextlib.closing(Functions.load(options.functions, config.functions.timeout_s)) as functions,
    ):
        run = Run(executor, config, Location.parse(folder), options, functions)
        run.write_parts()
        for step in run.job.steps:
            if step.whole_set:
                say(f"Step {step.name} needs the whole set, and saw only these rows; a full run may decide otherwise")
            stored = run.output.step(step.name)
            if as_json:
                _print_lines(stored)
            else:
                show(*_described(step, [row for table in stored.tables() for row in table.to_pylist()], executor))
        run.check_errors()


def _print_lines(folder: OutputFolder) -> None:
    for table in folder.tables():
        for line in row_lines(folder.manifest, table):
            named = {"step": folder.manifest.name or None}
            # A union's rows have a `step` of their own, which names the member that each came from.
            line = {"from_step" if key == "step" else key: value for key, value in line.items()}
            print(encode(named | line).decode(), end="")


def _described(step: Step[Any], rows: list[dict[str, Any]], executor: Executor) -> Iterator[str]:
    kept = sum(row["kept"] for row in rows)
    yield f"\n=== {f'Step {step.name} ({step.config.kind})' if step.name else 'Results'}: {kept} of {len(rows)} kept"
    for row in rows:
        if isinstance(step, Generate) and row["index"] == 0 and row["finish_reason"] != "error":
            yield f"\n--- {row['id']}"
            yield _field("prompt", _prompt(step, row, executor))
        verdict = "kept" if row["kept"] else f"dropped: {row['drop_reason']}"
        yield f"  {row['id']} [{row['index']}] {verdict}"
        shown: tuple[str, ...] = _OF_A_REPLY if isinstance(step, Generate) else ()
        if shown and row["turns"]:
            yield from (_field(turn["role"], _said(turn)) for turn in json.loads(row["turns"]))
            shown = ("finish_reason", "score")
        for name in (*shown, *step.own_columns.names, "error_message"):
            if row[name] is not None or name in step.own_columns.names:
                yield _field(name, row[name])


def _prompt(step: Generate, row: dict[str, Any], executor: Executor) -> str:
    if row["prompt_messages"]:
        return "\n".join(f"[{turn['role']}] {text_of(turn)}" for turn in json.loads(row["prompt_messages"]))
    if step.account:
        return str(json.loads(row["prompt_options"])["prompt"])
    return str(executor.loader.checkpoint(step.settings).tokenizer.decode(row["prompt_token_ids"]))


def _said(turn: dict[str, Any]) -> str:
    """One message of a run of tools, with its reasoning and its calls."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    thought = turn.get("reasoning_content") and f"(reasoning) {turn['reasoning_content']}"
    return "\n".join(filter(None, [thought, turn["content"], *calls]))


def _field(name: str, value: Any) -> str:
    text = "null" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return textwrap.indent(f"{name}: " + shortened(text, _CHARACTERS_SHOWN).replace("\n", "\n  "), "      ")
