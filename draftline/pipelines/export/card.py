"""A published dataset's card: what it holds and how it was made.

It is built from chosen settings, never from all of them, so a new one cannot carry a path or a key into it. Whatever
users wrote goes into code spans and blocks, where Markdown shows it as text.
"""

import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import pyarrow as pa
from ruamel.yaml import YAML

from draftline.console import printable
from draftline.pipelines.export.dataset import Dataset
from draftline.pipelines.export.selection import is_condition
from draftline.pipelines.export.status import JobReport, counted
from draftline.pipelines.generation.settings import precision
from draftline.pipelines.steps.kinds import kind_named
from draftline.pipelines.store.manifest import Manifest

CARD = "README.md"
GENERATED_MARK = "<!-- Written by `draftline publish`, which replaces this file. -->"
_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B", "1B<n<10B")
_OF_THE_PROMPT = ("template", "system", "chat", "tools", "chat_template_kwargs", "final_assistant", "date")
_ALWAYS_SHOWN = ("strategy", "n", "temperature", "top_p", "max_tokens", "seed")
_NOT_SHOWN = ("sources", "model", "engine", "cluster", "speculation", "decoding", "against")
_HUB_DATASET = re.compile(r"hf://datasets/([^/@]+/[^/@]+)")
# The folders of an absolute path or an S3 address, up to its last slash.
_FOLDERS = re.compile(r"(?:(?:s3a?|file)://|(?<![\w/.:<)\]}])~?/)(?:[^\s/'\"]+/)+")
_URL = re.compile(r"https?://[^\s;)]+")
# From the first quotation mark to the last, or else to the end, since quoted text may hold more of them.
_QUOTED = re.compile(r"""(?<!\w)['"](?:(.*)['"](?!\w)|.*)""", re.DOTALL)


class Split(NamedTuple):
    name: str
    rows: int
    shards: list[str]


def dataset_card(dataset: Dataset, splits: Sequence[Split], schema: pa.Schema, license: str | None) -> str:
    steps, report = _steps_behind(dataset), JobReport.of(dataset.output, dataset.inventories)
    reports = [report.steps.get(step.name, report) for step in steps]
    recipe, flags = _yaml({"input": _input(steps[0]), "steps": list(map(_settings, steps))}), _flags(dataset)
    versions = ", ".join(f"{name} {version}" for name, version in steps[-1].versions.items())
    sections = {
        "Splits": _table(["Split", "Rows"], [[split.name, f"{split.rows:,}"] for split in splits])
        + ("\n\nRows that came from one source row lie in one split." if len(splits) > 1 else ""),
        "Models": _models(steps, reports),
        "Funnel": _funnel(steps, reports, dataset.left_out()),
        "Decontamination": _benchmarks(steps),
        "Warnings": _warnings(steps, reports, recipe + flags),
        "Recipe": f"{_block(recipe)}\n\nThe rows were taken with these options:\n\n{_block(flags)}",
        "Versions": f"The job began on {steps[-1].created_at[:10]}, with {versions}.",
    }
    columns = ", ".join(map(_code, schema.names))
    body = [
        f"---\n{_yaml(_metadata(steps, splits, license))}---",
        GENERATED_MARK,
        "# Dataset card",
        f"{counted(sum(split.rows for split in splits))} made with Draftline, with the columns {columns}.",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    return printable("\n\n".join(body)) + "\n"


def _steps_behind(dataset: Dataset) -> list[Manifest]:
    """The published step and those that it read, however indirectly, in the recipe's order."""
    needed, steps = {dataset.folder.manifest.name}, []
    for folder in reversed(dataset.output.folders):
        if folder.manifest.name in needed:
            needed.update(folder.manifest.sources)
            steps.append(folder.manifest)
    return steps[::-1]


def _metadata(steps: list[Manifest], splits: Sequence[Split], license: str | None) -> dict[str, Any]:
    digits = len(str(sum(split.rows for split in splits)))
    values = {
        "configs": [
            {"config_name": "default", "data_files": [{"split": each.name, "path": each.shards} for each in splits]}
        ],
        "license": license,
        "size_categories": [_SIZES[max(digits - 3, 0)]],
        "source_datasets": _hub_sources(steps[0]),
        "tags": ["draftline", *(["synthetic"] if any(step.kind == "generate" for step in steps) else [])],
    }
    return {key: value for key, value in values.items() if value}


def _hub_sources(step: Manifest) -> list[str]:
    return list(dict.fromkeys(found[1] for path in step.input.paths if (found := _HUB_DATASET.match(path))))


def _input(step: Manifest) -> dict[str, Any]:
    seeds = step.settings["input"].get("seeds")
    given = {"rows": step.plan.rows_total, "datasets": _hub_sources(step), "seeds": seeds and _seeds(seeds)}
    return {key: value for key, value in given.items() if value}


def _seeds(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    given = {key: item for key, item in value.items() if item}
    return {key: list(map(_public_name, item)) if key == "paths" else _seeds(item) for key, item in given.items()}


def _settings(step: Manifest) -> dict[str, Any]:
    """A step's settings, less those that are empty or had no effect."""
    stored = step.step.model_dump() if step.step else {}
    unused = kind_named(step.kind).unused_keys(stored)
    sources = step.sources if len(step.sources) > 1 else "".join(step.sources)
    values: dict[str, Any] = {"name": step.name, "kind": step.kind, "from": sources, "model": _model_name(step)}
    values |= {key: value for key, value in stored.items() if key not in (*_NOT_SHOWN, *unused)}
    values["against"] = [each["name"] for each in step.fingerprint.get("against", [])]
    if step.kind == "generate":
        prompt = step.input.model_dump(mode="json", include=set(_OF_THE_PROMPT), exclude_defaults=True)
        decoding = step.config.decoding
        values |= {key: value for key, value in prompt.items() if values.get(key) is None}
        values["decoding"] = decoding.model_dump(mode="json", include=set(_ALWAYS_SHOWN), exclude_none=True)
        values["decoding"] |= decoding.model_dump(mode="json", exclude_defaults=True)
        if api := step.config.model.api:  # the server chose what was not written, and its address may be private
            values |= {"decoding": decoding.model_dump(mode="json", exclude_unset=True), "extra_body": api.extra_body}
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}


def _flags(dataset: Dataset) -> str:
    files = list(map(_public_name, dataset.options.functions))
    values = asdict(dataset.options) | {"functions": files, "timeout_s": None}
    return _yaml({name: value for name, value in values.items() if value})


def _model_name(step: Manifest) -> str | None:
    if not step.has_model:  # `embed` and `classify` keep theirs in the fingerprint
        return step.fingerprint.get("model.name") or ("a local folder" if step.model_revision else None)
    model = step.config.model
    return _public_name(model.name) + (f" with the adapter {_public_name(model.adapter)}" if model.adapter else "")


def _precision(step: Manifest) -> str:
    if not step.has_model:
        return ""
    model = step.config.model
    return "the server's" if model.api else precision(model)


def _models(steps: list[Manifest], reports: list[JobReport]) -> str:
    rows = []
    for step, report in zip(steps, reports, strict=True):
        if name := _model_name(step):
            promise = "yes" if report.reproducible else "not promised"
            rows.append([_name(step), _code(name), _code(step.model_revision), _precision(step), promise])
    return _table(["Step", "Model", "Commit or digest", "Precision", "Reproducible"], rows) if rows else ""


def _funnel(steps: list[Manifest], reports: list[JobReport], left_out: list[str]) -> str:
    rows = []
    for step, report in zip(steps, reports, strict=True):
        reasons = "; ".join(
            f"{count:,} {'failed ' if is_condition(step, reason) else ''}{_code(reason)}"
            for reason, count in sorted(report.drop_reasons.items())
        )
        given = report.rows_kept + sum(report.drop_reasons.values())
        rows.append([_name(step), step.kind, f"{given:,}", f"{report.rows_kept:,}", reasons])
    text = f"The input had {counted(steps[0].plan.rows_total)}.\n\n"
    text += _table(["Step", "Kind", "Rows", "Kept", "Dropped"], rows)
    return text + (f"\n\nLeft out of the last step's rows:\n\n{_list(left_out)}" if left_out else "")


def _benchmarks(steps: list[Manifest]) -> str:
    rows = [
        [_name(step), _code(_public_name(each["name"])), f"{each['items']:,}", _code(each["digest"])]
        for step in steps
        for each in step.fingerprint.get("against", [])
    ]
    return _table(["Step", "Benchmark", "Items", "Digest"], rows) if rows else "No benchmark was checked."


def _warnings(steps: list[Manifest], reports: list[JobReport], asked_for: str) -> str:
    """The stored warnings, without folders, servers' addresses or what they quote of the input, such as a record."""
    first = steps[0]
    places = [*first.input.paths, *(file.name for file in first.plan.files)]
    places += [step.config.model.name for step in steps if step.has_model]
    folders = sorted({place.rpartition("/")[0] + "/" for place in places if _public_name(place) != place}, key=len)
    names, warnings = set(re.findall(r"\w+", asked_for)), []
    for step, report in zip(steps, reports, strict=True):
        for warning in report.warnings:
            for folder in reversed(folders):  # by name too, since one may hold a space
                warning = warning.replace(folder, "") if folder != "/" else warning
            warning = _QUOTED.sub(lambda found: found[0] if found[1] in names else "(withheld)", warning)
            warnings.append((f"{step.name}: " if step.name else "") + _FOLDERS.sub("", _URL.sub("(withheld)", warning)))
    return _list(warnings)


def _public_name(name: str) -> str:
    """A hub id or address whole, and only the last part of a path."""
    is_on_hub = name.startswith("hf://") or not (name.startswith(("/", "~", ".")) or name.count("/") > 1)
    return name if is_on_hub else name.rstrip("/").rpartition("/")[2]


def _name(step: Manifest) -> str:
    return _code(step.name) if step.name else "the job"


def _yaml(values: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(json.loads(json.dumps(values)), text)  # as plain types, with no value shared
    return text.getvalue()


def _fence(text: str, shortest: int) -> str:
    """A run of backticks that is longer than any in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, line = _fence(text, 1), " ".join(text.split())
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}" if line else ""


def _block(text: str) -> str:
    return f"{_fence(text, 3)}yaml\n{text}{_fence(text, 3)}"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_code(item)}" for item in items)


def _table(header: list[str], rows: list[list[str]]) -> str:
    # A bar would end its cell, even inside a code span.
    cells = [[cell.replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows]]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
