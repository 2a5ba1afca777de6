"""Files on a local disk or on S3, written whole or not at all."""

import contextlib
import errno
import os
import re
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.store import s3

TEMPORARY_NAME = re.compile(r"_[0-9a-f]{32}\.tmp")
_WRITE_ATTEMPTS = 3
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PARALLEL_DELETES = 16


class StorageError(DraftlineError):
    """A disk or S3 did not do what was asked."""


class DiskFullError(StorageError):
    pass


@contextlib.contextmanager
def storage_refusals() -> Iterator[None]:
    """Before any generation, storage that cannot be used is a refusal. A full disk stays a failure."""
    try:
        yield
    except DiskFullError:
        raise
    except StorageError as error:
        raise RefusedError(str(error)) from None


@dataclass(frozen=True)
class Location:
    """A file or folder. It holds no credentials: each process finds its own in the usual AWS places."""

    path: str
    """Absolute, or `bucket/key`."""
    on_s3: bool = False
    endpoint: str | None = None

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> "Location":
        scheme, separator, rest = os.fspath(given).partition("://")
        if not separator or scheme == "file":
            return cls(os.path.abspath(os.path.expanduser(rest or scheme)))
        if scheme.lower() not in ("s3", "s3a"):
            raise RefusedError(f"{scheme}:// paths are not supported; use a local path or s3://")
        if re.match(r"[^/]*[:@]", rest):
            raise RefusedError("an s3:// path cannot hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if not rest.strip("/"):
            raise RefusedError("an s3:// path needs a bucket")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return cls(rest.strip("/"), True, endpoint)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A location that arrives from a driver has been used there."""
        vars(self).update(state)
        if self.on_s3:
            s3.assume_reachable(self.endpoint)

    def __str__(self) -> str:
        return f"s3://{self.path}" if self.on_s3 else self.path

    def __truediv__(self, name: str) -> "Location":
        return self.sibling(f"{self.path.rstrip('/')}/{name}")

    def sibling(self, path: str) -> "Location":
        """Another path on the same file system."""
        return Location(path, self.on_s3, self.endpoint)

    @property
    def fs(self) -> Any:
        return s3.filesystem(self.endpoint) if self.on_s3 else fsspec.filesystem("file")

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn what the file system raises into a `StorageError`."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "aio"))):
                raise
            if getattr(error, "errno", None) in _DISK_FULL:
                remedy = "free some space and run the same command again"
                raise DiskFullError(f"cannot {action} {self}: the disk is full (no space left); {remedy}") from None
            raise StorageError(f"cannot {action} {self}: {self._cause(error)}") from None

    def names(self) -> list[str]:
        """What a folder holds; nothing if it does not exist."""
        with self.explained("list"):
            try:
                paths = self.fs.ls(self.path, detail=False) if self.on_s3 else os.listdir(self.path)
            except FileNotFoundError:
                return []
        return sorted(name for path in paths if (name := path.rpartition("/")[2]))

    def exists(self) -> bool:
        with self.explained("read"):
            return bool(self.fs.exists(self.path))

    def read(self, start: int | None = None) -> bytes | None:
        """The file's bytes, or None if it does not exist. A negative `start` counts from the end."""
        with self.explained("read"):
            try:
                return bytes(self.fs.cat_file(self.path, start=start))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def write(self, data: bytes, *, replace: bool = True) -> bool:
        """Publish `data` atomically. Without `replace`, returns False if another writer was first."""
        with self.explained("write"):
            try:
                for attempt in range(0 if self.on_s3 else _WRITE_ATTEMPTS - 1):  # the S3 client has its own retries
                    try:
                        return self._write(data, replace)
                    except OSError as error:
                        if isinstance(error, FileExistsError | PermissionError) or error.errno in _DISK_FULL:
                            raise
                        time.sleep(0.2 * 4**attempt)
                return self._write(data, replace)
            except FileExistsError:
                if replace or not self.exists():
                    raise
                return False

    @contextlib.contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """A stream for a file too large for memory. It appears only if the block ends well."""
        with self.explained("write"):
            if not self.on_s3:
                with _local_draft(Path(self.path), replace=True) as file:
                    yield file
                return
            file = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with file:
                    yield file
            except BaseException:
                file.discard()
                raise
            file.commit()

    def remove(self) -> None:
        """Delete a file, or a folder with all it holds."""
        with self.explained("delete"), contextlib.suppress(FileNotFoundError):
            fs = self.fs
            if not self.on_s3:
                fs.rm(self.path, recursive=True)
                return
            # s3fs's `rm` reads `run[1]` as a pattern, and uses a bulk delete that Google Cloud Storage lacks.
            with ThreadPoolExecutor(_PARALLEL_DELETES) as threads:
                list(threads.map(fs.rm_file, fs.find(self.path)))

    def remove_if_empty(self) -> None:
        if not self.on_s3:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def _write(self, data: bytes, replace: bool) -> bool:
        if self.on_s3 and replace:
            self.fs.pipe_file(self.path, data)
        elif self.on_s3:
            s3.create(self.fs, self.path, data)
        else:
            with _local_draft(Path(self.path), replace) as file:
                file.write(data)
        return True

    def _cause(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if not self.on_s3:
            return cause
        if isinstance(error, PermissionError):
            cause = f"access denied ({cause})"
        cause = re.sub(r"://[^/\s]*@", "://", cause)
        return f"{cause}; check the bucket, the AWS credentials and AWS_ENDPOINT_URL"


@contextlib.contextmanager
def _local_draft(target: Path, replace: bool) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"_{uuid.uuid4().hex}.tmp")  # Parquet readers skip names that start with _
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(target)
        else:
            _link_new(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _link_new(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError:
        if target.exists():
            raise FileExistsError(errno.EEXIST, "it already exists") from None
        draft.replace(target)  # some mounts have no hard links
