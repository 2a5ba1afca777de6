"""Checking a recipe against its input and its models, before any weights load."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from draftline.configs import JobConfig
from draftline.configs.recipe import Step
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.recipe.rows import WHOLE, child_schema, fields_used, templates_of
from draftline.pipelines.steps.columns import StepColumns, check_expressions
from draftline.prompts.columns import find_column, missing_column
from draftline.prompts.template import Template

# Few rows draw all of `max_n`, and small parts are slow, so at worst a part may be this many times the usual size.
_UNTIL_SLACK = 4


def check_before_input(steps: Sequence[Step], checkpoints: Sequence[Checkpoint]) -> None:
    """What can be refused without reading the input, which may take long."""
    chats = {}
    for step, checkpoint in zip(steps, checkpoints, strict=True):
        if not (rules := step.rules):
            continue
        with step.named():
            check_expressions(rules)
            for name, text in templates_of(step).items():
                Template(text, name, needs_column=name == "template" and not step.path)
            chats[rules.name] = bool(step.config.input.chat and checkpoint.tokenizer.chat_template)
            if rules.history and not (chats[rules.name] and chats[rules.history]):
                raise RefusedError(f"history needs a chat template, both here and in step {rules.history}")


def input_schemas(steps: Sequence[Step], source: pa.Schema) -> list[pa.Schema]:
    """Each step's `input`. Refuses a template or an expression that names what its rows will not have."""
    for_children: dict[str, pa.Schema] = {}
    schemas = []
    for step in steps:
        schema = for_children[step.path[-1]] if step.path else source
        schemas.append(schema)
        if not (rules := step.rules):
            continue
        with step.named():
            has_children = any(rules.name in other.path for other in steps)
            if has_children and (column := find_column(tuple(source.names), (rules.name,))):
                raise RefusedError(
                    f"the input has a column {column!r}, so that name would be ambiguous; rename the step"
                )
            _check_templates(templates_of(step), schema, step.path)
            for_children[rules.name] = child_schema(rules, schema, StepColumns(rules, step.path, schema).schema)
    return schemas


def widest(steps: Sequence[Step]) -> JobConfig:
    """Settings that size the parts: every step shares them, so they must suit the one with most to write."""
    counts: list[int] = []
    handed_on: dict[str, int] = {}
    for step in steps:
        if rules := step.rules:
            rows = handed_on[step.path[-1]] if step.path else 1
            drawn = kept = len(rules.continuations or []) or step.config.decoding.n
            if rules.until:  # a row stops with the round that gives it enough
                kept = min(rules.until.max_n, rules.until.kept + drawn - 1)
                drawn = max(kept, rules.until.max_n // _UNTIL_SLACK)
            counts.append(rows * drawn)
            handed_on[rules.name] = rows * kept
    first = steps[0].config
    if not counts:
        return first
    most = {key: max(getattr(step.config.decoding, key) for step in steps) for key in ("max_tokens", "top_logprobs")}
    decoding = first.decoding.model_copy(update=most | {"n": max(counts), "strategy": "sample"})
    return first.model_copy(update={"decoding": decoding})


def _check_templates(templates: Mapping[str, str], schema: pa.Schema, path: Sequence[str]) -> None:
    for name, text in templates.items():
        for variable in Template(text, name, needs_column=False).variables:
            if not find_column(tuple(schema.names), (variable,)):
                what = f"{name} uses {variable!r}, which is no column and no step on its path"
                raise missing_column(what, schema.names, "correct it")
        for step, fields in fields_used([text]).items():
            known = schema.field(step).type.names if step in path else None
            if known and (unknown := sorted(fields - {WHOLE, *known})):
                raise missing_column(f"{name} uses {step}.{unknown[0]}, which that step lacks", known, "correct it")
