"""`draftline run --dry-run`: the plan and the first prompts. It starts no Ray, loads no weights and writes nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from draftline.actors.pool import gpus_per_actor
from draftline.configs import Sections
from draftline.configs.step import INPUT
from draftline.console import show
from draftline.decoding.types import Request, Result
from draftline.engine.source import ModelSource
from draftline.errors import shortened
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.executors import LocalExecutor, Placement
from draftline.pipelines.driver.job import Job
from draftline.pipelines.driver.run import Options
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.base import Step, input_rows
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.store.folder import refuse_occupied
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location, storage_refusals
from draftline.pipelines.store.rows import filled, row_schema

_ROWS_COUNTED = 1000
_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 2000


class _Planner(LocalExecutor):
    """Plans for the workers that the settings ask for, on hardware like this machine's."""

    def place(self, settings: Sections) -> Placement:
        here = super().place(settings).hardware
        return Placement(settings.cluster.actors or 1, replace(here, gpu=gpus_per_actor(settings, here.gpu) > 0), "")


def preview_job(config: JobConfig, options: Options) -> None:
    executor = _Planner()
    with (
        storage_refusals(),
        contextlib.closing(Functions.load(options.functions, config.functions.timeout_s)) as functions,
    ):
        location = Location.parse(config.output.path) if config.output.path else None
        begun = JobOutput.find(location) if location else None
        old = JobOutput.open(options.reuse)[0] if options.reuse else None
        job = Job.open(config, functions, options.limit, begun, old)
        if begun:
            show(JobReport.of(begun, begun.inventories()).describe())
        elif location:
            refuse_occupied(location)
        manifests = job.plan(executor, "", None)
        plan = (begun.folders[0].manifest if begun else manifests[0]).plan
        source = job.input.first_rows(plan, _ROWS_COUNTED)
    show(*job.input.describe(plan), *(f"warning: {warning}" for warning in manifests[0].warnings))

    handed_on = {INPUT: input_rows(source, plan.columns())}
    for step in job.steps:
        show(*_heading(step), *step.describe())
        rows, requests = handed_on[step.parent.name], None
        if isinstance(step, Generate):
            model = executor.loader.source(step.settings)
            encoded = list(map(step.encoder(model).encode, step.rows(rows, source)))
            show(*_prompts(step, encoded, plan.rows_total, model))
            rows = rows.filter(pa.array([isinstance(each, Request) for each in encoded], pa.bool_()))
            requests = [each for each in encoded if isinstance(each, Request)]
        if step is not job.steps[-1]:
            handed_on[step.name] = step.handed_on(_stand_ins(step, rows, requests))


def _heading(step: Step[Any]) -> Iterator[str]:
    if step.name:
        yield f"\n=== Step {step.name} ({step.config.kind}), from {' and '.join(each.name for each in step.sources)}"
    yield from (f"column   {name} = {text}" for name, text in step.config.columns.items())
    if step.config.keep:
        yield f"keep     {step.config.keep}"


def _prompts(step: Generate, encoded: Sequence[Request | Result], total: int, model: ModelSource) -> Iterator[str]:
    """A step that reads the source rows has its prompts counted. Any other is shown on stand-in replies."""
    requests = [each for each in encoded if isinstance(each, Request)]
    failures = [each.error for each in encoded if isinstance(each, Result)]
    yield from (f"warning: {note}" for note in dict.fromkeys(note for each in requests for note in each.notes))
    if step.path and not requests:
        yield f"warning: no prompt to show, given stand-in replies ({failures[0] if failures else 'no rows'})"
    if requests and not step.depth:
        yield from (_request_counts if step.account else _token_counts)(requests, len(encoded), total)
    if step.config.call_tools:
        turns = f"up to {step.config.max_turns} turns; any counts above are for one turn"
        yield f"Tools    {', '.join(step.config.call_tools)} ({turns})"
    if failures and not step.path:
        yield f"Errors   {len(failures):,} of the first {len(encoded):,} rows would be error rows, such as"
        yield from (f"         {failure}" for failure in failures[:_ROWS_SHOWN])
    for request in requests[: 1 if step.name else _ROWS_SHOWN]:
        size = f" ({len(request.prompt_token_ids):,} tokens)" if request.prompt_token_ids else ""
        yield f"\n--- {request.id}{size}\n{shortened(model.shown(request), _CHARACTERS_SHOWN)}"


def _request_counts(requests: list[Request], counted: int, total: int) -> list[str]:
    """For a model behind a URL, whose tokens cannot be counted here."""
    about, calls = "" if counted == total else "about ", sum(each.decoding.n for each in requests) * total // counted
    if not all("max_tokens" in each.decoding.model_fields_set for each in requests):
        return [f"Requests {about}{calls:,}; without decoding.max_tokens, the server decides how long a reply may be"]
    most = sum(each.decoding.n * each.decoding.max_tokens for each in requests) * total // counted
    return [f"Requests {about}{calls:,}, with at most {about}{most:,} tokens to generate"]


def _token_counts(requests: list[Request], counted: int, total: int) -> list[str]:
    lengths = [len(request.prompt_token_ids) for request in requests]
    most = sum(each.decoding.n * each.decoding.max_tokens for each in requests if each.decoding.strategy != "score")
    about = "" if counted == total else "about "
    return [
        f"Tokens   prompts have {min(lengths):,} to {max(lengths):,}, and {sum(lengths) / len(lengths):,.0f} on average"
        + ("" if counted == total else f", in the first {counted:,} rows"),
        f"         {about}{sum(lengths) * total // counted:,} in all prompts, "
        f"and at most {about}{most * total // counted:,} to generate",
    ]


def _stand_ins(step: Step[Any], rows: pa.Table, requests: list[Request] | None) -> pa.Table:
    """One kept candidate for each sound row. Its reply, and each text column, names what would stand there."""
    rows = rows.filter(rows["error_code"].is_null())
    columns = {name: rows[name] for name in rows.column_names}
    named = [field.name for field in step.own_columns if field.type == pa.string()]
    if step.maker is step:
        columns["id"], named = step.parent.child_ids(rows), [*named, "text", "content"]
    for name in ("prompt_messages", "prompt_options") if requests else ():
        columns[name] = pa.array([getattr(request, name) for request in requests or ()], pa.string())
    columns |= {name: pa.repeat(f"[{step.name}.{name}]", len(rows)) for name in named}
    return filled(columns, pa.schema([*row_schema(step.inputs), *step.own_columns]))
