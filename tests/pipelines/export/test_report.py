"""The report's page, read as a browser would parse it, against figures worked out from the stored rows."""

import json
import random
import re
import statistics
from collections import Counter
from fractions import Fraction
from html.parser import HTMLParser
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.export.histogram import histogram
from draftline.pipelines.export.report import write_page
from tests.pipelines.export.support import JUDGE, SOLVE, conversation, exported, questions

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Page(HTMLParser):
    def __init__(self, output, folder, **options):
        super().__init__()
        write_page(str(output), str(folder / "page.html"), **options)
        self.tags, self.attributes, self._pieces = Counter(), [], []
        self.feed((folder / "page.html").read_text())
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self._pieces.append(data)

    def between(self, start, end):
        return self.text.partition(start)[2].partition(end)[0]


def test_the_page_has_the_funnel_pass_rates_groups_and_the_users_ranking(inline):
    inline.write("a.jsonl", [*questions(30), {"id": "bad", "question": ""}])
    inline.run(steps=[SOLVE | {"keep": "finish_reason = 'stop' AND digit < 5"}, JUDGE], output__rows_per_part=7)
    rows, judged = inline.rows("solve")[:-1], [row for row in inline.rows("judge") if row["kept"]]
    page = Page(inline.output, inline.folder, by="-solve.digit", group="input.level")

    funnel, kept = page.between("Funnel", "The dataset"), sum(row["kept"] for row in rows)
    cut_off = sum(row["finish_reason"] == "length" for row in rows)
    assert f"solve generate 121 {kept} {100 * kept / 121:.1f}%" in funnel
    for reason in (
        f"{cut_off} failed finish_reason = 'stop'",
        f"{120 - kept - cut_off} failed digit < 5",
        "1 invalid_row",
    ):
        assert reason in funnel
    assert f"judge generate {2 * kept} {kept} 50.0%" in funnel

    ranked = sorted(judged, key=lambda row: row["input"]["solve"]["digit"])
    highest = page.between("The dataset", "and with the lowest")
    assert re.findall(r"(\S+), index 0", highest) == [row["id"] for row in ranked[:3]]
    assert f"user {ranked[0]['input']['question']} assistant {ranked[0]['input']['solve']['text']}" in highest

    passed = Counter(sum(row["kept"] for row in rows[start : start + 4]) for start in range(0, 120, 4))
    rates = "0% {} > 0 to 25% {} > 25 to 50% {} > 50 to 75% {} > 75 to < 100% 0 100% {}".format(
        *(passed[n] for n in range(5))
    )
    assert rates in page.text
    for level in ("easy", "hard"):
        own = [row for row in rows if row["input"]["level"] == level]
        count, tokens = sum(row["kept"] for row in own), statistics.mean(len(row["token_ids"]) for row in own)
        assert f"{level} 60 {count} {100 * count / 60:.1f}% {tokens:.6g}" in page.text
    assert f"{120 - len({row['text'] for row in rows})} repeat an earlier text" in page.text
    assert "invalid_row: 1 row(s) bad" in page.text

    assert "highest" not in Page(inline.output, inline.folder).text
    with pytest.raises(RefusedError, match=r"--by: .*nothing"):
        write_page(str(inline.output), by="nothing")


def test_duplicates_and_contamination_stand_beside_what_they_match(inline):
    texts = [" ".join(f"{letter}{n}" for n in range(40)) for letter in "abc"]
    records = [texts[0], texts[1], texts[2] + " in short", texts[0] + " again"]
    inline.write("a.jsonl", [{"id": f"q{n}", "question": text} for n, text in enumerate(records)])
    (inline.folder / "test.jsonl").write_text(json.dumps({"question": texts[2]}))
    clean = {"name": "clean", "kind": "decontaminate", "against": str(inline.folder / "test.jsonl")}
    inline.run(steps=[{"name": "once", "kind": "dedup"}, clean], output__rows_per_part=2)
    page = Page(inline.output, inline.folder)
    assert re.search(
        f"q3, index 0 .* {records[3]} q0, index 0 {records[0]} clean", page.between("Duplicates", "Contam")
    )
    assert re.search(f"q2, index 0 .* {records[2]} test.jsonl:1 {texts[2]}$", page.text)


def test_text_stays_text_and_extreme_values_get_a_page(inline):
    markup = "</pre><script>alert(1)</script><img src=x> {{ 7 * 7 }}"
    values = [1.7e308, -1.7e308, 1.7e308, 5e-324, float("inf"), float("nan")]
    table = {"id": [f'">{markup}{n}' for n in range(6)], "question": [markup] * 6, "value": values}
    pq.write_table(
        pa.table(table | {"when": pa.array([253402300800] * 6, pa.timestamp("s"))}), inline.input / "a.parquet"
    )
    columns = {"huge": "input.value", "day": "input.when", "said": "input.question"}
    inline.run(steps=[{"name": "values", "kind": "compute", "columns": columns}])
    for group in ("day", "said"):
        page = Page(inline.output, inline.folder, by="huge", group=group)
        assert (page.tags["script"], page.tags["img"]) == (0, 0)
        assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
        assert all(each in page.text for each in (markup, "10000-01-01", "from -1.7e+308 to 1.7e+308"))


@pytest.mark.parametrize("folder", ["format-1/out", "format-1-alpaca/out", "format-2/out", "format-2/out/solve"])
def test_old_folders_get_a_page_with_all_their_rows(tmp_path, folder):
    funnel = Page(FIXTURES / folder, tmp_path, by="score").between("Funnel", "The dataset")
    for step in {path.parent for path in (FIXTURES / folder).rglob("part-*")}:
        rows = pq.read_table(step).to_pylist()
        assert f"generate {len(rows)} {sum(row.get('kept', not row['error_code']) for row in rows)} " in funnel


@pytest.mark.parametrize("seed", range(20))
def test_each_bar_counts_the_values_that_its_label_names(seed):
    draw = random.Random(seed)
    centre, spread = draw.choice([0, 0.3, -7, 10**9]), draw.choice([1e-4, 0.1, 1, 30, 1e7])
    values = [round(centre + spread * draw.gauss(), draw.choice([0, 1, 6]) if seed % 2 else 0) for _ in range(50)]
    with duckdb.connect() as database:
        rows = pa.table({"x": values, "kept": [True] * 50, "error_code": pa.nulls(50, pa.string())})
        database.from_arrow(rows).create("rows")
        bins = histogram(database, "x", "x").bins
    for each in bins:
        start, _, end = each.label.replace(",", "").partition(" to ")
        low, high = Fraction(start), Fraction(end.lstrip("<") or start)
        exact = [Fraction(str(value)) for value in values]
        assert each.rows == sum(low <= value < high or (value == high and "<" not in end) for value in exact)
    assert sum(each.rows for each in bins) == 50
    assert len(bins) <= 12


def test_steps_that_split_and_join_rows_are_shown_and_exported(inline):
    inline.write("a.jsonl", questions(6))
    pieces = {"name": "pieces", "kind": "explode", "items": "CASE WHEN id != 'q0' THEN [content, 'piece'] ELSE [] END"}
    joined = {"name": "joined", "kind": "gather", "by": "first", "columns": {"said": "string_agg(content, ' ')"}}
    inline.run(steps=[{"name": "first"}, pieces, {"name": "each", "template": "{{ pieces.item }}"}, joined])
    page = Page(inline.output, inline.folder, by="length(said)", group="input.level")
    assert re.search("pieces explode 11 10 .* 1 no_items each .* joined gather 6 5 .* 1 no_descendants", page.text)
    kept = [row for row in inline.rows("joined") if row["kept"]]
    longest = max(kept, key=lambda row: len(row["said"]))
    assert f"said = {longest['said']} user {longest['input']['question']} assistant {longest['text']}" in page.text
    assert [line["messages"] for line in exported(inline, "messages")] == list(map(conversation, kept))
    assert len(exported(inline, "table", step="pieces", where="true", column={"piece": "item"})) == 10
