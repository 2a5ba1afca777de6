"""Which of a step's rows an export takes, and a count of those that it leaves out."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import RefusedError
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.store.manifest import Manifest

# For each kind that drops rows by itself: its `drop_reason`, and the columns that show its verdict.
_VERDICTS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "dedup": ("duplicate", ("duplicate_of", "duplicate_of_index", "similarity")),
    "decontaminate": ("contaminated", ("contaminated_by", "contaminated_text", "overlap")),
    "select": ("not_selected", ("rank",)),
    "explode": ("no_items", ()),
}


class Selection:
    def __init__(self, manifest: Manifest, scope: Scope, where: str | None) -> None:
        self._manifest = manifest
        self.left_out: Counter[str] = Counter()
        """By a phrase that follows the count."""
        self._where = None if where is None else RowValue(scope, "--where", where)
        if self._where and self._where.type != pa.bool_():
            raise RefusedError(f"--where must be true or false, but it gives {self._where.type}; add a comparison")
        # `--where` stands in for `keep`, so contaminated rows stay out, unless it speaks of that verdict itself.
        self._still_dropped, columns = _VERDICTS.get(manifest.kind, (None, ()))
        if self._where and {"kept", "drop_reason", *columns} & set(self._where.columns_used):
            self._still_dropped = None

    def of(self, part: pa.Table) -> pa.Table:
        part = self._keep(part, part["error_code"].is_null(), "error row(s)")
        if self._where is None:
            for each in pc.value_counts(part["drop_reason"].filter(pc.invert(part["kept"]))).to_pylist():
                verb = "failed" if is_condition(self._manifest, each["values"]) else "were dropped as"
                self.left_out[f"row(s) that {verb} {each['values']}"] += each["counts"]
            return part.filter(part["kept"])
        if self._still_dropped:
            others = pc.not_equal(part["drop_reason"], self._still_dropped).fill_null(True)
            part = self._keep(part, others, f"row(s) that were dropped as {self._still_dropped}")
        return self._keep(part, self._where.of(part).fill_null(False), "row(s) for which --where is not true")

    def _keep(self, part: pa.Table, wanted: pa.ChunkedArray, others: str) -> pa.Table:
        kept = part.filter(wanted)
        self.left_out[others] += len(part) - len(kept)
        return kept


def is_condition(manifest: Manifest, drop_reason: str) -> bool:
    """Whether a reason is a condition of the step's `keep` that the row failed, and not a code such as `duplicate`."""
    keep = manifest.step.keep if manifest.step else None
    return keep is not None and (not drop_reason.isidentifier() or drop_reason in ("keep", *re.findall(r"\w+", keep)))
