"""Another job's output as input: the candidates that it kept, with their `content` as the prompt."""

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draftline.pipelines.input.plan import Plan
from draftline.pipelines.store.folder import MANIFEST
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.parts import FOOTER_BYTES
from draftline.pipelines.store.rows import is_unfinished


def find_parts(locations: Iterable[Location]) -> dict[Location, bool]:
    """Those that are a job's parts, each with whether any row of that job has several candidates."""
    folders = defaultdict(list)
    for location in locations:
        if re.search(r"/part-\d{6,}\.parquet$", location.path):
            folders[posixpath.dirname(location.path)].append(location)
    found: dict[Location, bool] = {}
    for parts in folders.values():
        if _greatest_index(parts[0]) is not None:
            found |= dict.fromkeys(parts, any(map(_greatest_index, parts)))
    return found


def unfinished_jobs(parts: Iterable[Location]) -> Iterator[str]:
    """A warning for each job that has yet to write some of its parts."""
    for folder in dict.fromkeys(part.sibling(posixpath.dirname(part.path)) for part in parts):
        with contextlib.suppress(ValueError, KeyError):  # the parts were copied without their manifest
            plan = Plan.model_validate(json.loads((folder / MANIFEST).read() or b"")["plan"])
            if missing := {unit.part_name for unit in plan.units()} - set(folder.names()):
                yield f"the job in {folder} is unfinished, so the rows of {len(missing):,} of its parts are not read"


def is_kept(batch: pa.RecordBatch) -> pa.Array:
    """Which rows to read: those that a step kept, or a plain job's finished candidates."""
    if "kept" in batch.schema.names:
        return batch["kept"].fill_null(False)
    return pc.and_not(batch["error_code"].is_null(), is_unfinished(batch["finish_reason"]))


def with_content(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Adds `content` to a part of format 1, which stored only `text`, with any reasoning at its start."""
    if "content" in batch.schema.names:
        return batch
    return batch.append_column("content", pc.replace_substring_regex(batch["text"], r"(?s)^.*</think>\s*", ""))


def _greatest_index(part: Location) -> int | None:
    """From the part's footer. None for a file that is not ours, or is damaged and will be refused when it is read."""
    tail = part.read(-FOOTER_BYTES) or b""
    if int.from_bytes(tail[-8:-4], "little") + 8 > len(tail):  # the footer's length
        tail = part.read() or b""
    with contextlib.suppress(pa.ArrowException, OSError, ValueError, TypeError):
        footer = pq.read_metadata(pa.BufferReader(tail))
        if b"draftline" in footer.metadata:
            index = [column.path for column in footer.schema].index("index")
            groups = map(footer.row_group, range(footer.num_row_groups))
            return max((group.column(index).statistics.max for group in groups if group.num_rows), default=0)
    return None
