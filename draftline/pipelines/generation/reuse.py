"""Finding stored candidates that a job would generate unchanged: for `--reuse`, and for a part that is redone."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs import DecodingConfig
from draftline.decoding.thinking import Markers
from draftline.decoding.types import Candidate, Request, Result
from draftline.engine.source import LocalSource, ModelSource
from draftline.engine.table import CANDIDATE_COLUMNS
from draftline.errors import RowError
from draftline.openai_format import batch_call
from draftline.pipelines.generation.settings import engine_changes
from draftline.pipelines.input.source import Unit
from draftline.pipelines.store.folder import DamagedPartError, OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.manifest import Manifest, changed
from draftline.pipelines.store.parts import input_values
from draftline.pipelines.tools.checks import tool_changes
from draftline.prompts.columns import find_column
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row

# Where a sample is cut decides only whether it ended in time, and no sample depends on how many others there are.
_NO_EFFECT_ON_TOKENS = {"n", "max_tokens", "prompt_lookup_num_tokens"}
_PROMPT_COLUMNS = ("prompt_messages", "prompt_options")


class NothingToCopyError(Exception):
    """Its message says why an old job cannot serve a step."""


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
    def choose(cls, old: JobOutput, manifest: Manifest, source: ModelSource) -> "OldJob":
        """The step of `old` that is most like that of `manifest`. Raises `NothingToCopyError`."""

        def distance(folder: OutputFolder) -> tuple[bool, ...]:
            before, now = folder.manifest, manifest
            return (
                any(_obstacles(before, now, source)),
                before.input.template != now.input.template,
                _settings_key(before.config.decoding) != _settings_key(now.config.decoding),
                before.name != now.name,
            )

        alike = [each for each in old.folders if each.manifest.has_model and each.manifest.depth == manifest.depth]
        if not alike:
            raise NothingToCopyError("it has no such step")
        nearest = min(alike, key=distance)
        for obstacle in _obstacles(nearest.manifest, manifest, source):
            raise NothingToCopyError(obstacle)
        return cls._index(nearest)

    @classmethod
    def _index(cls, folder: OutputFolder) -> "OldJob":
        units, hashes = [], [_hashes([])]
        for unit in folder.inventory().done:
            try:
                hashes.append(_hashes(folder.read_part(unit, ["root_id"])[0].unique().to_pylist()))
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


class StoredCandidates:
    """The stored candidates of some rows. One may be copied if its prompt and its settings are the same."""

    def __init__(
        self,
        folder: OutputFolder,
        units: Sequence[Unit],
        ids: Sequence[str],
        source: ModelSource,
        *,
        is_other_job: bool,
    ) -> None:
        self.is_other_job, self._source, self._manifest = is_other_job, source, folder.manifest
        self.is_trusted = False
        """For a retry: these are the very rows, so all that they have is copied."""
        self.kernel_paths: dict[str, bool] = {}
        self.misses: Counter[str] = Counter()
        """How many rows were not copied, by the reason."""
        self._settings: dict[str, tuple[str, DecodingConfig]] = {}
        self._prompts: dict[str, Result] = {}
        self._candidates: dict[str, dict[int, Candidate]] = {}
        for unit in units:
            try:
                part, footer = folder.read_with_footer(unit, [*CANDIDATE_COLUMNS, *_PROMPT_COLUMNS, "input"])
            except DamagedPartError:
                logging.getLogger(__name__).warning("a worker cannot read some parts of %s", folder.location)
                continue
            part = part.filter(pc.field("id").isin(pa.array(ids, pa.string())) & (pc.field("finish_reason") != "error"))
            self.kernel_paths |= dict.fromkeys(footer.kernel_paths, footer.reproducible)
            self._settings.update(_row_settings(folder.manifest, unit, part.filter(pc.field("index") == 0)))
            for values in part.drop_columns("input").to_pylist():
                prompt = {name: values.pop(name) for name in _PROMPT_COLUMNS}
                self._prompts[values["id"]] = Result("", prompt_token_ids=values["prompt_token_ids"], **prompt)
                self._candidates.setdefault(values["id"], {})[values["index"]] = Candidate(**values)

    def find(self, row: Row, request: Request, indices: Sequence[int]) -> dict[int, Candidate]:
        """Those of `indices` that can be copied."""
        stored, decoding = self._candidates.get(row.id, {}), row.decoding
        found = {index: stored[index] for index in indices if index in stored}
        if self.is_trusted:
            return found
        if miss := self.difference(row, request) if stored else "are new, or had failed":
            self.misses[miss] += 0 in indices
            return {}
        drawn_with = self._settings[row.id][1]
        if decoding.strategy == "sample":
            return {index: each for index, each in found.items() if self._source.can_copy(each, drawn_with, request)}
        if decoding.strategy == "beam":
            same = drawn_with.max_tokens == decoding.max_tokens
        else:
            scored = [each.token_ids for each in found.values()]
            same = scored == (request.continuations or [request.prompt_token_ids[1:]])
        return found if same and len(found) == len(indices) else {}

    def has(self, row_id: str) -> bool:
        return row_id in self._candidates

    def difference(self, row: Row, request: Request) -> str | None:
        """How a row that is stored now differs, if it does."""
        if not self._source.same_prompt(request, self._prompts[row.id]):
            return "have another prompt"
        same = self._settings.get(row.id, (None,))[0] == _settings_key(row.decoding, row.chat.tool_choice)
        if row.decoding.constrained and self._manifest.removed_settings.get("decoding.constrain_reasoning"):
            assert isinstance(self._source, LocalSource)  # the formats that had this setting had no other kind
            same = same and not Markers.find(self._source.checkpoint.tokenizer)
        return None if same else "have other decoding settings"


def _obstacles(old: Manifest, new: Manifest, source: ModelSource) -> Iterator[str]:
    """Why the same prompt and settings may give other tokens in one job than in the other."""
    # The digest in an old format could not tell two fine-tunes apart, so it counts only for the same folder.
    same_folder = old.config.model.name == new.config.model.name and source.matches(old.model_revision)
    if old.model_revision != new.model_revision and not same_folder:
        yield "it used another model"
    yield from changed("sampler_version", old.sampler_version, new.sampler_version)
    yield from engine_changes(old.config, new.config)
    yield from changed("engine.reproducible", old.reproducible, new.reproducible)
    yield from tool_changes(old, new)


def _settings_key(decoding: DecodingConfig, tool_choice: Any = None) -> str:
    """The settings that decide a sample, as text, since mappings compare without the order that a schema needs."""
    return f"{decoding.model_dump_json(exclude=_NO_EFFECT_ON_TOKENS)}{tool_choice}"


def _row_settings(manifest: Manifest, unit: Unit, rows: pa.Table) -> Iterator[tuple[str, tuple[str, DecodingConfig]]]:
    """The settings key and the settings that each stored row ran with, which its own record may have set."""
    config, schema = manifest.config, manifest.plan.columns()
    is_batch, ids = manifest.reads_batch(unit), rows["id"].to_pylist()
    if not is_batch and (manifest.depth or not find_column(tuple(schema.names), ("decoding",))):
        yield from dict.fromkeys(ids, (_settings_key(config.decoding), config.decoding)).items()
        return
    rules = RecordRules(config.input, config.decoding)
    for row_id, record in zip(ids, input_values(rows["input"], schema), strict=True):
        try:
            call = batch_call(record, config.decoding) if is_batch else None
        except RowError:
            continue
        decoding = call.decoding if call else rules.fields(record, None, from_arrow=True).decoding
        yield row_id, (_settings_key(decoding, call and call.options.tool_choice), decoding)


def _hashes(ids: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(each.encode(), digest_size=8).digest() for each in ids), np.uint64)
