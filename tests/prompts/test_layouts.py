"""A job's rules for columns, applied to tables in memory."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from draftline import RefusedError
from draftline.configs import DecodingConfig, InputConfig
from draftline.pipelines.input.columns import check_prompt_source
from draftline.prompts.columns import find_column, prompt_candidates
from draftline.prompts.layouts import RecordRules
from draftline.prompts.tables import read_table
from draftline.prompts.template import Template
from tests.chat_models import assistant, user

BASE = DecodingConfig(seed=3)
BRIEF = {"role": "system", "content": "Be brief."}
EARLIER = [user("Name a lake."), assistant("Mjøsa.")]


def read(record, from_arrow=False, **settings):
    config = InputConfig(**settings)
    rules = RecordRules(config, BASE, config.template and Template(config.template).render)
    column = None if config.template else find_column(tuple(record), prompt_candidates(config))
    return rules.fields(record, column, from_arrow=from_arrow)


def tool(**properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


def hub_dataset(records):
    import datasets

    return datasets.Dataset.from_list(records)


TABLES = {
    "pandas": pd.DataFrame,
    "pandas from Parquet": lambda records: pa.Table.from_pylist(records).to_pandas(),
    "pandas with an index": lambda records: pd.DataFrame(records).set_index("id"),
    "arrow": pa.Table.from_pylist,
    "datasets": hub_dataset,
    "datasets as numpy": lambda records: hub_dataset(records).with_format("numpy"),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_every_kind_of_table_gives_the_same_rows(table):
    tools = [[tool(a={"type": "string"})], [tool(b={"type": "integer"})], None]
    records = [
        {"id": 1, "instruction": "Add.", "input": "1 + 1", "decoding": {"n": 2}, "tools": tools[0]},
        {"id": 2, "instruction": "Greet.", "input": None, "decoding": {"stop": ["."]}, "tools": tools[1]},
        {"id": None, "instruction": "Lost.", "input": "", "decoding": None, "tools": tools[2]},
    ]
    rows = read_table(table(records), BASE)
    assert [(row.id, row.prompt) for row in rows] == [("1", "Add.\n\n1 + 1"), ("2", "Greet."), ("2", "Lost.")]
    assert [(row.decoding.n, row.decoding.stop, row.decoding.seed) for row in rows[:2]] == [(2, [], 3), (1, ["."], 3)]
    assert [row.chat.tools for row in rows] == tools
    assert [row.error and row.error.field for row in rows] == [None, None, "id"]


def test_what_is_no_table_is_left_to_the_caller():
    assert all(read_table(given, BASE) is None for given in ("a", ["a"], pd.Series(["a"]), np.array([[1, 2]])))
    assert read_table(pd.DataFrame({"prompt": []}), BASE) == []


def test_a_table_without_prompts_is_refused():
    import datasets

    with pytest.raises(RefusedError, match="columns found are 'query', '0'"):
        read_table(pd.DataFrame({"query": ["a"], 0: [1]}), BASE)
    with pytest.raises(RefusedError, match=r"splits \(train\)"):
        read_table(datasets.DatasetDict(train=hub_dataset([{"prompt": "a"}])), BASE)


def test_sharegpt_turns_become_messages():
    turns = [
        {"from": "human", "value": "Tide?"},
        {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Bergen"}}'},
        {"from": "observation", "value": "noon"},
        {"from": "gpt", "value": "At noon."},
    ]
    (row,) = read_table(pd.DataFrame([{"conversations": turns, "system": "Be brief."}]), BASE)
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Bergen"}}}
    assert row.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "At noon."},
    ]


def test_a_value_stored_as_json_keeps_its_own_nulls():
    tools = pa.ListArray.from_arrays([0, 1], pa.array(['{"name": "f", "default": null}'], pa.json_()))
    (row,) = read_table(pa.table({"prompt": ["x"], "tools": tools}), BASE)
    assert row.chat.tools == [{"name": "f", "default": None}]


@pytest.mark.parametrize(
    "prompt",
    [
        {"instruction": "How deep?", "input": ""},
        {"question": "How deep?"},
        {"messages": [user("How deep?")]},
        {"conversations": '[{"from": "human", "value": "How deep?"}]'},
    ],
    ids=lambda prompt: next(iter(prompt)),
)
@pytest.mark.parametrize("history", [[["Name a lake.", "Mjøsa."]], '[["Name a lake.", "Mjøsa."]]', EARLIER])
def test_system_and_history_are_used_in_every_layout(prompt, history):
    row = read(prompt | {"System": "Be brief.", "history": history})
    assert row.prompt == [BRIEF, *EARLIER, user("How deep?")]


def test_blank_system_and_history_change_nothing_and_a_conversations_own_system_message_stays_first():
    assert read({"prompt": "Hi", "system": " ", "history": "[]"}).prompt == "Hi"
    row = read({"messages": [BRIEF, user("Hi")], "system": "Be long.", "history": EARLIER})
    assert row.prompt == [BRIEF, *EARLIER, user("Hi")]


def test_system_and_history_columns_can_be_named_or_ignored():
    record = {"prompt": "Hi", "system": "Linux", "history": "Founded in 1991", "role": "Be brief.", "past": EARLIER}
    assert read(record, system_column=None, history_column=None).prompt == "Hi"
    assert read(record, system_column="role", history_column="past").prompt == [BRIEF, *EARLIER, user("Hi")]
    assert read(record, template="On {{ system }}").prompt == "On Linux"
    assert read(record, template="On {{ system }}", system_column="role").prompt == [BRIEF, user("On Linux")]
    assert read(record, prompt_column="history", system_column=None).prompt == "Founded in 1991"
    with pytest.raises(RefusedError, match=r"correct input\.history_column"):
        check_prompt_source(InputConfig(history_column="before"), list(record))


@pytest.mark.parametrize(
    ("record", "settings", "setting"),
    [
        ({"prompt": "Hi", "history": "Founded in 1991"}, {}, "history_column"),
        ({"prompt": "Hi", "history": [["one", "two", "three"]]}, {}, "history_column"),
        ({"prompt": "Hi", "system": 7}, {}, "system_column"),
        ({"prompt": "Hi", "system": "Be brief."}, {"chat": False}, "system_column"),
        ({"prompt": [1, 2], "system": "Be brief."}, {}, "system_column"),
        ({"messages": [user("Hi")], "page": "A lake."}, {"context_column": "page"}, "context_column"),
    ],
)
def test_a_column_that_cannot_be_used_is_an_error_that_names_its_setting(record, settings, setting):
    error = read(record, **settings).error
    assert (error.code, f"input.{setting}: null" in error.message) == ("invalid_row", True)


def test_one_system_message_gives_a_whole_table_the_chat_template():
    rows = read_table(pd.DataFrame({"question": ["Hi", "Ho"], "system_prompt": ["Be brief.", None]}), BASE)
    assert [row.prompt for row in rows] == [[BRIEF, user("Hi")], [user("Ho")]]


@pytest.mark.parametrize("column", ["image", "Images"])
def test_a_tables_image_column_is_part_of_its_prompt(column):
    [row] = read_table(pd.DataFrame({"prompt": ["<image>What is it?"], column: ["a.png"]}), BASE)
    assert row.prompt == [user([{"type": "image", "image": "a.png"}, {"type": "text", "text": "What is it?"}])]


def test_a_template_needs_no_column_where_each_row_has_an_image():
    check_prompt_source(InputConfig(template="Describe it."), ["image"])
    with pytest.raises(RefusedError, match="uses no column"):
        check_prompt_source(InputConfig(template="Describe it.", image_column=None), ["image"])


def test_a_name_that_matches_two_columns_only_by_folding_is_ambiguous():
    record = {"Answer": "a", "answer": "b", "Prompt": "c", "prompt ": "d"}
    assert read(record, template="{{ Answer }}{{ answer }}").prompt == "ab"
    for settings in ({}, {"template": "{{ ANSWER }}"}):
        with pytest.raises(RefusedError, match="ambiguous"):
            check_prompt_source(InputConfig(**settings), list(record))
    assert "ambiguous" in read({"prompt": "a", "Tools": [], "TOOLS": []}).error.message


def test_a_template_prints_an_object_without_the_keys_of_other_rows():
    first, _ = pa.Table.from_pylist([{"meta": {"level": 1}}, {"meta": {"tone": "dry"}}]).to_pylist()
    assert read(first, from_arrow=True, template="{{ meta }}").prompt == "{'level': 1}"
