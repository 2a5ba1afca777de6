"""One pass over each input file: count, stage and describe its records, then check that no id repeats."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from draftline.configs import DecodingConfig, JobConfig
from draftline.errors import RefusedError, RowError
from draftline.pipelines.input.chunks import FileReader, chunk_name, write_chunk
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.rows import RowReader, batch_call, place_name, positional_id
from draftline.pipelines.input.schema import ColumnTypes, add_types
from draftline.pipelines.storage import Location

_MAX_DECODING_KINDS = 64
_SUSPECT_IDS = 100
_EXAMPLES = 3


@dataclass(frozen=True)
class ScanTask:
    file: InputFile
    number: int
    config: JobConfig
    staging: Location | None
    limit: int | None = None


@dataclass
class FileScan:
    file: InputFile
    format: str
    encoding: str | None
    digest: str
    rows: int = 0
    types: ColumnTypes = field(default_factory=dict)
    id_hashes: bytearray = field(default_factory=bytearray)
    """Eight bytes for each row."""
    decodings: dict[frozenset[Any], DecodingConfig] = field(default_factory=dict)
    """One example of each combination of settings that rows override."""
    first_error: str | None = None


Scanner = Callable[[Sequence[ScanTask]], Iterable[FileScan]]


def scan_here(tasks: Sequence[ScanTask]) -> Iterable[FileScan]:
    return map(scan_file, tasks)


def scan_file(task: ScanTask) -> FileScan:
    reader, rows = FileReader(task.file, task.config.input), RowReader(task.config)
    scan = FileScan(task.file, reader.format, reader.encoding, task.file.digest())
    for number, chunk in enumerate(reader.chunks(task.limit)):
        if task.staging:
            write_chunk(task.staging / chunk_name(task.number, number), chunk.table)
        add_types(scan.types, chunk.types)
        scan.id_hashes += b"".join(_hash(row_id) for row_id in _ids(task.file, scan.rows, chunk.table))
        scan.rows += len(chunk.table)
        if scan.first_error is None and (first := chunk.table.select(["line", "error"]).drop_null()[:1].to_pylist()):
            scan.first_error = f"{task.file.name} line {first[0]['line']}: {first[0]['error']}"
        for given in chunk.overrides:
            _note_decoding(scan, given, rows, task.config.decoding)
    return scan


def refuse_repeated_ids(scans: Sequence[FileScan], config: JobConfig) -> None:
    """Compares hashes, so that ten million ids take 80 MB, and rereads files only to confirm a repeat."""
    hashes = np.concatenate([np.frombuffer(scan.id_hashes, np.uint64) for scan in scans])
    hashes.sort()
    repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
    suspects = repeated[:_SUSPECT_IDS]
    places: dict[str, list[str]] = defaultdict(list)
    for scan in scans if len(suspects) else []:
        hits = np.isin(np.frombuffer(scan.id_hashes, np.uint64), suspects)
        if not hits.any():
            continue
        for row_id, line in itertools.compress(_ids_and_lines(scan, config), hits):
            if len(places[row_id]) < 2:
                places[row_id].append(place_name(scan.file.name, scan.format, line))
    examples = [f"{row_id[:80]!r} ({' and '.join(found)})" for row_id, found in places.items() if len(found) > 1]
    if examples:
        raise RefusedError(
            f"{len(repeated):,} id(s) are repeated, such as {', '.join(examples[:_EXAMPLES])}; "
            "make them unique, or set input.id_column to a column that is"
        )


def _note_decoding(scan: FileScan, given: Any, rows: RowReader, base: DecodingConfig) -> None:
    batch = scan.format == "openai-batch"
    settings = given.get("body") if batch else given
    if not settings or len(scan.decodings) >= _MAX_DECODING_KINDS:
        return
    with contextlib.suppress(RowError):  # that row will say so itself
        if batch and isinstance(settings, dict):
            if (kind := frozenset(settings)) not in scan.decodings:
                scan.decodings[kind] = batch_call(given, base).decoding
        elif not batch:
            decoding = rows.rules.decoding(given)
            scan.decodings.setdefault(frozenset({decoding.strategy, *decoding.model_fields_set}), decoding)


def _ids(file: InputFile, start: int, chunk: pa.Table) -> Iterator[str]:
    return (own or positional_id(file.name, index) for index, own in enumerate(chunk["id"].to_pylist(), start))


def _ids_and_lines(scan: FileScan, config: JobConfig) -> Iterator[tuple[str, int]]:
    start = 0
    for chunk in FileReader(scan.file, config.input).chunks(scan.rows):
        yield from zip(_ids(scan.file, start, chunk.table), chunk.table["line"].to_pylist(), strict=True)
        start += len(chunk.table)


def _hash(row_id: str) -> bytes:
    return hashlib.blake2b(row_id.encode(), digest_size=8).digest()
