"""Finding stored candidates that a job would generate unchanged: for `--reuse`, and for a part that is redone."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs import DecodingConfig
from draftline.console import say
from draftline.decoding.types import Request
from draftline.engine.table import RESULT_COLUMNS
from draftline.errors import RowError
from draftline.pipelines.driver.resume import model_differences
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.input.rows import batch_call
from draftline.pipelines.store.folder import DamagedPartError, OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.store.parts import input_values
from draftline.prompts.columns import find_column
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row

# Where a sample is cut decides only whether it ended in time, and no sample depends on how many others there are.
_NO_EFFECT_ON_TOKENS = {"n", "max_tokens", "prompt_lookup_num_tokens"}


@dataclass(frozen=True)
class OldJob:
    """An earlier job's folder, and which of its parts holds each source row: twelve bytes for each."""

    folder: OutputFolder
    units: list[Unit]
    hashes: np.ndarray
    """Of the source rows' ids, sorted."""
    places: np.ndarray
    """For each hash, a position in `units`."""

    @classmethod
    def choose(cls, old: JobOutput, manifest: Manifest) -> "OldJob | None":
        """The step of `old` that can serve the job of `manifest`, if any. Says why not otherwise."""
        alike = [folder for folder in old.folders if len(folder.manifest.path) == len(manifest.path)]
        wanted = _settings_key(manifest.config.decoding)
        ranked = sorted(
            alike,
            key=lambda folder: (
                bool(_obstacle(folder.manifest, manifest)),
                _settings_key(folder.manifest.config.decoding) != wanted,
                folder.manifest.name != manifest.name,
            ),
        )
        reason = _obstacle(ranked[0].manifest, manifest) if ranked else "it has no such step"
        if reason:
            step = f" for step {manifest.name}" if manifest.step else ""
            say(f"warning: nothing is copied from {old.location}{step}: {reason}")
        return None if reason else cls._index(ranked[0])

    @classmethod
    def _index(cls, folder: OutputFolder) -> "OldJob":
        column = "root_id" if folder.manifest.step else "id"
        units, hashes = [], [_hashes([])]
        for unit in folder.inventory().done:
            try:
                hashes.append(_hashes(folder.read_part(unit, [column])[column].unique().to_pylist()))
                units.append(unit)
            except DamagedPartError:
                continue
        places = np.repeat(np.arange(len(units), dtype=np.int32), [len(each) for each in hashes[1:]])
        joined = np.concatenate(hashes)
        order = joined.argsort()
        return cls(folder, units, joined[order], places[order])

    def units_of(self, root_ids: Iterable[str]) -> list[Unit]:
        if not len(self.hashes):
            return []
        wanted = _hashes(root_ids)
        found = np.minimum(self.hashes.searchsorted(wanted), len(self.hashes) - 1)
        return [self.units[place] for place in np.unique(self.places[found[self.hashes[found] == wanted]])]


class _Stored(NamedTuple):
    number: int
    """Its place in the stock's table."""
    finish_reason: str
    length: int


class Stock:
    """The stored candidates of some rows. Whether one may be copied is decided by the prompt's tokens."""

    def __init__(self, folder: OutputFolder, units: Sequence[Unit], ids: Sequence[str]) -> None:
        self.unreadable = False
        self._settings: dict[str, tuple[str, int]] = {}
        tables = [RESULT_COLUMNS.empty_table()]
        for unit in units:
            try:
                part = folder.read_part(unit)
            except DamagedPartError:
                self.unreadable = True
                continue
            part = part.filter(pc.field("id").isin(pa.array(ids, pa.string())) & (pc.field("finish_reason") != "error"))
            self._settings.update(_row_settings(folder.manifest, unit, part.filter(pc.field("index") == 0)))
            tables.append(_as_generated(part))
        self.table = pa.concat_tables(tables).combine_chunks()
        self._has_messages = folder.manifest.format_version > 1
        self._rows: dict[str, dict[int, _Stored]] = {}
        columns = [self.table[name] for name in ("id", "index", "finish_reason")]
        columns.append(pc.list_value_length(self.table["token_ids"]))
        for number, (row_id, index, *ending) in enumerate(zip(*(each.to_pylist() for each in columns), strict=True)):
            self._rows.setdefault(row_id, {})[index] = _Stored(number, *ending)

    def find(self, row: Row, request: Request, indices: Sequence[int], context: int) -> dict[int, int]:
        """For each of `indices` that is in stock, its place in `table`. `context` is the model's."""
        stored, decoding = self._rows.get(row.id), row.decoding
        settings, old_max_tokens = self._settings.get(row.id, (None, 0))
        if not stored or settings != _settings_key(decoding, row.chat.tool_choice):
            return {}
        if not self._same_prompt(next(iter(stored.values())).number, request):
            return {}
        found = {index: stored[index] for index in indices if index in stored}
        if decoding.strategy == "sample":
            room = min(decoding.max_tokens, context - len(request.prompt_token_ids))
            return {
                index: each.number
                for index, each in found.items()
                if each.length == room or (each.length < room and each.finish_reason == "stop")
            }
        if decoding.strategy == "beam":
            same = old_max_tokens == decoding.max_tokens
        else:
            scored = [self.table["token_ids"][each.number].as_py() for each in found.values()]
            same = scored == (request.continuations or [request.prompt_token_ids[1:]])
        return {index: each.number for index, each in found.items()} if same and len(found) == len(indices) else {}

    def _same_prompt(self, number: int, request: Request) -> bool:
        if self._has_messages and self.table["prompt_messages"][number].as_py() != request.prompt_messages:
            return False
        return bool(self.table["prompt_token_ids"][number].as_py() == request.prompt_token_ids)


def _obstacle(old: Manifest, new: Manifest) -> str | None:
    if old.format_version < new.format_version:
        return "its parts are of format 1, which lacks some of the columns"
    return next(model_differences(old, new), None)


def _settings_key(decoding: DecodingConfig, tool_choice: Any = None) -> str:
    """Text, since the order of a schema's properties matters and mappings compare without it."""
    return f"{decoding.model_dump_json(exclude=_NO_EFFECT_ON_TOKENS)}{tool_choice}"


def _row_settings(manifest: Manifest, unit: Unit, rows: pa.Table) -> Iterator[tuple[str, tuple[str, int]]]:
    """The settings key and `max_tokens` that each stored row ran with, which its own record may have set."""
    config, schema = manifest.config, manifest.plan.columns()
    is_batch, ids = manifest.reads_batch(unit), rows["id"].to_pylist()
    if not is_batch and (manifest.path or not find_column(tuple(schema.names), ("decoding",))):
        yield from dict.fromkeys(ids, (_settings_key(config.decoding), config.decoding.max_tokens)).items()
        return
    rules = RecordRules(config.input, config.decoding)
    for row_id, record in zip(ids, input_values(rows["input"], schema), strict=True):
        try:
            call = batch_call(record, config.decoding) if is_batch else None
            decoding = call.decoding if call else rules.fields(record, None, from_arrow=True).decoding
        except RowError:
            continue
        yield row_id, (_settings_key(decoding, call and call.options.tool_choice), decoding.max_tokens)


def _as_generated(part: pa.Table) -> pa.Table:
    """Without what the old job's expressions added, their errors included."""
    stored = set(part.column_names) - {"error_code", "error_message"}
    columns = [
        part[field.name].cast(field.type) if field.name in stored else pa.nulls(len(part), field.type)
        for field in RESULT_COLUMNS
    ]
    return pa.table(columns, schema=RESULT_COLUMNS)


def _hashes(ids: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(each.encode(), digest_size=8).digest() for each in ids), np.uint64)
