"""Digests that name the contents of a local checkpoint or adapter."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from draftline.errors import RefusedError
from draftline.models.file_cache import remembered

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 4096
_SMALL_BYTES = 2**20  # quicker to hash than to look up
_SLOW_BYTES = 2**30
_FILES_AT_ONCE = 8


def files_digest(paths: Sequence[Path]) -> str:
    """A digest of the files' names and every byte in them. A large file is read only if it is new or has changed."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        for path, own in zip(paths, pool.map(_file_digest, paths), strict=True):
            digest.update(path.name.encode() + bytes.fromhex(own))
    return digest.hexdigest()[:32]


def sampled_weights_digest(paths: Iterable[Path]) -> str:
    """A digest of every tensor's name, shape and first bytes: quick, and the same however the weights are sharded."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size)
            try:
                header = json.loads(file.read(size))
            except ValueError:
                raise RefusedError(f"{path} is not a safetensors file; download it again") from None
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                file.seek(8 + size + start)
                sample = file.read(min(end - start, _SAMPLE_BYTES))
                digests.append(hashlib.sha256(f"{name}{entry['shape']}".encode() + sample).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _file_digest(path: Path) -> str:
    try:
        size = path.stat().st_size
        read = partial(_hash_whole, path, size)
        return read() if size < _SMALL_BYTES else remembered("sha256", [path], read)
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None


def _hash_whole(path: Path, size: int) -> str:
    if size >= _SLOW_BYTES:
        logger.info("reading %s (%.1f GB) once, to identify the model", path, size / 1e9)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
