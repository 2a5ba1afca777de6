import re
from pathlib import Path

import pytest

from draftline import JobConfig
from draftline.configs import DecodingConfig
from draftline.configs.limits import LIMITS, check_limit
from draftline.errors import RefusedError, RowError


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"items": value}
    return value


def cyclic():
    schema = {}
    schema["items"] = [schema, schema]
    return schema


@pytest.mark.parametrize(
    ("field", "at_limit", "past_limit"),
    [
        ("n", 16_384, 16_385),
        ("n", "16384", "16385"),
        ("no_repeat_ngram_size", 256, 10**20),
        ("seed", -(10**100), 10**5000),
        ("logit_bias", dict.fromkeys(range(65_536), 1), dict.fromkeys(range(65_537), 1)),
        ("stop", ["x"] * 1_024, ["x"] * 500_000),
        ("stop", ["x"], [1] * 1_000_000),
        ("stop", "x" * 1_024, "x" * 1_025),
        ("stop_token_sequences", [[1] * 1_024], [[1] * 1_025]),
        ("regex", "a?" * 4_096, "a?" * 4_097),
        ("regex", "a" * 32_768, "a" * 32_769),
        ("choices", ["x" * 19] * 100_000, ["x" * 21] * 100_000),
        ("json_schema", nested(100), nested(101)),
        ("json_schema", "{}", '{"items":' * 101 + "{}" + "}" * 101),
        ("json_schema", "{}", "[" * 100_000),
        ("json_schema", {}, cyclic()),
    ],
    ids=lambda _: "",
)
def test_past_its_limit_a_setting_gets_a_short_refusal_that_names_it(field, at_limit, past_limit):
    DecodingConfig().override({field: at_limit})
    with pytest.raises(RefusedError, match=field) as refusal:
        DecodingConfig().override({field: past_limit})
    assert refusal.value.field == field
    assert len(str(refusal.value)) < 200


def test_an_alias_has_its_settings_limit():
    with pytest.raises(RefusedError, match="over the limit"):
        DecodingConfig.parse({"num_return_sequences": 10**9})


def test_many_wrong_entries_give_one_short_message():
    with pytest.raises(RefusedError) as refusal:
        DecodingConfig.parse({"choices": [None] * 100_000})
    assert refusal.value.field == "choices"
    assert len(str(refusal.value)) < 400


def test_stored_settings_open_whatever_their_size():
    decoding = JobConfig.parse({"model": "m", "decoding": {"stop": ["x"] * 5_000}}).decoding
    with pytest.raises(RefusedError, match="stop has 5,000 entries"):
        decoding.check_limits()


def test_shared_parts_count_each_time_they_appear():
    value = ["x"]
    for _ in range(50):
        value = [value, value]
    with pytest.raises(RefusedError, match="characters"):
        check_limit("chat_template_kwargs", {"a": value})


def test_a_row_error_keeps_the_start_and_the_end_of_a_long_message():
    message = RowError("invalid_row", f"cause {'x' * 10**6} remedy").message
    assert (len(message), message[:5], message[-6:]) == (400, "cause", "remedy")


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for field, limit in LIMITS.items():
        row = re.search(rf"^\| [^|]*`{field}`.*", manual, re.MULTILINE)[0]
        assert all(f"{value:,}" in row for value in limit if value is not None and value < 10**9), row
