"""`draftline publish`: a job's results as Parquet shards with a dataset card, in a folder or on the hub."""

import contextlib
import fnmatch
import hashlib
import math
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from draftline.console import say
from draftline.errors import DraftlineError, RefusedError
from draftline.images import STORE_FOLDER
from draftline.pipelines.export import hub_upload
from draftline.pipelines.export.card import CARD, GENERATED_MARK, Split, dataset_card
from draftline.pipelines.export.dataset import Dataset
from draftline.pipelines.export.lineage import Lineage
from draftline.pipelines.export.options import ExportOptions
from draftline.pipelines.export.parquet import ParquetFile
from draftline.pipelines.export.scratch import scratch_folder, writing_scratch
from draftline.pipelines.export.status import counted
from draftline.pipelines.export.target import open_step, refuse_jobs_places
from draftline.pipelines.store.locations import TEMPORARY_NAME, Location

_TRAIN, _DATA = "train", "data"
_SHARD_NAMES = "*-?????-of-?????.parquet"
_SHARD_BYTES = 500_000_000


def publish(
    output: str,
    to: str,
    *,
    split: Mapping[str, Any] | None = None,
    public: bool = False,
    license: str | None = None,
    **flags: Any,
) -> None:
    """`split` has the share of each split but `train`. `flags` are the fields of `ExportOptions`."""
    options, shares = ExportOptions(**flags), _shares(split or {})
    whole, folder = open_step(output, options.step)
    if options.format == "openai-batch":
        raise RefusedError("a Batch result file is no dataset; write it with `draftline export`", "--format")
    if options.format is None:
        options = replace(options, format="messages" if Lineage(whole, folder.manifest).writers() else "jsonl")
    if options.format == "jsonl" and (whole.location / STORE_FOLDER).names():
        raise RefusedError(
            f"these rows name images in the job's {STORE_FOLDER}/, which --format jsonl would leave behind; "
            "use --format messages or preference, or --format table with the columns that you want",
            "--format",
        )
    repository = hub_upload.repository_of(to) if to.startswith("hf://") else None
    if not repository:
        if public:
            raise RefusedError("--public applies to the hub; give --to an address such as hf://datasets/OWNER/NAME")
        refuse_jobs_places(Location.parse(to), whole)
        _refuse_others_files(Location.parse(to))
    dataset = Dataset(whole, folder, options, errors=False)
    if dataset.inventory.missing:
        raise DraftlineError(f"the job in {whole.location} is incomplete; finish it, and publish again")
    with scratch_folder() as draft:
        with writing_scratch():
            splits, schema = _write_shards(dataset, shares, draft)
            (draft / CARD).write_text(dataset_card(dataset, splits, schema, license), "utf-8")
        if repository:
            hub_upload.upload(draft, repository, public=public, replacing=f"{_DATA}/{_SHARD_NAMES}")
        else:
            _copy(draft, Location.parse(to))
    rows = ", ".join(f"{counted(each.rows)} as {each.name}" for each in splits)
    visibility = "" if not repository else ", which is public" if public else ", which is private"
    say(f"Published {rows} to {to}{visibility}", *dataset.notes())


def _shares(given: Mapping[str, Any]) -> dict[str, float]:
    """Every split's share, in the order of their names, so that the order of the flags moves no row."""
    shares = {}
    for name in sorted(given):
        if name.lower() in (_TRAIN, "all"):  # `datasets` keeps the second for itself
            raise RefusedError(f"--split cannot name {name}; the rows that no split takes are {_TRAIN}", "--split")
        try:
            shares[name] = float(given[name])
        except ValueError:
            shares[name] = math.nan
        if not 0 < shares[name] < 1:
            raise RefusedError(f"--split {name} needs a share between 0 and 1, such as {name}=0.05", "--split")
    if (rest := 1 - math.fsum(shares.values())) <= 0:
        raise RefusedError(f"the shares of --split leave no rows for {_TRAIN}", "--split")
    return shares | {_TRAIN: rest}


def _position(root_id: str) -> float:
    """Where a source row falls in [0, 1). Published splits rest on this, so it must never change."""
    return (int.from_bytes(hashlib.sha256(root_id.encode()).digest()[:8], "big") >> 11) / 2**53


def _write_shards(dataset: Dataset, shares: dict[str, float], draft: Path) -> tuple[list[Split], pa.Schema]:
    (draft / _DATA).mkdir()
    edges, schema = np.cumsum(list(shares.values()))[:-1], pa.schema([])
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(contextlib.closing(_SplitWriter(draft, name))) for name in shares]
        for table, root_ids in dataset.tables():
            places = np.searchsorted(edges, list(map(_position, root_ids.to_pylist())), side="right")
            for place, writer in enumerate(writers):
                writer.add(table.filter(places == place))
            schema = table.schema
    if not any(writer.rows for writer in writers):
        raise dataset.nothing_to_write()
    for name, writer in zip(shares, writers, strict=True):
        if not writer.rows:  # `datasets` would not load it
            raise DraftlineError(f"no row falls in the split {name}; change the shares of --split")
    splits = [Split(name, writer.rows, writer.name_shards()) for name, writer in zip(shares, writers, strict=True)]
    return [splits[-1], *splits[:-1]], schema


class _SplitWriter:
    def __init__(self, draft: Path, name: str) -> None:
        self._draft, self._name = draft, name
        self._open = contextlib.ExitStack()
        self._shards: list[Path] = []
        self._parquet: ParquetFile | None = None
        self.rows = 0

    def add(self, table: pa.Table) -> None:
        if not len(table):
            return
        if self._parquet is None or self._parquet.bytes_written >= _SHARD_BYTES:
            self.close()
            self._shards.append(self._draft / _DATA / f"{self._name}-{len(self._shards):05d}")
            self._parquet = self._open.enter_context(ParquetFile(self._open.enter_context(self._shards[-1].open("wb"))))
        self._parquet.add(table)
        self.rows += len(table)

    def close(self) -> None:
        self._open.close()

    def name_shards(self) -> list[str]:
        """Gives each its whole name, now that their number is known. Returns their paths in the dataset."""
        named = [shard.rename(f"{shard}-of-{len(self._shards):05d}.parquet") for shard in self._shards]
        return [f"{_DATA}/{shard.name}" for shard in named]


def _refuse_others_files(target: Location) -> None:
    """Refuses a folder that holds more than an earlier publication, which is replaced, and hidden files."""
    names = [name for name in target.names() if not (name.startswith(".") or TEMPORARY_NAME.fullmatch(name))]
    if names and GENERATED_MARK.encode() not in ((target / CARD).read() or b""):
        raise RefusedError(f"{target} already holds other files ({', '.join(names[:3])}); choose a new or empty folder")


def _copy(draft: Path, target: Location) -> None:
    """Copies the card first. It names every shard, so a copy that is cut off fails to load, and can be run again."""
    for name in fnmatch.filter((target / _DATA).names(), _SHARD_NAMES):
        (target / _DATA / name).remove()
    for path in [draft / CARD, *sorted((draft / _DATA).iterdir())]:
        with path.open("rb") as source, (target / str(path.relative_to(draft))).writing() as file:
            shutil.copyfileobj(source, file)
