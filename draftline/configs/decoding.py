"""How one row is decoded."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, PrivateAttr, field_validator, model_validator

from draftline.configs.limits import MAX_DRAFT_TOKENS, MAX_TOP_LOGPROBS, check_limits
from draftline.configs.section import Section
from draftline.errors import RefusedError, shortened

CONSTRAINTS = ("json_schema", "regex", "choices")
_NOT_FOR_STRATEGY = {
    "sample": ("num_beams", "early_stopping"),
    "beam": ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    "score": ("n", "num_beams", "early_stopping", *CONSTRAINTS),
}


class DecodingConfig(Section):
    aliases: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "num_return_sequences": "n",
    }
    removed: ClassVar[dict[str, str]] = {
        "constrain_reasoning": (
            "a constraint applies to the answer, which is in content. For no reasoning, switch it off in "
            "chat_template_kwargs, or set max_thinking_tokens: 0"
        )
    }

    strategy: Literal["sample", "beam", "score"] = "sample"
    n: PositiveInt = 1
    max_tokens: PositiveInt = 256
    """Where it is not written, `PromptEncoder` raises it for a model that thinks."""
    min_tokens: NonNegativeInt = 0
    max_thinking_tokens: NonNegativeInt | None = None
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=0, lt=2**31)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[NonNegativeInt, float] = Field(default_factory=dict)
    no_repeat_ngram_size: NonNegativeInt = 0
    seed: int = 0
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    stop_token_sequences: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = Field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    num_beams: PositiveInt = 4
    length_penalty: float = Field(1.0, ge=-20, le=20)
    early_stopping: bool | Literal["never"] = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    prompt_lookup_num_tokens: int | None = Field(None, ge=1, le=MAX_DRAFT_TOKENS)
    _tool_grammar: str | None = PrivateAttr(None)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """A row's or request's settings. The limits come first, since validating a huge value is itself costly."""
        if isinstance(values, Mapping):
            check_limits(cls.resolve_aliases(values))
        decoding = super().parse(values)
        decoding.check_limits()  # numbers and schemas may have come as text
        return decoding

    def check_limits(self) -> None:
        """Raises `RefusedError` for a value over its limit.

        This is not part of validation, so that a stored job opens whatever its settings were.
        """
        check_limits({key: getattr(self, key) for key in self.model_fields_set})

    @property
    def constrained(self) -> bool:
        return self.constraint_field is not None

    @property
    def constraint_field(self) -> str | None:
        """The setting or request field that constrains the output, if any."""
        if self._tool_grammar is not None:
            return "tool_choice"
        return self.answer_constraint

    @property
    def answer_constraint(self) -> str | None:
        """Which of `json_schema`, `regex` and `choices` is set, if any."""
        return next((key for key in CONSTRAINTS if getattr(self, key) is not None), None)

    @property
    def tool_grammar(self) -> str | None:
        return self._tool_grammar

    def with_tool_grammar(self, lark: str) -> Self:
        """These settings, constrained by a grammar in llguidance's Lark syntax, which must cover any answer too."""
        if self.ignore_eos or self.strategy == "score":
            raise RefusedError("tool_choice cannot force a call with ignore_eos or strategy: score", "tool_choice")
        decoding = self.model_copy()
        decoding._tool_grammar = lark
        return decoding

    def written(self) -> dict[str, Any]:
        """The values that were given. One that equals our default counts too, since a server's default may differ."""
        return self.model_dump(exclude_unset=True)

    def override(self, overrides: Mapping[str, Any]) -> "DecodingConfig":
        """These settings with one row's or request's own on top. Raises `RefusedError`."""
        own = {key: value for key, value in self.resolve_aliases(overrides).items() if value is not None}
        inherited = self.written() | {"strategy": self.strategy}
        strategy = own.get("strategy", self.strategy)
        dropped = list(_NOT_FOR_STRATEGY.get(strategy, ())) if isinstance(strategy, str) else []
        if any(key in own for key in CONSTRAINTS):
            dropped += CONSTRAINTS
        if "num_beams" in own and "strategy" not in own and self.strategy != "beam":
            dropped.append("strategy")
        return self.parse({key: value for key, value in inherited.items() if key not in dropped} | own)

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        if values.get("num_beams") == 1 and values.get("strategy") != "beam":
            del values["num_beams"]  # transformers' way of saying "no beams"
        if "num_beams" in values and "strategy" not in values:
            raise RefusedError("num_beams needs strategy: beam", "num_beams")
        if values.get("top_k") == -1:
            values["top_k"] = 0
        return values

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("stop_token_sequences", mode="before")
    @classmethod
    def _flat_list_is_one_sequence(cls, value: Any) -> Any:
        flat = isinstance(value, list | tuple) and value and all(isinstance(item, int) for item in value)
        return [value] if flat else value

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_as_text_or_class(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        try:
            return json.loads(value) if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        fields = type(self).model_fields
        unused = [key for key in _NOT_FOR_STRATEGY[self.strategy] if getattr(self, key) != fields[key].default]
        if unused:
            message = f"{', '.join(unused)} cannot be used with strategy: {self.strategy}; remove one of them"
            raise RefusedError(message, unused[0])
        if self.strategy == "beam" and self.n > self.num_beams:
            raise RefusedError(f"n ({self.n}) cannot exceed num_beams ({self.num_beams})", "n")
        if self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) cannot exceed max_tokens ({self.max_tokens})"
            raise RefusedError(shortened(message), "min_tokens")
        constraints = [key for key in CONSTRAINTS if getattr(self, key) is not None]
        if len(constraints) > 1:
            raise RefusedError("give only one of json_schema, regex and choices", constraints[0])
        if constraints and self.ignore_eos:
            message = "ignore_eos cannot be used with json_schema, regex or choices, which end with EOS"
            raise RefusedError(message, "ignore_eos")
        return self
