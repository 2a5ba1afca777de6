"""Writing JSON Lines that `datasets` can load."""

import base64
import contextlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from draftline.openai_format.logprobs import finite
from draftline.prompts.arrow_records import as_records, record_values

Line = dict[str, Any]

MESSAGE_LISTS = ("messages", "prompt", "chosen", "rejected")
TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")
# `datasets` takes each column's type from a file's first 10 MiB.
_TYPED_FROM_BYTES = 10_000_000


def write_json_lines(file: IO[bytes], lines: Iterable[Line]) -> int:
    """Returns how many it wrote."""
    return sum(bool(file.write(encode(line))) for line in lines)


def encode(line: Line) -> bytes:
    with contextlib.suppress(ValueError):
        return f"{json.dumps(line, ensure_ascii=False, allow_nan=False, default=_as_text)}\n".encode()
    return f"{json.dumps(_finite(line), ensure_ascii=False, default=_as_text)}\n".encode()


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A column's values, with Arrow's JSON type parsed."""
    return [record and record["value"] for record in record_values(as_records(pa.table({"value": column})))]


def with_type_hints(read: Callable[[], Iterable[Line]]) -> Iterator[Line]:
    """Conversations, with the first two changed if `datasets` would otherwise fail on a later one.

    `datasets` gives a column its JSON type, which holds any value, only if it finds values of mixed shapes in the
    file's first 10 MiB. So where a new shape comes later, the first lines get a mixture that means the same.
    """
    late, lines = _late_columns(read()), iter(read())
    first = list(itertools.islice(lines, 2))
    for name in late:
        if name in MESSAGE_LISTS:
            *earlier, last = first[0][name]
            first[0] = first[0] | {name: [*earlier, last | {"metadata": None}]}
        elif all(line.get(name) for line in first):
            first[0] = first[0] | {name: json.dumps(first[0][name], ensure_ascii=False)}  # `datasets` parses it
        else:
            first = [line | {name: line.get(name) or {}} for line in first]
    return itertools.chain(first, lines)


def _late_columns(lines: Iterable[Line]) -> list[str]:
    """The columns in which a shape first appears after `datasets` has chosen a type."""
    early: dict[str, set[Hashable]] = defaultdict(set)
    message_keys: dict[str, set[frozenset[str]]] = defaultdict(set)
    late, size = set(), 0
    for line in lines:
        for name in line.keys() & {*MESSAGE_LISTS, *TEMPLATE_OPTIONS}:
            values = line[name] if name in MESSAGE_LISTS else [line[name]]
            if size < _TYPED_FROM_BYTES:
                early[name].update(map(_shape, values))
                message_keys[name].update(map(frozenset, values if name in MESSAGE_LISTS else []))
            elif name not in late and len(message_keys[name]) < 2 and not early[name].issuperset(map(_shape, values)):
                late.add(name)
        size += len(encode(line)) if size < _TYPED_FROM_BYTES else 0
    return sorted(late)


def _shape(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((key, _shape(item)) for key, item in value.items())
    return frozenset(map(_shape, value)) if isinstance(value, list) else type(value).__name__


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN. Minus infinity, a possible logprob, is written as OpenAI writes it."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return finite(value) if value < 0 else None
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
