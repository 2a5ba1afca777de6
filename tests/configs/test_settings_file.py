"""YAML 1.2 files and `--set`."""

import pytest

from draftline import JobConfig, RefusedError
from draftline.configs import DecodingConfig
from draftline.configs.settings_file import apply_assignments, read_yaml


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_yaml(tmp_path / "job.yaml")

    return read


def assigned(*assignments, values=None):
    values = values or {}
    apply_assignments(values, assignments)
    return values


def test_words_times_and_dates_stay_text_and_a_leading_zero_is_not_octal(read):
    values = read("max_tokens: 0100\nenum: [yes, no, NO, 12:30, 2025-01-02, =]\ntop_p: 1e-1\nflag: true")
    enum = ["yes", "no", "NO", "12:30", "2025-01-02", "="]
    assert values == {"max_tokens": 100, "enum": enum, "top_p": 0.1, "flag": True}


def test_switches_written_as_words_still_load(read):
    config = JobConfig.parse(
        read(
            "model: m\nspeculation: {method: off, adaptive: no}\n"
            "input: {chat: no, chat_template_kwargs: {think: off}}\n"
            "decoding: {prompt_logprobs: yes, json_schema: {additionalProperties: no, enum: [no]}}\n"
            "engine: {vllm_args: {enforce_eager: no, name: 'no'}}"
        )
    )
    assert (config.speculation.method, config.speculation.adaptive, config.input.chat) == ("off", False, False)
    assert config.input.chat_template_kwargs == {"think": False}
    assert config.decoding.json_schema == {"additionalProperties": False, "enum": ["no"]}
    assert config.engine.vllm_args == {"enforce_eager": False, "name": "no"}
    assert read("model: {image_options: {do_resize: no}}")["model"]["image_options"] == {"do_resize": False}
    assert JobConfig.parse(read("model: m\ndecoding: {ignore_eos: yes}")).decoding.ignore_eos is True


def doubling(form):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\ndecoding:\n  n: 1\ndecoding:\n  n: 2\n", "at line 4: 'decoding' is given twice, first at line 2"),
        ("a: " + "[" * 600 + "]" * 600, "nested more than 128"),
        ("a: " + "[" * 150 + "]" * 150, "nested more than 128"),
        ("model:\n  name:\xa0m\n", "line 2: it has a no-break space"),
        ("a: &a [*a]", "holds itself"),
        (doubling("[@, @]"), "aliases written out"),
        (doubling("{<<: [@, @]}"), "aliases written out"),
        ("template: {{ question }}", "line 1: text that starts with a brace needs quotes"),
        ("a: !!int x", "does not fit its type"),
        ("a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: café".encode("cp1252"), "not plain UTF-8"),
        ("", "job.yaml is empty"),
        ("# model: m\n", "job.yaml is empty, or has only comments"),
    ],
    ids=range(13),
)
def test_a_file_that_cannot_be_used_is_refused(read, text, message):
    with pytest.raises(RefusedError, match=message):
        read(text)


@pytest.mark.parametrize("text", ["2025-31-03", "2025-03-31", "no", "12:30", "###", "Rule #1 holds", ",", "|", ";"])
def test_set_keeps_text_as_typed(text):
    assert assigned(f"output.path={text}") == {"output": {"path": text}}


def test_set_reads_yaml_values():
    values = assigned("a=[1, b]", "b=null", "c=0100", "d='x # y'", "engine.vllm_args.eager=no")
    assert values == {"a": [1, "b"], "b": None, "c": 100, "d": "x # y", "engine": {"vllm_args": {"eager": False}}}


def test_set_reaches_one_step_by_name_or_position(read):
    values = read("steps:\n- {name: a, decoding: &d {max_new_tokens: 1}}\n- {name: b, decoding: *d}")
    assert assigned("steps.b.decoding.max_tokens=8", "steps.0.keep=x", values=values)["steps"] == [
        {"name": "a", "decoding": {"max_new_tokens": 1}, "keep": "x"},
        {"name": "b", "decoding": {"max_tokens": 8}},
    ]
    with pytest.raises(RefusedError, match=r"no item 'c' \(it has a, b\)"):
        assigned("steps.c.keep=x", values=values)


@pytest.mark.parametrize(
    ("section", "values", "field"),
    [
        (DecodingConfig, {"stop": [1] * 1000}, "stop"),
        (DecodingConfig, {"min_tokens": 9, "max_tokens": 1}, "min_tokens"),
        (DecodingConfig, {"temprature": 1}, "temprature"),
        (JobConfig, {"model": "m", "decoding": {"logit_bias": {"x" * 9999: 1}}}, "decoding.logit_bias"),
        (JobConfig, {"model": "m", "input": {"encoding": "rot13"}}, "input.encoding"),
    ],
)
def test_a_refusal_is_short_and_carries_its_field(section, values, field):
    with pytest.raises(RefusedError) as refusal:
        section.parse(values)
    assert refusal.value.field == field
    assert len(str(refusal.value)) < 400
