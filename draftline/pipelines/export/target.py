"""What a command reads, and where it writes, which must never be a place that the job needs."""

import contextlib
import fnmatch
import hashlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import Manifest

STANDARD_OUTPUT = "-"
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def open_step(output: str, step: str | None) -> tuple[JobOutput, OutputFolder]:
    """The job, and the folder of `step`, or else of the step that `output` names, or else of the last."""
    whole, named = JobOutput.open(output)
    return whole, (named or whole.folders[-1]) if step is None else whole.step(step)


def refuse_target(to: str, output: JobOutput) -> None:
    """Refuses a file that cannot be written without harm."""
    if to == STANDARD_OUTPUT:
        return
    target = Location.parse(to)
    refuse_jobs_places(target, output)
    if not target.on_s3 and os.path.isdir(target.path):
        raise RefusedError(f"{target} is a folder; name a file")
    if not target.on_s3 and os.path.isfile(target.path) and _holds_input(target, output.folders[0].manifest):
        raise RefusedError(f"{target} holds the job's input; export elsewhere")


def refuse_jobs_places(target: Location, output: JobOutput) -> None:
    """Refuses a file or folder that lies in the job's output or input."""
    names = _spellings(target)
    if _is_within(names, output.location):
        raise RefusedError(f"{target} is inside the job's folder, which must hold only parts; export elsewhere")
    for given in output.folders[0].manifest.input.paths:
        if given.startswith("hf://"):
            continue
        source = Location.parse(given)
        if names & _spellings(source):
            raise RefusedError(f"{target} is the job's input; export elsewhere")
        if _is_within(names, source) or any(_matches(name, given) for name in names):
            raise RefusedError(f"{target} is inside the job's input {given}, so it would be read too; export elsewhere")


@contextlib.contextmanager
def writing(to: str) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all. A link, a pipe or a device is written through, and stays what it is."""
    if to == STANDARD_OUTPUT:
        with _standard_output() as stream:
            yield stream
        return
    target = Location.parse(to)
    is_special = os.path.exists(target.path) and not os.path.isfile(target.path)
    if not target.on_s3 and (is_special or target.path.startswith(_DESCRIPTORS)):
        with target.explained("write"), open(target.path, "ab") as stream:
            yield stream
        return
    with (target if target.on_s3 else target.sibling(os.path.realpath(target.path))).writing() as file:
        yield file


@contextlib.contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does, and the command line ends quietly
        raise
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would flush it again at exit, and print that failure too
        raise DraftlineError(f"cannot write to standard output: {error.strerror}") from None


def _spellings(location: Location) -> set[str]:
    """As named, and with links followed."""
    return {str(location)} if location.on_s3 else {location.path, os.path.realpath(location.path)}


def _is_within(names: set[str], folder: Location) -> bool:
    return any(f"{name}/".startswith(f"{above.rstrip('/')}/") for name in names for above in _spellings(folder))


def _matches(name: str, pattern: str) -> bool:
    """Whether the glob matches the file or a folder above it. Only `**` crosses folders."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    parts, patterns = name.split("/"), pattern.split("/")
    return len(parts) >= len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))


def _holds_input(target: Location, manifest: Manifest) -> bool:
    """Whether the file has an input file's content. The input may have moved, or be linked from its folder."""
    digests = {file.digest for file in manifest.plan.files if file.rows and file.size == os.path.getsize(target.path)}
    if not digests:
        return False
    with target.explained("read"), open(target.path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" in digests
