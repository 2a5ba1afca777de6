"""Expanding `input.paths` into files, and telling whether a file has changed."""

import contextlib
import glob
import hashlib
import itertools
import json
import os
import posixpath
import re
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.configs import InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.input.hub import HubLocation, locate
from draftline.pipelines.store.locations import Location
from draftline.prompts.columns import CONTEXT_COLUMNS, ID_COLUMNS, PROMPT_COLUMNS, fold

_FORMATS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
}
_FAMILIES = {"json": "jsonl", "openai-batch": "jsonl", "tsv": "csv"}
# Beside other data files, a workbook is usually their source and an Arrow file their cache.
_ONLY_WHEN_ALONE = ("xlsx", "arrow")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_HIDDEN = (".", "_", "~$")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.|$)|dataset_(infos?|dict)\.json$", re.IGNORECASE)
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A folder named `prompt=v2` or `decoding=greedy` labels an experiment: it is not its rows' prompt or settings.
_ROLES = (*PROMPT_COLUMNS, *CONTEXT_COLUMNS, *ID_COLUMNS, "decoding", "continuation", "tools", "chat_template_kwargs")
_FOOTER_BYTES = 2**16

Details = dict[str, Any]


@dataclass(frozen=True)
class InputFile:
    location: Location
    name: str
    """The path below the inputs' common parent folder."""
    size: int
    stamp: str
    """Changes whenever the file may have changed."""
    partitions: tuple[tuple[str, str | None], ...] = ()
    """The columns that its folders stand for, as `lang=fr` does."""
    of_candidates: bool = False
    """Whether it is a part of a job's output in which an id has several candidates."""

    def open(self) -> IO[bytes]:
        return self.location.fs.open(self.location.path, "rb")

    def digest(self) -> str:
        """Changes only when the content does."""
        if self.location.on_s3 or isinstance(self.location, HubLocation):
            return self.stamp
        with self.location.explained("read"), open(self.location.path, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(_extension(name))


def find_files(config: InputConfig, output: Location | None) -> tuple[list[InputFile], list[str]]:
    """The files to read, in order, and the names of those skipped as being of another format."""
    if not config.paths:
        raise RefusedError("no input is named; give --input, or input.paths in the settings file")
    found: dict[Location, tuple[str, Details]] = {}
    skipped: list[str] = []
    for given in config.paths:
        root = locate(given)
        with root.explained("read"):
            named, listed = _expand(root)
            chosen = listed if named else _data_files(root, listed, config.format, output, skipped)
        if not chosen:
            formats = "Parquet, JSON Lines, JSON, CSV, TSV, Arrow or Excel"
            raise RefusedError(f"the input {root} holds no {formats} file; check the path")
        for path, details in chosen.items():
            found.setdefault(root.sibling(path), (_below(root, path), details))
    folders = [location.path.split("/")[:-1] for location in found]
    shared = sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
    repeating = _jobs_with_repeated_ids(list(found))
    return [
        InputFile(
            location,
            "/".join(location.path.split("/")[shared:]),
            details["size"],
            _stamp(details),
            _partitions(location.path, max(below.count("/"), location.path.count("/") - shared), config),
            _is_part(location) and posixpath.dirname(location.path) in repeating,
        )
        for location, (below, details) in found.items()
    ], skipped


def _expand(root: Location) -> tuple[bool, dict[str, Details]]:
    """Whether `root` names one file, and the files that it names, holds or matches."""
    try:
        details = root.fs.info(root.path)
    except FileNotFoundError:
        if not glob.has_magic(root.path):
            raise RefusedError(f"the input {root} does not exist; check the path") from None
        matches = root.fs.glob(root.path, detail=True)
    else:
        if details["type"] == "file":
            return True, {root.path: details}
        if details["type"] != "directory":
            raise RefusedError(f"the input {root} is a pipe or a device, which cannot be resumed; save it as a file")
        matches = {root.path: details}
    return False, {
        path: entry for match in sorted(matches) for path, entry in sorted(_walk(root, match, matches[match]))
    }


def _walk(root: Location, path: str, details: Details) -> list[tuple[str, Details]]:
    if root.on_s3 or isinstance(root, HubLocation):
        return list(root.fs.find(path, detail=True).items()) if details["type"] == "directory" else [(path, details)]
    # fsspec would pass over a link to a folder, and a folder that it cannot read.
    tree = os.walk(path, onerror=_raise, followlinks=True) if os.path.isdir(path) else [("", [], [path])]
    paths = [os.path.join(folder, name) for folder, _, names in tree for name in names]
    return [(path, root.fs.info(path)) for path in paths if os.path.isfile(path) or format_by_name(path)]


def _raise(error: OSError) -> None:
    raise error


def _data_files(
    root: Location, listed: dict[str, Details], wanted: str, output: Location | None, skipped: list[str]
) -> dict[str, Details]:
    """Those of a folder's files that hold rows. Adds to `skipped` the others that the user may have meant."""
    paths = [
        path
        for path in listed
        if not (_is_stray(_below(root, path)) or (output is not None and path.startswith(f"{output.path}/")))
    ]
    shards: list[str] = []
    for state in [path for path in paths if path.endswith("/state.json")]:
        if own := _saved_shards(root.sibling(state), listed):
            shards += own
            folder = posixpath.dirname(state)
            paths = [path for path in paths if posixpath.dirname(path) != folder or path in own]
    usable = {path for path in paths if _has_format(path, wanted)}
    usable = {path for path in usable if format_by_name(path) not in _ONLY_WHEN_ALONE or path in shards} or usable
    skipped += [_below(root, path) for path in paths if path not in usable]
    return {path: listed[path] for path in paths if path in usable}


def _saved_shards(state: Location, listed: dict[str, Details]) -> list[str]:
    """The files of a `save_to_disk` folder. Any other there is a cache, or is left from an earlier save."""
    folder = posixpath.dirname(state.path)
    if f"{folder}/dataset_info.json" not in listed:
        return []
    try:
        shards = [f"{folder}/{entry['filename']}" for entry in json.loads(state.read() or b"")["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    if missing := [shard for shard in shards if shard not in listed]:
        raise RefusedError(f"{state} lists {posixpath.basename(missing[0])}, which is missing; save the dataset again")
    return shards


def _jobs_with_repeated_ids(locations: list[Location]) -> set[str]:
    """The job folders among these files' own that have more candidates than rows, going by their parts' footers."""
    repeating = set()
    for location in filter(_is_part, locations):
        if (folder := posixpath.dirname(location.path)) not in repeating:
            tail = location.read(-_FOOTER_BYTES) or b""
            if int.from_bytes(tail[-8:-4], "little") + 8 > len(tail):  # the footer's length
                tail = location.read() or b""
            # A file that is not ours is left alone, and a damaged one is refused when it is read.
            with contextlib.suppress(pa.ArrowException, OSError, ValueError, LookupError, TypeError):
                footer = pq.read_metadata(pa.BufferReader(tail))
                if footer.num_rows > json.loads(footer.metadata[b"draftline"])["totals"]["rows"]:
                    repeating.add(folder)
    return repeating


def _is_part(location: Location) -> bool:
    return bool(re.search(r"/part-\d{6,}\.parquet$", location.path))


def _partitions(path: str, levels: int, config: InputConfig) -> tuple[tuple[str, str | None], ...]:
    """From the `levels` folders that are inside the input, and from such folders right above those."""
    matches = [_PARTITION.fullmatch(folder) for folder in reversed(path.split("/")[:-1])]
    inside = matches[: max(levels, len(list(itertools.takewhile(bool, matches))))]
    values = {unquote(match[1]): unquote(match[2]) for match in reversed(inside) if match}
    return tuple(
        (key, None if value == _NULL_PARTITION else value)
        for key, value in values.items()
        if fold(key) not in _ROLES or key in (config.prompt_column, config.id_column, config.context_column)
    )


def _below(root: Location, path: str) -> str:
    """`path` below the folder that `root` names, or that its pattern starts in."""
    is_inside = f"{path}/".startswith(f"{root.path}/")
    fixed = root.path if is_inside else re.split(r"[*?\[]", root.path)[0].rpartition("/")[0]
    return path[len(fixed) :].lstrip("/")


def _is_stray(below: str) -> bool:
    parts = below.split("/")
    return not parts[-1] or any(part.startswith(_HIDDEN) for part in parts) or bool(_NOT_DATA.match(parts[-1]))


def _has_format(name: str, wanted: str) -> bool:
    named = format_by_name(name)
    if wanted == "auto":
        return named is not None
    if named is None:
        return _extension(name) in ("", ".txt")
    return _FAMILIES.get(named, named) == _FAMILIES.get(wanted, wanted)


def _extension(name: str) -> str:
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]


def _stamp(details: Details) -> str:
    if "ETag" in details:
        return "etag:" + details["ETag"].strip('"')
    if "blob_id" in details:
        return f"git:{details['blob_id']}"
    status = os.stat(details["name"])
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
