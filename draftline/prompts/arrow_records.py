"""Arrow's rows as the Python values that JSON would have given."""

import json
from typing import Any

import pyarrow as pa


class FromJson(dict[str, Any]):
    """An object that was stored as JSON text, so its nulls are its own."""


def as_records(rows: pa.Table) -> pa.StructArray:
    """A table's rows as structs. Dictionaries are spelled out, since they differ from chunk to chunk."""
    columns = [
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column for column in rows
    ]
    return pa.StructArray.from_arrays([column.combine_chunks() for column in columns], rows.column_names)


def record_values(records: pa.Array) -> list[dict[str, Any] | None]:
    """Converts structs, or JSON text, to dictionaries.

    A record with a date outside Python's years 1 to 9999 has its dates as text.
    """
    if not pa.types.is_struct(records.type):
        return [None if text is None else json.loads(text) for text in records.to_pylist()]
    try:
        values = records.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError):
        if len(records) > 1:
            return [record for row in range(len(records)) for record in record_values(records.slice(row, 1))]
        values = records.cast(_dates_as_text(records.type)).to_pylist(maps_as_pydicts="lossy")
    return [_parsed(value, records.type) for value in values] if "arrow.json" in str(records.type) else list(values)


def without_padding(value: Any) -> Any:
    """Removes the null fields of an Arrow value.

    A struct has the keys of every row of its column, and holds null for those that this row never had.
    """
    if type(value) is dict:
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_dates_as_text(kind.key_type), _dates_as_text(kind.item_type))
    if hasattr(kind, "value_field"):
        return pa.large_list(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _parsed(value: Any, kind: pa.DataType) -> Any:
    """Parses the values of Arrow's JSON type, at any depth. `datasets` stores objects of mixed shapes that way."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        try:
            return json.loads(value, object_hook=FromJson)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _parsed(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type) for item in value]
    return value
