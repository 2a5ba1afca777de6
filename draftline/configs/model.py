"""Which model to run, and in which form."""

import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from draftline.configs.api import ApiConfig
from draftline.configs.section import Section


class ModelConfig(Section):
    name: str = Field(min_length=1)
    api: ApiConfig | None = None
    """The server that runs the model. `name` is then sent as it is, and no other key here applies."""
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["none", "int8"] = "none"
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """`auto` keeps keys and values in `dtype`. `int8` is for the native engine on a CPU."""
    max_length: int | None = Field(None, ge=2)
    mtp_head: str | None = None
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the model's image processor, such as `do_image_splitting` or `max_pixels`."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT LoRA: a folder, a hub id, or a hub id followed by `@revision`."""
    adapter_any_base: bool = False
    """Whether to merge an adapter whose config names another hub model as its base."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _server_decides(self) -> Self:
        if self.api and (local := list(self.model_dump(exclude={"name", "api"}, exclude_defaults=True))):
            raise ValueError(f"{local[0]} is the server's to decide when model.api is set; remove one of them")
        return self

    @model_validator(mode="after")
    def _int8_cache_has_kernels(self) -> Self:
        if self.kv_cache_dtype == "int8" and self.dtype == "float16":
            raise ValueError("kv_cache_dtype: int8 has no kernels for dtype: float16; use bfloat16 or float32")
        return self

    @field_validator("api", mode="before")
    @classmethod
    def _url_alone(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("name", "mtp_head", "adapter", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else value

    @field_validator("config_overrides", "image_options", mode="before")
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value
