"""A job's rules for columns, applied to tables in memory."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from draftline import RefusedError
from draftline.configs import DecodingConfig
from draftline.prompts.tables import read_table

BASE = DecodingConfig(seed=3)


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
