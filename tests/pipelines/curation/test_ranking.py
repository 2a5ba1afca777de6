import math
import random
from fractions import Fraction

import pyarrow as pa
import pytest

from draftline.pipelines.curation.ranking import rank_rows
from tests.pipelines.curation.sets import Whole


@pytest.mark.parametrize(("top", "fraction"), [(1, None), (40, None), (10**6, None), (None, 0.1), (None, 1.0)])
def test_ranks_against_sorting(tmp_path, small_blocks, top, fraction):
    rng = random.Random(0)
    names = rng.sample([(f"q{n}", index) for n in range(300) for index in range(3)], 900)
    by, per = rng.choices([None, -math.inf, -1.0, 0.5, 2.0], k=900), rng.choices([None, "a", "b"], [1, 3, 9], k=900)
    ids, indices = zip(*names, strict=True)
    verdicts = Whole(tmp_path, 37, id=ids, index=indices, by=by, per=per).decide(rank_rows, top, fraction)
    expected = [(None, None)] * 900
    for group in set(per):
        rows = [row for row in range(900) if per[row] == group and by[row] is not None]
        quota = top or math.ceil(Fraction(str(fraction)) * len(rows))
        for rank, row in enumerate(sorted(rows, key=lambda row: (-by[row], names[row])), 1):
            expected[row] = (rank, rank <= quota)
    assert [(verdict["rank"], verdict["selected"]) for verdict in verdicts] == expected


@pytest.mark.parametrize(("fraction", "count"), [(0.07, 7), (0.29, 29), (0.075, 8), (1e-30, 1)])
def test_a_fraction_is_rounded_up_exactly(tmp_path, fraction, count):
    verdicts = Whole(tmp_path, 100, by=range(100), per=[True] * 100).decide(rank_rows, None, fraction)
    assert sum(verdict["selected"] for verdict in verdicts) == count


def test_no_row_has_a_value(tmp_path):
    verdicts = Whole(tmp_path, 2, by=pa.nulls(3, pa.int8()), per=[True] * 3).decide(rank_rows, 1, None)
    assert [verdict["rank"] for verdict in verdicts] == [None] * 3
