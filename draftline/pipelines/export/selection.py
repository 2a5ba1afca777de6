"""Which of a step's rows an export takes, and a count of those that it leaves out."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import RefusedError
from draftline.pipelines.export.options import ExportOptions
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.steps.kinds import kind_named
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.store.rows import is_unfinished

CUT_OFF = "reply(ies) that were cut off"


class Selection:
    def __init__(self, manifest: Manifest, scope: Scope, options: ExportOptions) -> None:
        self._manifest, where = manifest, options.where
        # A plain job keeps replies that were cut off, and in a table nothing would tell them from whole ones.
        self._drops_cut_off = options.format == "table" and not manifest.step
        self.left_out: Counter[str] = Counter()
        """By a phrase that follows the count."""
        self._where = None if where is None else RowValue(scope, "--where", where)
        if self._where and self._where.type != pa.bool_():
            raise RefusedError(f"--where must be true or false, but it gives {self._where.type}; add a comparison")
        # `--where` stands in for `keep`, so contaminated rows stay out, unless it speaks of that verdict itself.
        kind = kind_named(manifest.kind)
        self._still_dropped = kind.drop_reason
        if self._where and {"kept", "drop_reason", *kind.verdict_columns} & set(self._where.columns_used):
            self._still_dropped = None

    def of(self, part: pa.Table) -> pa.Table:
        part = self._keep(part, part["error_code"].is_null(), "error row(s)")
        if self._where is None and self._drops_cut_off:
            return self._keep(part, pc.invert(is_unfinished(part["finish_reason"])), CUT_OFF)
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
