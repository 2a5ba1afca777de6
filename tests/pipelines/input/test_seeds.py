"""Rows made from lists of values."""

import itertools
import json
import pickle
from collections import Counter

import pytest

from draftline import RefusedError
from draftline.configs import InputConfig
from draftline.pipelines.input.source import Input
from tests.pipelines.input.reading import Read

COLUMNS = {"topic": ["tides", "moss"], "count": [4, 2.5, None]}


def seeded(bench, seeds, limit=None, **settings):
    return Read(bench, limit, input={"seeds": seeds, "template": "{{ topic }}"}, **settings)


def by_id(read):
    return dict(zip((row.id for row in read.rows), read.records, strict=True))


def test_without_rows_each_combination_comes_once_and_keeps_its_id_when_a_list_grows(bench):
    read = seeded(bench, {"columns": COLUMNS}, output__rows_per_part=4)
    expected = [dict(zip(COLUMNS, values, strict=True)) for values in itertools.product(*COLUMNS.values())]
    assert json.dumps(read.records) == json.dumps(expected)
    assert read.inputs == expected
    assert not read.staging.names()
    grown = seeded(bench, {"columns": {"count": [1, *COLUMNS["count"]], "topic": ["moss", "tides", "moss"]}})
    assert len(by_id(grown)) == 12
    assert by_id(read).items() <= by_id(grown).items()


def test_a_drawn_value_depends_only_on_the_seed_the_row_and_the_column(bench):
    def topics(rows, columns=COLUMNS, seed=None, limit=None, **settings):
        read = seeded(bench, {"rows": rows, "columns": columns, "seed": seed}, limit, **settings)
        return read.prompts

    first = topics(60)
    assert [row_id for row_id, _ in first] == [f"seeds:{number}" for number in range(1, 61)]
    assert topics(200, output__rows_per_part=7)[:60] == first
    assert topics(200, limit=60) == first
    assert topics(60, {"other": [1, 2], "topic": COLUMNS["topic"]}) == first
    assert topics(60, seed=1) == topics(60, decoding__seed=1) != first
    assert topics(60, seed=0, decoding__seed=1) == first


def test_draws_follow_the_weights_and_columns_are_independent(bench):
    level = {"values": ["never", "easy", "hard", "nor"], "weights": [0, 3, 1, 0]}
    read = seeded(bench, {"rows": 4000, "columns": {"topic": ["a", "b"], "level": level}})
    counts = Counter(record["topic"] + record["level"] for record in read.records)
    assert counts == pytest.approx({"aeasy": 1500, "beasy": 1500, "ahard": 500, "bhard": 500}, abs=90)


def test_values_come_from_files_and_a_change_to_them_is_noticed(bench, monkeypatch):
    monkeypatch.chdir(bench.input)
    (bench.input / "a.csv").write_text("Our people\nage;Persona\n30;a baker\n40;a pilot\n")
    read = seeded(bench, {"columns": {"topic": {"paths": "a.csv", "column": "persona"}}})
    assert [row.prompt for row in read.rows] == ["a baker", "a pilot"]
    stored = InputConfig.parse(json.loads(read.source.config.model_dump_json()))
    assert stored.seeds.columns["topic"].paths == [str(bench.input / "a.csv")]
    assert not list(Input.find(stored).changes(read.plan, None))
    assert (read.source.count_rows(), read.source.first_rows(read.plan, 5).records()) == (2, read.records)

    (bench.input / "a.csv").write_text("persona\na baker\na diver\n")
    assert pickle.loads(pickle.dumps(read.reader)).read(next(read.plan.units())).records() == read.records
    for changed in (stored, InputConfig(paths="a.csv")):
        assert "input.seeds" in next(Input.find(changed).changes(read.plan, None))


def test_seeds_may_hold_conversations_and_settings(bench):
    answered = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    columns = {"messages": [answered, answered[:1]], "decoding": [{"n": 2}, None], "id": ["same"]}
    read = Read(bench, input={"seeds": {"columns": columns}})
    assert (read.survey.final_assistants, [each.n for each in read.survey.decodings]) == (2, [2])
    assert [row.decoding.n for row in read.rows] == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("seeds", "message"),
    [
        ({"columns": {"topic": []}}, "topic.values"),
        ({"columns": {"topic": "tides"}}, "write the values of topic as a list"),
        ({"columns": {"topic": {"values": [1, 2], "weights": [1, 2]}}}, "weights need rows"),
        ({"rows": 1, "columns": {"topic": {"values": [1, 2], "weights": [1]}}}, "one weight for each"),
        ({"rows": 1, "columns": {"topic": {"values": [1], "weights": [0]}}}, "above 0"),
        ({"columns": {"topic": {"values": [1], "paths": "a.jsonl"}}}, "either values or paths"),
        ({"columns": {"topic": [1], "Topic": [2]}}, "letter case"),
        ({"columns": dict.fromkeys("abcdefghi", tuple(range(10)))}, "1,000,000,000 rows.*set input.seeds.rows"),
        ({"columns": {"topic": {"paths": "a.jsonl"}}}, "a.jsonl line 2: its topic is empty"),
        ({"columns": {"level": {"paths": "a.jsonl"}}}, "no column 'level'.*set input.seeds.columns.level.column"),
    ],
)
def test_unusable_seeds_are_refused(bench, monkeypatch, seeds, message):
    monkeypatch.chdir(bench.input)
    bench.write("a.jsonl", [{"topic": "a"}, {"topic": None}])
    with pytest.raises(RefusedError, match=message):
        seeded(bench, seeds)


def test_an_input_is_either_paths_or_seeds():
    with pytest.raises(RefusedError, match="no input is named"):
        Input.find(InputConfig())
    with pytest.raises(RefusedError, match=r"remove it, or input\.paths"):
        Input.find(InputConfig(paths="a.jsonl", seeds={"columns": COLUMNS}))
