"""Expanding `input.paths` into files, and telling whether a file has changed."""

import glob
import hashlib
import itertools
import json
import os
import posixpath
import re
from dataclasses import dataclass
from functools import partial
from typing import IO, Any
from urllib.parse import unquote

from draftline.configs import InputConfig
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.hub import locate
from draftline.pipelines.input.job_results import find_parts
from draftline.pipelines.store.folder import MANIFEST
from draftline.pipelines.store.locations import Location
from draftline.prompts import columns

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
_ROLES = (
    *(*columns.PROMPT_COLUMNS, *columns.CONTEXT_COLUMNS, *columns.SYSTEM_COLUMNS, *columns.HISTORY_COLUMNS),
    *(*columns.IMAGE_COLUMNS, *columns.ID_COLUMNS, "decoding", "continuation", "tools", "chat_template_kwargs"),
)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])")
_SUBFOLDERS_ARE = {"dataset_dict.json": "splits", MANIFEST: "steps"}
_READ_AHEAD_BYTES = 8 * 2**20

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
    is_part: bool = False
    """Whether it is a part of a job's output."""
    of_candidates: bool = False
    """Whether it is a part of a job's output in which an id has several candidates."""

    def open(self, *, read_ahead: bool = True) -> IO[bytes]:
        """Without `read_ahead`, only the bytes asked for are fetched from S3 or the hub."""
        location = self.location
        if not location.is_remote:
            return open(location.path, "rb")
        options = {"block_size": _READ_AHEAD_BYTES, "cache_type": "readahead" if read_ahead else "none"}
        stream = location.attempt("read", location.fs.open, location.path, "rb", **options)
        # From here on, s3fs holds each request to this version. A hub file's commit cannot change.
        if location.on_s3 and _stamp(stream.details) != self.stamp:
            raise DraftlineError(f"the input file {location} has changed under the job; restore it, or start again")
        stream.read = partial(location.attempt, "read", stream.read)
        return stream

    def prompt_candidates(self, config: InputConfig) -> tuple[str, ...]:
        return ("content",) if self.is_part and not config.prompt_column else columns.prompt_candidates(config)

    def digest(self) -> str:
        """Changes only when the content does."""
        if self.location.is_remote:
            return self.stamp
        with self.location.explained("read"), open(self.location.path, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(_extension(name))


def find_files(config: InputConfig, output: Location | None) -> tuple[list[InputFile], list[str]]:
    """The files to read, in order, and the names of those skipped as being of another format."""
    if not config.paths:
        raise RefusedError("no input is named; give --input, or input.paths or input.seeds in the settings file")
    found: dict[Location, tuple[str, Details]] = {}
    skipped: list[str] = []
    for given in config.paths:
        root = locate(given)
        named, listed = root.attempt("read", _expand, root)
        chosen = listed if named else _data_files(root, listed, config.format, output, skipped)
        if not chosen:
            formats = "Parquet, JSON Lines, JSON, CSV, TSV, Arrow or Excel"
            raise RefusedError(f"the input {root} holds no {formats} file; check the path")
        _refuse_mixture(root, chosen, listed)
        for path, details in chosen.items():
            found.setdefault(root.sibling(path), (_below(root, path), details))
    folders = [location.path.split("/")[:-1] for location in found]
    shared = sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
    parts = find_parts(found)
    return [
        InputFile(
            location,
            "/".join(location.path.split("/")[shared:]),
            details["size"],
            _stamp(details),
            _partitions(location.path, max(below.count("/"), location.path.count("/") - shared), config),
            location in parts,
            parts.get(location, False),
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
    if root.is_remote:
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


def _refuse_mixture(root: Location, chosen: dict[str, Details], listed: dict[str, Details]) -> None:
    """Refuses a folder or glob with several splits of a dataset, or steps of a recipe. It is rarely meant whole."""
    found = {"splits": {" ".join(sorted(set(_SPLIT.findall(_below(root, path).lower())))) for path in chosen} - {""}}
    folders = [posixpath.split(folder) for folder in set(map(posixpath.dirname, chosen))]
    for marker, kind in _SUBFOLDERS_ARE.items():
        if names := {name for above, name in folders if f"{above}/{marker}" in listed}:
            found[kind] = names
    for kind, names in reversed(found.items()):
        if len(names) > 1:
            raise RefusedError(
                f"the input {root} holds several {kind} ({', '.join(sorted(names))}); in input.paths, name the "
                "folder or files of one, or list each that you want",
                "input.paths",
            )


def _partitions(path: str, levels: int, config: InputConfig) -> tuple[tuple[str, str | None], ...]:
    """From the `levels` folders that are inside the input, and from such folders right above those."""
    matches = [_PARTITION.fullmatch(folder) for folder in reversed(path.split("/")[:-1])]
    inside = matches[: max(levels, len(list(itertools.takewhile(bool, matches))))]
    values = {unquote(match[1]): unquote(match[2]) for match in reversed(inside) if match}
    named = (config.prompt_column, config.id_column, config.context_column, config.system_column)
    return tuple(
        (key, None if value == _NULL_PARTITION else value)
        for key, value in values.items()
        if columns.fold(key) not in _ROLES or key in named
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
