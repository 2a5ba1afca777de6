"""What the steps that run an encoder, `embed` and `classify`, have in common."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import pyarrow as pa

from draftline.actors.model import Loader
from draftline.configs import ModelConfig
from draftline.configs.cluster import ClusterConfig
from draftline.configs.step import Sql, StepConfig
from draftline.errors import RefusedError, RowError
from draftline.pipelines.curation.encoders import EncoderModel, Values
from draftline.pipelines.generation.settings import StepModel
from draftline.pipelines.input.source import Survey
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.values import check_prompts
from draftline.pipelines.steps.verdicts import with_failures
from draftline.pipelines.store.manifest import Manifest

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig

E = TypeVar("E", bound=EncoderModel)

FLOATS = pa.list_(pa.float32())
TRUNCATED = pa.field("text_truncated", pa.bool_())


class EncoderConfig(StepConfig):
    overrides = ("model", "cluster")  # the fingerprint has the model, pinned

    model: StepModel
    text: Sql | None = None
    on_too_long: Literal["error", "truncate"] = "error"
    cluster: ClusterConfig = ClusterConfig()


class EncoderStep(Step[EncoderConfig], Generic[E]):
    Config = EncoderConfig
    encoder_class: type[E]

    def __init__(self, config: EncoderConfig, job: "JobConfig", earlier: Mapping[str, Step[Any]]) -> None:
        super().__init__(config, job, earlier)
        cluster = job.cluster.model_copy(update=config.cluster.model_dump(exclude_unset=True))
        self.settings = self.settings.model_copy(update={"cluster": cluster})

    @property
    def model_key(self) -> Hashable:
        return self.name

    def check(self, loader: Loader) -> None:
        super().check(loader)
        self._pin(self.config.model)

    def resume(self, stored: Manifest) -> Iterator[str]:
        model, before = self.config.model, stored.fingerprint
        if model.revision is None and model.name == before.get("model.name"):
            model = model.model_copy(update={"revision": before["model.revision"]})
        self._pin(model)
        yield from super().resume(stored)

    def fingerprint(self) -> dict[str, Any]:
        """The pinned model. A folder is known by its contents alone, so it may move."""
        model = self._model
        return {
            "model.name": model.name if model.revision else None,
            "model.revision": self._revision,
            "model.dtype": model.dtype,
            "model.max_length": model.max_length,
        }

    def check_input(self, survey: Survey) -> Sequence[str]:
        return check_prompts(self, self.config.text, survey)

    def manifest_fields(self) -> dict[str, Any]:
        return super().manifest_fields() | {"model_revision": self._revision}

    def describe(self) -> list[str]:
        return [f"Model    {self._model.name}"]

    def load(self, device: str) -> None:
        self.encoder = self.encoder_class(self._model, self.config.on_too_long == "truncate")
        if self.encoder.revision != self._revision:
            raise RefusedError(f"a worker finds other files in {self._model.name} than the job began with", "model")
        self.encoder.load(device)
        self._turn = threading.Lock()

    def encode(self, part: Part, rows: pa.Table, encode_row: Callable[[int], Values]) -> tuple[pa.Table, list[Any]]:
        """`rows` with their errors and `text_truncated`, and each one's values, or None if it has an error."""
        values: list[Any] = [None] * len(rows)
        truncated: list[bool | None] = [None] * len(rows)
        failures, part.tally.rows = {}, len(rows)
        part.kernel_paths[self.encoder.kernel_path] = True
        # One part at a time, so that each is committed as early as it can be.
        with self._turn:
            for row, error_code in enumerate(rows["error_code"].to_pylist()):
                try:
                    if error_code is None:
                        values[row], truncated[row] = encode_row(row)
                except RowError as error:
                    failures[row] = error
                part.tally.rows_done += 1
        rows = with_failures(rows, failures, "the model")
        return rows.append_column(TRUNCATED, pa.array(truncated, pa.bool_())), values

    def _pin(self, model: ModelConfig) -> None:
        encoder = self.encoder_class(model, False)
        self._model, self._revision = encoder.pinned, encoder.revision
