"""`draftline report`: one HTML page, with no script and no request to anywhere."""

import json
from importlib import resources
from typing import Any

import jinja2

from draftline.console import printable, say
from draftline.errors import shortened
from draftline.pipelines.export.figures import Figures
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.export.target import refuse_target, writing
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location

_PAGE = "_report.html"
_CHARACTERS_SHOWN = 4000


def write_page(output: str, to: str | None = None) -> None:
    whole, named = JobOutput.open(output)
    usual = str(Location.parse(output) / _PAGE)
    if to is not None and str(Location.parse(to)) != usual:
        refuse_target(to, whole)
    inventories = whole.inventories()
    report = JobReport.of(whole, inventories)
    steps = [
        {
            "manifest": folder.manifest,
            "report": report.steps.get(folder.manifest.name, report),
            "figures": Figures.of(folder, inventory.done),
        }
        for folder, inventory in zip(whole.folders, inventories, strict=True)
        if named in (None, folder)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"count": "{:,}".format, "shown": _shown, "turns": _turns}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.render(report=report.steps[named.manifest.name] if named else report, steps=steps)
    with writing(to or usual) as file:
        file.write(printable(page).encode())
    say(f"Wrote {to or usual}")


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else shortened(value, _CHARACTERS_SHOWN)


def _turns(row: dict[str, Any]) -> list[tuple[str, Any]]:
    """The prompt's messages, or for a prompt that got no chat template, the input row."""
    if row.get("prompt_messages"):
        return [
            (turn["role"], turn["content"] or turn.get("tool_calls")) for turn in json.loads(row["prompt_messages"])
        ]
    return [("input", json.dumps(row["input"], ensure_ascii=False, default=str))]
