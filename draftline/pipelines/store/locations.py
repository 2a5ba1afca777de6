"""Files on a local disk or on S3, written whole or not at all."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import fsspec
import tenacity

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.store import s3
from draftline.pipelines.store.outages import Service

TEMPORARY_NAME = re.compile(r"_[0-9a-f]{32}\.tmp")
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
            s3.service(self.endpoint).has_answered = True

    def __str__(self) -> str:
        return f"s3://{self.path}" if self.on_s3 else self.path

    def __truediv__(self, name: str) -> "Location":
        return self.sibling(f"{self.path.rstrip('/')}/{name}")

    def sibling(self, path: str) -> "Location":
        """Another path on the same file system."""
        return type(self)(path, self.on_s3, self.endpoint)

    @property
    def service(self) -> Service | None:
        return s3.service(self.endpoint) if self.on_s3 else None

    @property
    def is_remote(self) -> bool:
        return self.service is not None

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

    def attempt(self, action: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function that uses this location, waits out any outage, and raises `StorageError` for the rest."""
        with self.explained(action):
            return self.service.call(function, *args, **kwargs) if self.service else function(*args, **kwargs)

    def names(self) -> list[str]:
        """What a folder holds; nothing if it does not exist."""
        list_folder = partial(self.fs.ls, detail=False) if self.on_s3 else os.listdir
        paths = self.attempt("list", _unless_missing, list_folder, self.path)
        return sorted(name for path in paths or () if (name := path.rpartition("/")[2]))

    def exists(self) -> bool:
        return bool(self.attempt("read", self.fs.exists, self.path))

    def read(self, start: int | None = None) -> bytes | None:
        """The file's bytes, or None if it does not exist. A negative `start` counts from the end."""
        return self.attempt("read", _unless_missing, self.fs.cat_file, self.path, start=start)

    def write(self, data: bytes, *, replace: bool = True) -> bool:
        """Publish `data` atomically. Without `replace`, returns False if another writer was first."""
        return self.attempt("write", self._write, data, replace)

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
        self.attempt("delete", _unless_missing, self._remove)

    def remove_if_empty(self) -> None:
        if not self.on_s3:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def _write(self, data: bytes, replace: bool) -> bool:
        try:
            if not self.on_s3:
                _write_local(Path(self.path), data, replace)
            elif replace:
                self.fs.pipe_file(self.path, data)
            else:
                s3.create(self.fs, self.path, data)
        except FileExistsError:
            if replace or not self.exists():
                raise
            return False
        return True

    def _remove(self) -> None:
        if not self.on_s3:
            self.fs.rm(self.path, recursive=True)
            return
        # s3fs's `rm` reads `run[1]` as a pattern, and uses a bulk delete that Google Cloud Storage lacks.
        with ThreadPoolExecutor(_PARALLEL_DELETES) as threads:
            list(threads.map(self.fs.rm_file, self.fs.find(self.path)))

    def _cause(self, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if not self.on_s3:
            return cause
        if type(error).__name__ == "FileExpired":  # s3fs's word for an object with a new ETag
            return "it has changed under the job; restore it, or start again"
        if isinstance(error, PermissionError):
            cause = f"access denied ({cause})"
        cause = re.sub(r"://[^/\s]*@", "://", cause)
        return f"{cause}; check the bucket, the AWS credentials and AWS_ENDPOINT_URL"


def _unless_missing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_passing_fault(error: BaseException) -> bool:
    """Such as a network mount's stale handle."""
    lasting = FileExistsError | PermissionError | NotADirectoryError
    return isinstance(error, OSError) and not isinstance(error, lasting) and error.errno not in _DISK_FULL


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_passing_fault),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(0.2, exp_base=4),
    reraise=True,
)
def _write_local(target: Path, data: bytes, replace: bool) -> None:
    with _local_draft(target, replace) as file:
        file.write(data)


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
