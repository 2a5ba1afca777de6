"""The values that a step compares or scores: a row's text, and any others that its settings give in SQL."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs import DecodingConfig, InputConfig
from draftline.configs.step import INPUT
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.pipelines.functions import Functions
from draftline.pipelines.generation.images import read_images
from draftline.pipelines.generation.prompting import Prompting
from draftline.pipelines.input.source import Survey
from draftline.pipelines.input.source_rows import BATCH
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.expressions import Expressions
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.verdicts import evaluate, failing, with_failures
from draftline.prompts.columns import image_columns
from draftline.prompts.rows import Row

# Without its calls, every reply that only calls tools would have the same empty text.
_REPLY = "CASE WHEN len(tool_calls) > 0 THEN concat(content, CAST(tool_calls AS VARCHAR)) ELSE content END"


class Value:
    """One of a step's settings that is an SQL value. `fits` tests its type, and `wanted` describes the right one."""

    def __init__(
        self, key: str, sql: str, scope: pa.Schema, functions: Functions, fits: Callable[[Any], bool], wanted: str
    ) -> None:
        self._key, self._sql = key, Expressions({"_value": sql}, scope, {"_value": key}, functions)
        self.type = self._sql.schema[0].type
        if not fits(self.type):
            raise RefusedError(f"{key} must be {wanted}, but it gives {self.type}", key)

    def of(self, step: Step[Any], rows: pa.Table) -> tuple[pa.Table, pa.ChunkedArray]:
        """`rows`, with an error for each one that the SQL failed on, and the values."""
        values, failures = evaluate(self._sql, step.scope(rows))
        return with_failures(rows, failures, self._key), values[0]


class Text:
    """A step's `text`. Unset, it is a row's reply, or its prompt if no step has replied yet.

    `of_prompt` turns a prompt into text, and `prompts` replaces the input's settings for making one.
    """

    def __init__(
        self,
        step: Step[Any],
        sql: str | None,
        scope: pa.Schema,
        functions: Functions,
        of_prompt: Callable[[Any], str | None],
        prompts: InputConfig | None = None,
    ) -> None:
        self._of_prompt, self._prompts, self._value = of_prompt, prompts or step.settings.input, None
        if sql is None and step.maker.only_scores:
            writers = [each.name for each in step.maker.ancestors if each.branches and not each.only_scores]
            example = f"{writers[-1]}.content" if writers else "input.body"
            cause = f"step {step.maker.name} only scores, so its rows have no reply to read"
            raise RefusedError(f"{cause}; set text, as in text: {example}", "text")
        if not reads_prompts(step, sql):
            wanted = "text (other values can be cast, as in CAST(input.messages AS VARCHAR))"
            self._value = Value("text", sql or _REPLY, scope, functions, _is_text, wanted)

    def of(self, step: Step[Any], rows: pa.Table, part: Part) -> tuple[pa.Table, pa.ChunkedArray]:
        """`rows`, with an error for each one that has no text, and the texts."""
        rows, texts = self._value.of(step, rows) if self._value else self._of_prompts(rows, part)
        missing = invalid_row("it is null; set text to a value that every row has, or drop such rows earlier")
        return failing(rows, texts.is_null(), missing, "text"), texts.cast(pa.string())

    def _of_prompts(self, rows: pa.Table, part: Part) -> tuple[pa.Table, pa.ChunkedArray]:
        texts: list[str | None] = [None] * len(rows)
        failures = {}
        for number, row in enumerate(source_prompts(self._prompts, rows, part)):
            try:
                if row.error:
                    raise row.error
                texts[number] = self._of_prompt(row.prompt)
            except RowError as error:
                failures[number] = error
        return with_failures(rows, failures, "reading the prompt"), pa.chunked_array([texts], pa.string())


def reads_prompts(step: Step[Any], sql: str | None) -> bool:
    return sql is None and step.maker.name == INPUT


def check_prompts(step: Step[Any], sql: str | None, survey: Survey) -> Sequence[str]:
    """Refuses an input that has no prompts, if they are what the step would read."""
    if reads_prompts(step, sql) and step.settings.input.template is None:
        for file in survey.files:
            if file.rows and not (file.prompt_column or file.format == BATCH):
                raise RefusedError(f"{file.name} has no prompt column; set text, as in text: input.body", "text")
    return ()


def source_prompts(config: InputConfig, rows: pa.Table, part: Part) -> list[Row]:
    """The prompt of each row's source row, with its images."""
    source, prompting = part.source, Prompting(config, DecodingConfig())
    records, images = source.records(), image_columns(config, source.inputs.type.names)
    roots = pc.index_in(rows["root_id"], source.ids).to_pylist()
    # A row's decoding settings have no bearing on its prompt, and may not suit the default ones.
    prompts = [
        prompting.row("", "", {**(records[root] or {}), "decoding": None}, source.files[root], images) for root in roots
    ]
    read_images(prompts, source.image_readers(roots))
    return prompts


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.json_())
