"""Prepares Arrow columns for DuckDB, and makes its results plain enough for Parquet, JSON and templates."""

import io
from collections import Counter
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draftline.errors import RefusedError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def readable(column: pa.ChunkedArray, fields: Collection[str] | None = None) -> pa.Array:
    """A column in types that DuckDB reads, with null for NaN. Of a struct, `fields` names the ones to keep."""
    array = column.combine_chunks() if column.num_chunks != 1 else column.chunk(0)
    if fields is not None:
        kept = [number for number, field in enumerate(array.type) if field.name.lower() in fields] or [0]
        names = [array.type.field(number).name for number in kept]
        array = pa.StructArray.from_arrays([array.field(number) for number in kept], names, mask=array.is_null())
    return _converted(array, _readable_type(array.type))


def plain(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """A result in the type that `plain_type` chose, with null for NaN."""
    return pa.chunked_array([_converted(chunk, kind) for chunk in column.chunks], kind)


def plain_type(kind: pa.DataType, sql_type: Any) -> pa.DataType:
    """The type in which a result is stored. Raises `RefusedError` if Parquet cannot hold it."""
    stored = _plain_type(kind, sql_type)
    try:
        pq.write_table(pa.Table.from_batches([], pa.schema([("value", stored)])), io.BytesIO())
    except pa.ArrowException:
        raise RefusedError(f"Parquet cannot store {sql_type}; cast it to another type") from None
    return stored


def check_unambiguous(fields: Collection[pa.Field], mentioned: Collection[str], place: str = "") -> None:
    """Refuses a mention of a name that two fields share but for case, since DuckDB would quietly read the first."""
    uses = Counter(field.name.lower() for field in fields)
    for field in fields:
        name, kind = field.name.lower(), field.type
        if name in mentioned and uses[name] > 1:
            both = " and ".join(place + each.name for each in fields if each.name.lower() == name)
            raise RefusedError(f"{place}{name} is ambiguous: SQL ignores case, and there are {both}; rename one")
        while isinstance(kind, _LISTS):
            kind = kind.value_type
        if name in mentioned and pa.types.is_struct(kind):
            check_unambiguous(list(kind), mentioned, f"{place}{field.name}.")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def empty_table(schema: pa.Schema) -> pa.Table:
    """Unlike `schema.empty_table`, this also works for extension types inside structs and lists."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


@lru_cache(maxsize=256)
def _readable_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.JsonType):
        return pa.json_()
    if isinstance(kind, pa.UuidType):
        return kind
    if isinstance(kind, pa.BaseExtensionType):  # such as a tensor, which is stored as a list
        return _readable_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _readable_type(kind.value_type)
    if pa.types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.float64()
    replacements = {pa.float16(): pa.float32(), pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return replacements.get(kind) or _with_children(kind, lambda child, _: _readable_type(child))


def _plain_type(kind: pa.DataType, sql_type: Any) -> pa.DataType:
    if str(sql_type) == "JSON":
        return pa.json_()
    if sql_type.id == "variant":
        raise RefusedError("a VARIANT cannot be stored; cast it to JSON or another type")
    if pa.types.is_decimal(kind):  # DuckDB gives decimals for a sum of integers and for `0.5 * n`
        return pa.float64() if kind.scale else pa.int64()
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if sql_type.id not in ("struct", "list", "array", "map"):
        return kind
    return _with_children(kind, lambda child, number: _plain_type(child, sql_type.children[number][1]))


def _with_children(kind: pa.DataType, change: Callable[[pa.DataType, int], pa.DataType]) -> pa.DataType:
    """A nested type with each child's type changed. A list of a fixed size becomes an ordinary one."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, change(field.type, number)) for number, field in enumerate(kind)])
    if pa.types.is_map(kind):
        return pa.map_(change(kind.key_type, 0), change(kind.item_type, 1))
    if isinstance(kind, _LISTS):
        return (pa.large_list if pa.types.is_large_list(kind) else pa.list_)(change(kind.value_type, 0))
    return kind


def _converted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts an array to `kind`, and makes each NaN in it null, at any depth."""
    if array.type == kind and not _holds_floats(kind):
        return array
    if isinstance(array, pa.ExtensionArray):
        return _converted(array.storage, kind)
    if pa.types.is_dictionary(array.type):
        return _converted(array.dictionary_decode(), kind)
    if isinstance(kind, pa.JsonType):
        return kind.wrap_array(array.cast(pa.string()))
    if pa.types.is_struct(kind):
        children = [_converted(array.field(number), field.type) for number, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if isinstance(kind, _LISTS):
        lengths = pc.list_value_length(array).fill_null(0)
        offsets = pa.concat_arrays([pa.array([0], lengths.type), pc.cumulative_sum(lengths)])
        maker = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
        return maker.from_arrays(offsets, _converted(array.flatten(), kind.value_type), kind, mask=array.is_null())
    if pa.types.is_decimal(array.type) and not pa.types.is_decimal(kind):
        array = array.cast(pa.string())  # the direct cast does not give the nearest float
    array = array.cast(kind)
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(kind) else array


@lru_cache(maxsize=256)
def _holds_floats(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or any(_holds_floats(kind.field(each).type) for each in range(kind.num_fields))
