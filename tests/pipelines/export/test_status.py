"""`status --verify`, and the summary that ends a run."""

import pytest

from draftline import DraftlineError
from draftline.pipelines.export.status import duration, read_report
from tests.pipelines.export.support import exported, questions
from tests.pipelines.test_recipe import drawn


def test_damage_inside_a_part_is_found_and_mended_by_verify(inline):
    inline.write("a.jsonl", questions(200))
    inline.run(output__rows_per_part=100)
    rows, part = inline.rows(), inline.parts()[1]
    sound = part.read_bytes()
    pages_end = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    for start in range(4, pages_end - 500, 250):
        part.write_bytes(sound[:start] + bytes(500) + sound[start + 500 :])
        assert read_report(inline.output).state == "complete"
        assert read_report(inline.output, verify=True).problems == [
            "part-000001.parquet is damaged; running the job again with --verify replaces it"
        ]
    with pytest.raises(DraftlineError, match="is damaged"):
        exported(inline)
    assert not (inline.folder / "export.jsonl").exists()
    drawn(inline)
    assert inline.run(verify=True).state == "complete"
    assert (inline.rows(), len(drawn(inline))) == (rows, 100)


def test_the_summary_warns_projects_and_shows_escapes_spelled_out(inline, capsys):
    bad = {"id": "b", "question": "x", "decoding": {"\x1b]0;title\x07": 1}}
    inline.write("a\x1b[2J.jsonl", [{"id": "\x1b[31m", "question": "x"}, bad, *questions(98)])
    report = inline.run(limit=10, decoding__max_tokens=2)
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert r"a\x1b[2J.jsonl line 2" in printed
    assert f"{report.finish_reasons['length']} of 9 replies" in printed
    assert "rows/s" in printed
    assert f"the whole input would take about {duration(report.seconds / 10 * 100)} (100 rows)" in printed
