"""Expanding `input.paths` into files, and telling whether a file has changed."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from draftline.configs import InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.input.hub import locate
from draftline.pipelines.storage import Location

_FORMATS = {
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
_FAMILIES = {"json": "jsonl", "openai-batch": "jsonl", "tsv": "csv"}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_HIDDEN = (".", "_", "~$")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.|$)|dataset_infos?\.json$", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    location: Location
    name: str
    """The path below the inputs' common parent folder."""
    size: int
    stamp: str
    """Changes whenever the file may have changed."""

    def digest(self) -> str:
        """Changes only when the content does."""
        if self.location.on_s3:
            return self.stamp
        with self.location.explained("read"), open(self.location.path, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(_extension(name))


def find_files(config: InputConfig, output: Location | None) -> tuple[list[InputFile], list[str]]:
    """The files to read, in order, and the names of those skipped as being of no known format."""
    if not config.paths:
        raise RefusedError("no input is named; give --input, or input.paths in the settings file")
    found: dict[Location, dict[str, Any]] = {}
    skipped: list[str] = []
    for given in config.paths:
        root = locate(given)
        matched = False
        with root.explained("read"):
            for path, below, details in _expand(root):
                own_output = output is not None and path.startswith(f"{output.path}/")
                if below is not None and (own_output or _is_stray(below)):
                    continue
                if below is None or _has_format(below, config.format):
                    found.setdefault(root.sibling(path), details)
                    matched = True
                else:
                    skipped.append(below)
        if not matched:
            raise RefusedError(f"the input {root} holds no Parquet, JSON Lines, JSON, CSV or TSV file; check the path")
    folders = [location.path.split("/")[:-1] for location in found]
    shared = sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
    return [
        InputFile(location, "/".join(location.path.split("/")[shared:]), details["size"], _stamp(details))
        for location, details in found.items()
    ], skipped


def _expand(root: Location) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Each file's path, its path below `root` (None if the user named the file itself) and its details."""
    fs = root.fs
    try:
        details = fs.info(root.path)
    except FileNotFoundError:
        if not glob.has_magic(root.path):
            raise RefusedError(f"the input {root} does not exist; check the path") from None
        fixed = re.split(r"[*?\[]", root.path)[0].rpartition("/")[0]
        matches = fs.glob(root.path, detail=True)
    else:
        if details["type"] == "file":
            yield root.path, None, details
            return
        if details["type"] != "directory":
            raise RefusedError(f"the input {root} is a pipe or a device, which cannot be resumed; save it as a file")
        fixed, matches = root.path, {root.path: details}
    for match, details in sorted(matches.items()):
        for path, entry in _walk(root, match, details):
            yield path, path[len(fixed) :].lstrip("/"), entry


def _walk(root: Location, path: str, details: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    if root.on_s3:
        files = root.fs.find(path, detail=True) if details["type"] == "directory" else {path: details}
        return sorted(files.items())
    tree = os.walk(path, onerror=_raise, followlinks=True) if os.path.isdir(path) else [("", [], [path])]
    paths = sorted(os.path.join(folder, name) for folder, _, names in tree for name in names)
    return [(path, root.fs.info(path)) for path in paths if os.path.isfile(path) or format_by_name(path)]


def _raise(error: OSError) -> None:
    raise error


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


def _stamp(details: dict[str, Any]) -> str:
    if "ETag" in details:
        return "etag:" + details["ETag"].strip('"')
    status = os.stat(details["name"])
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
