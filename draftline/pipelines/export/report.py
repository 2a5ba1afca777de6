"""`draftline report`: one HTML page, with no script and no request to anywhere."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from importlib import resources
from typing import Any

import jinja2

from draftline.console import printable, say
from draftline.errors import RefusedError, shortened
from draftline.pipelines.export.examples import Example, Examples
from draftline.pipelines.export.figures import Figures
from draftline.pipelines.export.histogram import number_text
from draftline.pipelines.export.lineage import Lineage
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.export.selection import is_condition
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.export.target import refuse_target, writing
from draftline.pipelines.functions import DEFAULT_TIMEOUT_S, Functions
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import Manifest

_PAGE = "_report.html"
_CHARACTERS_SHOWN = 4000


@dataclass(frozen=True)
class _Step:
    manifest: Manifest
    report: JobReport
    figures: Figures
    examples: dict[str, list[Example]]
    is_ranked: bool


def write_page(
    output: str,
    to: str | None = None,
    *,
    by: str | None = None,
    group: str | None = None,
    functions: Sequence[str] = (),
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> None:
    """`by` and `group` are SQL, and apply to each step that has the columns they name."""
    whole, named = JobOutput.open(output)
    usual = str(Location.parse(output) / _PAGE)
    if to is not None and str(Location.parse(to)) != usual:
        refuse_target(to, whole)
    inventories, loaded = whole.inventories(), Functions.load(functions, timeout_s)
    report = JobReport.of(whole, inventories)
    shown = [pair for pair in zip(whole.folders, inventories, strict=True) if named in (None, pair[0])]
    scopes = [Scope(folder, inventory, loaded) for folder, inventory in shown]
    ranks, groups = _fitted(RowValue.number, scopes, "--by", by), _fitted(RowValue, scopes, "--group", group)
    steps = []
    for (folder, inventory), scope, rank, grouping in zip(shown, scopes, ranks, groups, strict=True):
        figures = Figures.of(folder, inventory.done, rank, grouping)
        examples = Examples(folder, Lineage(whole, folder.manifest), scope, rank, ImageStore(whole.location))
        own = report.steps.get(folder.manifest.name, report)
        steps.append(
            _Step(folder.manifest, own, figures, examples.read(list(inventory.done), figures.examples), bool(rank))
        )
    page = _template().render(report=steps[0].report if named else report, steps=steps, by=by, group=group)
    with writing(to or usual) as file:
        file.write(printable(page).encode())
    say(f"Wrote {to or usual}")


def _fitted(
    make: Callable[[Scope, str, str], RowValue], scopes: list[Scope], flag: str, text: str | None
) -> list[RowValue | None]:
    """The SQL for each step, or None where it does not fit. If it fits none, the last step's refusal is raised."""
    if text is None:
        return [None] * len(scopes)
    values: list[RowValue | None] = []
    for scope in scopes:
        try:
            values.append(make(scope, flag, text))
        except RefusedError:
            if scope is scopes[-1] and not any(values):
                raise
            values.append(None)
    return values


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "shown": _shown, "share": _share}
    environment.globals["is_condition"] = is_condition
    return environment.get_template("report.html")


def _shown(value: Any, limit: int = _CHARACTERS_SHOWN) -> str:
    """A fraction is rounded to six digits. A large number keeps every digit before its point."""
    if isinstance(value, float) and math.isfinite(value):
        return number_text(round(value) if 10**5 <= abs(value) < 2**53 else Decimal(f"{value:.6g}"))
    return "null" if value is None else shortened(value, limit)


def _share(part: int, whole: int) -> str:
    """A percentage that reads 0% or 100% only if it is."""
    if 0 < part < whole:
        return f"{min(max(100 * part / whole, 0.1), 99.9):.1f}%"
    return "100%" if part else "0%"
