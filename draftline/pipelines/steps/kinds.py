"""The registry of the kinds of step."""

from typing import Any

from draftline.errors import RefusedError, shortened
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.classify import Classify
from draftline.pipelines.steps.compute import Compute
from draftline.pipelines.steps.decontaminate import Decontaminate
from draftline.pipelines.steps.dedup import Dedup
from draftline.pipelines.steps.embed import Embed
from draftline.pipelines.steps.explode import Explode
from draftline.pipelines.steps.gather import Gather
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.steps.select import Select
from draftline.pipelines.steps.union import Union

KINDS: dict[str, type[Step[Any]]] = {
    "generate": Generate,
    "compute": Compute,
    "explode": Explode,
    "gather": Gather,
    "union": Union,
    "dedup": Dedup,
    "decontaminate": Decontaminate,
    "select": Select,
    "embed": Embed,
    "classify": Classify,
}


def kind_named(name: str) -> type[Step[Any]]:
    if name not in KINDS:
        raise RefusedError(f"kind must be one of {', '.join(KINDS)}, not {shortened(name, 60)!r}", "kind")
    return KINDS[name]
