"""One pass over each input file: count, stage and describe its records, then check that no id repeats."""

import array
import contextlib
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from draftline.configs import DecodingConfig, InputConfig
from draftline.console import say
from draftline.errors import RefusedError, RowError
from draftline.openai_format import batch_call
from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.decodings import DecodingExamples
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.in_place import is_read_in_place, outline
from draftline.pipelines.input.schema import ColumnTypes, add_types
from draftline.pipelines.input.source_rows import ARROW_FORMATS, BATCH, place_name, positional_id
from draftline.pipelines.input.staging import Chunk, staged
from draftline.pipelines.store.locations import Location
from draftline.prompts.arrow_records import without_padding
from draftline.prompts.columns import cell, find_column
from draftline.prompts.layouts import RecordRules, as_prompt, ends_with_assistant

_REMEMBERED_SETTINGS = 1024
_USUAL_LONGEST_OUTPUT = 32_768
_BYTES_PER_TOKEN = 16  # its id, two log-probabilities and its text
_BYTES_PER_TOP_TOKEN = 8
_COPIES_OF_A_RECORD = 3  # each candidate has it as `input`, as messages and as token ids
_SUSPECT_IDS = 100
_EXAMPLES = 3
# Below this, the driver reads the input before Ray could have started, and refuses a bad one sooner.
_BYTES_WORTH_TASKS = 64 * 2**20
_LOOKAHEAD_BYTES = 32 * 2**20
_LOOKAHEAD_ROWS = 100_000
_BYTES_PER_REMOTE_FILE = 2**20  # opening one takes about as long as reading this much


@dataclass(frozen=True)
class ScanTask:
    file: InputFile
    number: int
    config: InputConfig
    decoding: DecodingConfig
    staging: Location | None
    limit: int | None = None


@dataclass
class FileScan:
    file: InputFile
    format: str
    digest: str
    rows: int = 0
    types: ColumnTypes = field(default_factory=dict)
    id_hashes: bytearray = field(default_factory=bytearray)
    """Eight bytes for each row."""
    sizes: "array.array[float]" = field(default_factory=lambda: array.array("f"))
    """Each record's bytes."""
    own_output: dict[int, "array.array[float]"] = field(default_factory=dict)
    """By a chunk's start, if its rows have their own settings: the most bytes that each adds to its part."""
    decodings: DecodingExamples = field(default_factory=DecodingExamples)
    final_assistants: int = 0
    """Rows whose messages end with an assistant turn."""
    unreadable: int = 0
    first_error: str | None = None
    notes: list[str] = field(default_factory=list)

    def part_bytes(self, decoding: DecodingConfig) -> np.ndarray:
        """The most bytes that each row adds to its part, under a job's `decoding`."""
        weights = _most_bytes(np.frombuffer(self.sizes, np.float32).astype(np.float64), decoding)
        for start, own in self.own_output.items():
            weights[start : start + len(own)] = np.maximum(weights[start : start + len(own)], own)
        return weights


Map = Callable[[Callable[[Any], Any], Sequence[Any], bool], Iterable[Any]]
"""`map(function, items, local)` gives the results in order. `local` says that only this machine sees the paths."""


def map_here(function: Callable[[Any], Any], items: Sequence[Any], local: bool) -> Iterable[Any]:
    return map(function, items)


def scan_files(tasks: Sequence[ScanTask], spread: Map) -> list[FileScan]:
    """Scans the files, side by side if they are large enough to gain from it."""
    size = sum(task.file.size for task in tasks)
    if size > _BYTES_WORTH_TASKS:
        say(f"Reading {size / 2**20:,.0f} MiB of input")
    if len(tasks) < 2 or size <= _BYTES_WORTH_TASKS:
        spread = map_here
    shared = all(task.file.location.is_remote and (not task.staging or task.staging.on_s3) for task in tasks)
    return list(spread(scan_file, tasks, not shared))


def scan_first_rows(tasks: Sequence[ScanTask], limit: int) -> tuple[list[FileScan], ColumnTypes]:
    """The scans of the first `limit` rows, and the types of the later files that were looked at.

    Types come from well past the limit, so that a trial run has the columns that the whole run will have.
    """
    scans: list[FileScan] = []
    for task in tasks:
        reader = FileReader(task.file, task.config)
        scans.append(scan_file(replace(task, limit=limit), reader))
        if not (limit := limit - scans[-1].rows):
            break
    later_types: ColumnTypes = {}
    size = rows = 0
    with contextlib.suppress(RefusedError):  # a fault past the limit is for the whole run to report
        for task in tasks[len(scans) - 1 :]:
            is_scanned = task.file == scans[-1].file
            reader = reader if is_scanned else FileReader(task.file, task.config)
            size += _BYTES_PER_REMOTE_FILE * task.file.location.is_remote
            is_json = reader.format in ("json", "jsonl", BATCH)  # in any other format, one row has every column
            for chunk in _chunks(reader, task.file, task.config, None if is_json else 1):
                add_types(scans[-1].types if is_scanned else later_types, chunk.types)
                size, rows = size + sum(chunk.sizes), rows + len(chunk.sizes)
                if size >= _LOOKAHEAD_BYTES or rows >= _LOOKAHEAD_ROWS:
                    return scans, later_types
    return scans, later_types


def scan_file(task: ScanTask, reader: FileReader | None = None) -> FileScan:
    reader = reader or FileReader(task.file, task.config)
    scan = FileScan(task.file, reader.format, task.file.digest(), notes=reader.notes)
    inspector = Inspector(scan, task.config, task.decoding)
    chunks = _chunks(reader, task.file, task.config, task.limit)
    if task.staging and not is_read_in_place(task.file, reader.format):
        chunks = staged(chunks, task.staging, task.number)
    for chunk in chunks:
        add_types(scan.types, chunk.types)
        scan.id_hashes += b"".join(_hash(row_id) for row_id in _ids(task.file, chunk))
        scan.sizes.extend(chunk.sizes)
        scan.rows += len(chunk.table)
        errors = chunk.table.select(["line", "error"]).drop_null()
        scan.unreadable += len(errors)
        if scan.first_error is None and (first := errors[:1].to_pylist()):
            scan.first_error = f"{place_name(task.file.name, scan.format, first[0]['line'])}: {first[0]['error']}"
        inspector.inspect(chunk)
    return scan


def refuse_repeated_ids(scans: Sequence[FileScan], config: InputConfig) -> None:
    """Refuses an id that occurs twice. It compares 8-byte hashes, and rereads files only to confirm a repeat."""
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


class Inspector:
    """Notes what rows ask for that the plan must know. A row that is wrong is passed over: it will say so itself."""

    def __init__(self, scan: FileScan, config: InputConfig, decoding: DecodingConfig) -> None:
        self._scan, self._config, self._base = scan, config, decoding
        self._rules = RecordRules(config, decoding)
        self._known: dict[int, DecodingConfig] = {}

    def inspect(self, chunk: Chunk) -> None:
        scan, config, names = self._scan, self._config, tuple(chunk.types)
        is_batch = scan.format == BATCH
        prompt_column = find_column(names, scan.file.prompt_candidates(config))
        has_settings = is_batch or find_column(names, ("decoding",))
        own = array.array("f", [0] * len(chunk.sizes))
        for position, values in enumerate(chunk.values):
            if not values:
                continue
            try:
                if has_settings and (decoding := self._decoding(values, is_batch)):
                    own[position] = min(_most_bytes(chunk.sizes[position], decoding), 2**60)
                if prompt_column and not is_batch:
                    scan.final_assistants += ends_with_assistant(as_prompt(cell(values, prompt_column), prompt_column))
            except RowError:
                continue
        if has_settings:
            scan.own_output[chunk.start] = own

    def _decoding(self, values: dict[str, Any], is_batch: bool) -> DecodingConfig | None:
        given = values.get("body") if is_batch else cell(values, "decoding")
        if not given or (is_batch and not isinstance(given, dict)):
            return None
        settings = [values.get("url"), given | {"messages": None, "prompt": None}] if is_batch else given
        key = hash(json.dumps(settings, default=str))
        if key not in self._known:
            if len(self._known) >= _REMEMBERED_SETTINGS:
                self._known.clear()
            if is_batch:
                decoding = batch_call(values, self._base).decoding
            else:
                decoding = self._rules.decoding(without_padding(given) if self._scan.format in ARROW_FORMATS else given)
            self._scan.decodings.add(decoding, self._base)
            sizes = {name: getattr(decoding, name) for name in ("strategy", "n", "max_tokens", "top_logprobs")}
            self._known[key] = DecodingConfig.model_construct(**sizes)  # without a schema, which may be large
        return self._known[key]


def _most_bytes(record_bytes: Any, decoding: DecodingConfig) -> Any:
    """For one record's size or an array of them. A prompt that is scored has about a token for every four bytes."""
    tokens = record_bytes / 4 if decoding.strategy == "score" else min(decoding.max_tokens, _USUAL_LONGEST_OUTPUT)
    output = tokens * (_BYTES_PER_TOKEN + _BYTES_PER_TOP_TOKEN * decoding.top_logprobs)
    return min(decoding.n, 2**31) * (_COPIES_OF_A_RECORD * record_bytes + output)


def _chunks(reader: FileReader, file: InputFile, config: InputConfig, limit: int | None) -> Iterator[Chunk]:
    return outline(file, config, limit) if is_read_in_place(file, reader.format) else reader.chunks(limit)


def _ids(file: InputFile, chunk: Chunk) -> Iterator[str]:
    own_ids = enumerate(chunk.table["id"].to_pylist(), chunk.start)
    return (own or positional_id(file.name, index) for index, own in own_ids)


def _ids_and_lines(scan: FileScan, config: InputConfig) -> Iterator[tuple[str, int]]:
    for chunk in _chunks(FileReader(scan.file, config), scan.file, config, scan.rows):
        yield from zip(_ids(scan.file, chunk), chunk.table["line"].to_pylist(), strict=True)


def _hash(row_id: str) -> bytes:
    return hashlib.blake2b(row_id.encode(), digest_size=8).digest()
