"""The most that one row or request may ask for. The same table holds in jobs, `LLM` and Serve."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from draftline.errors import RefusedError


class Limit(NamedTuple):
    """The most that one setting may hold, by each measure. None means that the setting has no such measure."""

    value: int | None = None
    """A number's magnitude."""
    entries: int | None = None
    """The length of a list or mapping."""
    entry_length: int | None = None
    """The characters or tokens of each entry."""
    characters: int | None = None
    """All the text in it, where a number or a bracket counts as one."""
    depth: int | None = None
    """How deeply its lists and mappings nest."""
    operators: int | None = None
    """A regular expression's `?`, `*`, `{` and `(`. A run of optional parts costs their number squared."""


MAX_TOP_LOGPROBS = 1000
MAX_DRAFT_TOKENS = 64

LIMITS = {
    "n": Limit(value=16_384),
    "num_beams": Limit(value=1_024),
    "top_logprobs": Limit(value=MAX_TOP_LOGPROBS),
    "prompt_lookup_num_tokens": Limit(value=MAX_DRAFT_TOKENS),
    "no_repeat_ngram_size": Limit(value=256),
    # Any size would do for these, but Python cannot write a far longer integer as text.
    **dict.fromkeys(("seed", "max_tokens", "min_tokens", "max_thinking_tokens"), Limit(value=10**100)),
    "logit_bias": Limit(entries=65_536),
    "stop": Limit(entries=1_024, entry_length=1_024),
    "stop_token_sequences": Limit(entries=1_024, entry_length=1_024),
    "json_schema": Limit(characters=500_000, depth=100),
    "regex": Limit(characters=32_768, operators=4_096),
    "choices": Limit(entries=100_000, entry_length=32_768, characters=2_000_000),
    "continuation": Limit(entries=16_384),
    "tools": Limit(entries=1_024, characters=1_000_000, depth=100),
    "chat_template_kwargs": Limit(characters=1_000_000, depth=100),
    "messages": Limit(entries=16_384, depth=100),
}


def check_limits(values: Mapping[str, Any]) -> None:
    """Check each of `values` that the table names. Raises `RefusedError`."""
    for field, value in values.items():
        if field in LIMITS and value is not None:
            check_limit(field, value)


def check_limit(field: str, value: Any) -> None:
    """Raises `RefusedError` if a value is over its field's limit.

    It takes the value as given, before any validation, and reads no more of it than the limit allows.
    """
    limit = LIMITS[field]
    if limit.value is not None and isinstance(value, int | float) and abs(value) > limit.value:
        raise RefusedError(f"{field} is over the limit of {limit.value:,g}", field)
    if _is_container(value):
        _at_most(field, len(value), limit.entries, "has {:,} entries")
    if limit.entry_length is not None:
        entries = value if _is_container(value) else [value]
        longest = max((len(entry) for entry in entries if isinstance(entry, Collection)), default=0)
        _at_most(field, longest, limit.entry_length, "has an entry of length {:,}")
    if limit.characters is not None or limit.depth is not None:
        _check_tree(field, value, limit)
    if limit.operators is not None and isinstance(value, str):
        _at_most(field, sum(map(value.count, "?*{(")), limit.operators, "has {:,} groups and repetitions")


def _check_tree(field: str, value: Any, limit: Limit) -> None:
    """Checks a value's size and depth level by level, since recursion would overflow on the very values it refuses."""
    level, depth, characters = [value], 0, 0
    while level:
        containers = [item for item in level if _is_container(item)]
        characters += sum(len(item) - 1 for item in level if isinstance(item, str) and item)
        characters += sum(map(len, containers)) + (depth == 0)
        depth += bool(containers)
        if limit.characters is not None and characters > limit.characters:
            raise RefusedError(f"{field} is over the limit of {limit.characters:,} characters", field)
        if limit.depth is not None and depth > limit.depth:
            raise RefusedError(f"{field} is nested deeper than the limit of {limit.depth} levels", field)
        level = []
        for container in containers:
            level += container
            if isinstance(container, Mapping):
                level += container.values()


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | dict | set | frozenset)


def _at_most(field: str, found: int, limit: int | None, what: str) -> None:
    if limit is not None and found > limit:
        raise RefusedError(f"{field} {what.format(found)}, over the limit of {limit:,}", field)
