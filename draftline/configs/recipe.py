"""A recipe as a list of ordinary jobs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from draftline.configs.decoding import DecodingConfig
from draftline.configs.input import InputConfig
from draftline.configs.section import Section
from draftline.configs.step import INPUT, StepConfig, StepRules
from draftline.errors import RefusedError

if TYPE_CHECKING:
    from draftline.configs.job import JobConfig


@dataclass(frozen=True)
class Step:
    """One ordinary job. A job without `steps` is a single step with no rules."""

    config: "JobConfig"
    rules: StepRules | None = None
    path: tuple[str, ...] = ()
    """The names of the steps that its rows came through, from the first."""

    def with_config(self, config: "JobConfig") -> "Step":
        return replace(self, config=config)

    def named(self) -> contextlib.AbstractContextManager[None]:
        return naming_step(self.rules.name) if self.rules else contextlib.nullcontext()


@contextlib.contextmanager
def naming_step(name: str) -> Iterator[None]:
    """Say which step a refusal is about."""
    try:
        yield
    except RefusedError as refusal:
        raise RefusedError(f"step {name}: {refusal}", refusal.field) from None


def split_steps(config: "JobConfig") -> list[Step]:
    """Raises `RefusedError` if the steps do not fit together."""
    if not config.steps:
        return [Step(config)]
    earlier: dict[str, Step] = {}
    for given in config.steps:
        with naming_step(given.name):
            earlier[given.name] = _step(config, given, earlier)
    return list(earlier.values())


def _step(config: "JobConfig", given: StepConfig, earlier: Mapping[str, Step]) -> Step:
    if given.name.lower() in map(str.lower, earlier):
        raise RefusedError("another step has this name; rename one")
    parent = given.parent or next(reversed(list(earlier)), INPUT)
    if parent != INPUT and parent not in earlier:
        raise RefusedError(f"from must be one of {', '.join([INPUT, *earlier])}, not {parent!r}")
    path = () if parent == INPUT else (*earlier[parent].path, parent)
    if given.history is not None and given.history not in path:
        raise RefusedError(f"history must name a step that its rows came through ({', '.join(path) or 'none did'})")
    continued = earlier[given.history].config if given.history else None
    decoding = _decoding(config.decoding, given.decoding or {})
    step = config.model_copy(
        update={
            "steps": [],
            "model": given.model or config.model,
            "input": _input(config.input, given, bool(path), continued.input if continued else None),
            "decoding": decoding,
            **{name: _overridden(config, name, getattr(given, name)) for name in ("speculation", "engine", "cluster")},
        }
    )
    first = next(iter(earlier.values())).config if earlier else step
    if (given.history and given.template is None) or (step.input.template is None and first.input.template is not None):
        raise RefusedError("it needs a template")
    if continued and continued.decoding.strategy == "score":
        raise RefusedError(f"history names {given.history}, which scores and so has no reply; name a step that writes")
    if given.continuations and decoding.strategy != "score":
        raise RefusedError("continuations need decoding.strategy: score")
    if given.until and decoding.strategy != "sample":
        raise RefusedError(f"until draws more samples, so it cannot be used with strategy: {decoding.strategy}")
    if given.until and given.until.max_n < decoding.n:
        raise RefusedError(f"until.max_n ({given.until.max_n}) cannot be below decoding.n ({decoding.n})")
    if step.cluster.address != config.cluster.address:
        raise RefusedError("all steps run on one cluster; give cluster.address at the top level")
    return Step(step, given.rules(parent), path)


def _input(base: InputConfig, given: StepConfig, is_later: bool, continued: InputConfig | None) -> InputConfig:
    """The source's tools and template arguments go with its own prompt, and stay with a conversation."""
    chat = continued or base
    values = base.model_dump(exclude_unset=True) | {
        "tools": chat.tools,
        "chat_template_kwargs": chat.chat_template_kwargs | (given.chat_template_kwargs or {}),
    }
    values |= {name: getattr(given, name) for name in given.model_fields_set & {"system", "tools"}}
    if given.template is not None:
        values |= {"template": given.template, "prompt_column": None}
    for name in ("tools_column", "chat_template_kwargs_column") if is_later and given.template is not None else ():
        values[name] = getattr(continued, name) if continued else None
    return InputConfig.parse(values)


def _decoding(base: DecodingConfig, own: Mapping[str, Any]) -> DecodingConfig:
    """As a row's own settings override a job's, except that null restores a key's default."""
    try:
        cleared = {key for key, value in base.resolve_aliases(own).items() if value is None}
        return base.parse(base.model_dump(exclude_defaults=True, exclude=cleared)).override(own)
    except RefusedError as refusal:
        raise RefusedError(f"decoding: {refusal}", refusal.field) from None


def _overridden(config: "JobConfig", name: str, own: Mapping[str, Any] | None) -> Section:
    base: Section = getattr(config, name)
    try:
        return base.parse(base.model_dump(exclude_unset=True) | dict(own)) if own else base
    except RefusedError as refusal:
        raise RefusedError(f"{name}: {refusal}", refusal.field) from None
