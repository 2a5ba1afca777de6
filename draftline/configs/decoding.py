"""How one row is decoded."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from draftline.configs.section import Section
from draftline.errors import RefusedError

MAX_TOP_LOGPROBS = 1000
MAX_DRAFT_TOKENS = 64

_CONSTRAINTS = ("json_schema", "regex", "choices")
_NOT_FOR_STRATEGY = {
    "sample": ("num_beams", "early_stopping"),
    "beam": ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    "score": ("n", "num_beams", "early_stopping", *_CONSTRAINTS),
}


class DecodingConfig(Section):
    aliases: ClassVar[dict[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "num_return_sequences": "n",
    }

    strategy: Literal["sample", "beam", "score"] = "sample"
    n: PositiveInt = 1
    max_tokens: PositiveInt = 256
    min_tokens: NonNegativeInt = 0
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
    num_beams: PositiveInt = 4
    length_penalty: float = Field(1.0, ge=-20, le=20)
    early_stopping: bool | Literal["never"] = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    prompt_lookup_num_tokens: int | None = Field(None, ge=1, le=MAX_DRAFT_TOKENS)

    @property
    def constrained(self) -> bool:
        return any(getattr(self, key) is not None for key in _CONSTRAINTS)

    def override(self, overrides: Mapping[str, Any]) -> "DecodingConfig":
        """These settings with one row's or request's own on top. Raises `RefusedError`."""
        own = {key: value for key, value in self.resolve_aliases(overrides).items() if value is not None}
        inherited = {**self.model_dump(exclude_defaults=True), "strategy": self.strategy}
        strategy = own.get("strategy", self.strategy)
        dropped = list(_NOT_FOR_STRATEGY.get(strategy, ())) if isinstance(strategy, str) else []
        if any(key in own for key in _CONSTRAINTS):
            dropped += _CONSTRAINTS
        if "num_beams" in own and "strategy" not in own and self.strategy != "beam":
            dropped.append("strategy")
        return self.parse({key: value for key, value in inherited.items() if key not in dropped} | own)

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        if values.get("num_beams") == 1 and values.get("strategy") != "beam":
            del values["num_beams"]  # transformers' way of saying "no beams"
        if "num_beams" in values and "strategy" not in values:
            raise RefusedError("num_beams needs strategy: beam")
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
    def _schema_as_text(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        fields = type(self).model_fields
        unused = [key for key in _NOT_FOR_STRATEGY[self.strategy] if getattr(self, key) != fields[key].default]
        if unused:
            raise ValueError(f"{', '.join(unused)} cannot be used with strategy: {self.strategy}; remove one of them")
        if self.strategy == "beam" and self.n > self.num_beams:
            raise ValueError(f"n ({self.n}) cannot exceed num_beams ({self.num_beams})")
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) cannot exceed max_tokens ({self.max_tokens})")
        if sum(getattr(self, key) is not None for key in _CONSTRAINTS) > 1:
            raise ValueError("give only one of json_schema, regex and choices")
        if self.constrained and self.ignore_eos:
            raise ValueError("ignore_eos cannot be used with json_schema, regex or choices, which end with EOS")
        return self
