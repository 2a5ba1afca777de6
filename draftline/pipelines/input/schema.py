"""One Arrow type for each input column, over all records and files, so that every part has the same schema."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from draftline.prompts.arrow_records import record_values

# None stands for a column that no Arrow type fits. It is kept as JSON text.
ColumnTypes = dict[str, pa.DataType | None]

JSON_TEXT = {b"draftline.encoding": b"json"}
_MAX_DEPTH = 12
_MAX_FIELDS = 256
# Marks integers that a float holds exactly, which may therefore share a column with floats.
_EXACT_INTEGER = pa.decimal256(16, 0)
_SCALARS: dict[object, pa.DataType] = {
    type(None): pa.null(),
    bool: pa.bool_(),
    int: _EXACT_INTEGER,
    "long": pa.int64(),
    float: pa.float64(),
    str: pa.string(),
}


def infer_types(records: Iterable[Mapping[str, Any]]) -> ColumnTypes:
    """Each column's type. Arrow's own inference would turn true into 1.0, and text into a list of letters."""
    types: ColumnTypes = {}
    for name, shape in dict.fromkeys((name, _shape(value, 0)) for record in records for name, value in record.items()):
        if types.get(name, pa.null()) is not None:
            add_types(types, {name: _type_of(shape)})
    return types


def types_of(records: pa.StructType) -> ColumnTypes:
    """The columns of Parquet or Arrow rows. Arrow can build no struct around its JSON type, so that becomes text."""
    return {field.name: None if "arrow.json" in str(field.type) else field.type for field in records}


def add_types(types: ColumnTypes, more: ColumnTypes) -> None:
    for name, kind in more.items():
        types[name] = _merge(types.get(name, pa.null()), kind)


def input_schema(types: ColumnTypes) -> pa.Schema:
    settled = {name: _settle(kind) for name, kind in types.items()}
    return pa.schema(
        pa.field(name, pa.string(), metadata=JSON_TEXT) if kind is None else pa.field(name, kind)
        for name, kind in settled.items()
    )


def json_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.metadata == JSON_TEXT]


def conform(values: pa.Array | list[Any], field: pa.Field) -> pa.Array:
    """One column of some records, in the type that the whole job uses."""
    as_json = field.metadata == JSON_TEXT
    if isinstance(values, pa.Array):
        if values.type == field.type and not as_json:
            return values
        values = [row and row[field.name] for row in record_values(pa.StructArray.from_arrays([values], [field.name]))]
    if as_json:
        values = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
    return pa.array(values, field.type)


def _shape(value: Any, depth: int) -> Any:
    """A hashable outline of a JSON value: many values share one, so few are turned into types."""
    kind = type(value)
    if kind is int:
        return int if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else None
    if kind is not list and kind is not dict:
        return kind
    if depth == _MAX_DEPTH:
        return None
    if kind is list:
        return list, tuple(dict.fromkeys([_shape(item, depth + 1) for item in value]))
    return dict, tuple([(key, _shape(item, depth + 1)) for key, item in value.items()])


def _type_of(shape: Any) -> pa.DataType | None:
    if not isinstance(shape, tuple):
        return _SCALARS.get(shape)
    kind, inner = shape
    if kind is dict:
        return _struct({key: _type_of(item) for key, item in inner})
    item_type = pa.null()
    for item in inner:
        item_type = _merge(item_type, _type_of(item))
    return _list(item_type)


def _merge(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    if first is None or second is None:
        return None
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    pair = (first, second)
    if all(map(pa.types.is_struct, pair)):
        fields = {field.name: field.type for field in first}
        add_types(fields, {field.name: field.type for field in second})
        return _struct(fields)
    if all(map(pa.types.is_list, pair)):
        return _list(_merge(first.value_type, second.value_type))
    if all(kind in (pa.string(), pa.large_string()) for kind in pair):
        return pa.string()
    if all(kind == _EXACT_INTEGER or (pa.types.is_integer(kind) and kind != pa.uint64()) for kind in pair):
        return pa.int64()
    if all(map(_fits_float, pair)):
        return pa.float64()
    return None


def _settle(kind: pa.DataType | None) -> pa.DataType | None:
    """Replace the integer mark, and give up on an object with no keys, which Parquet cannot store."""
    if kind is None:
        return None
    if pa.types.is_struct(kind):
        return _struct({field.name: _settle(field.type) for field in kind}) if kind.num_fields else None
    if pa.types.is_list(kind):
        return _list(_settle(kind.value_type))
    return pa.int64() if kind == _EXACT_INTEGER else kind


def _struct(fields: ColumnTypes) -> pa.DataType | None:
    fits = len(fields) <= _MAX_FIELDS and all(kind is not None for kind in fields.values())
    return pa.struct(fields) if fits else None


def _list(item_type: pa.DataType | None) -> pa.DataType | None:
    return None if item_type is None else pa.list_(item_type)


def _fits_float(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_floating(kind) or kind == _EXACT_INTEGER or (pa.types.is_integer(kind) and kind.bit_width < 64)
    )
