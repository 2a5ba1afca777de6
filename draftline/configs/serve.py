"""The online endpoint's settings."""

from typing import ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from draftline.configs.limits import MAX_TOP_LOGPROBS
from draftline.configs.section import Section


class AutoscalingConfig(Section):
    """The keys are Ray Serve's own."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    target_ongoing_requests: PositiveFloat = 32
    upscale_delay_s: NonNegativeFloat = 30
    downscale_delay_s: NonNegativeFloat = 600

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) cannot exceed max_replicas ({self.max_replicas})")
        return self


class ServeConfig(Section):
    removed: ClassVar[dict[str, str]] = {
        "parse_replies": "delete it, since every chat reply is split into reasoning, content and tool calls"
    }

    model_name: str | None = Field(None, min_length=1)
    replicas: PositiveInt | None = None
    autoscaling: AutoscalingConfig | None = None
    queue_limit: PositiveInt = 512
    """The most prompts that one replica holds, running and waiting together."""
    max_body_bytes: PositiveInt = 8 * 2**20
    max_n: PositiveInt = 128
    max_beams: PositiveInt = 32
    max_top_logprobs: int = Field(20, ge=0, le=MAX_TOP_LOGPROBS)
    allow_no_key: bool = False
    """Whether an endpoint that other machines can reach may start without an API key."""
    max_stream_delay_s: NonNegativeFloat = 1
    drain_timeout_s: NonNegativeFloat = 25

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.autoscaling and self.replicas:
            raise ValueError("give replicas or autoscaling, not both")
        if self.autoscaling and self.autoscaling.target_ongoing_requests >= self.queue_limit:
            raise ValueError("autoscaling.target_ongoing_requests must be below queue_limit, or it is never passed")
        return self
