"""`kind: generate`: sample, search or score with a language model."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.actors.model import Loader
from draftline.configs import DecodingConfig, Settings
from draftline.engine.api.requests import Journal
from draftline.engine.backends import Hardware
from draftline.engine.source import LocalSource, ModelSource
from draftline.errors import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.generation.images import shown_columns
from draftline.pipelines.generation.prompting import Prompting
from draftline.pipelines.generation.rounds import Rounds
from draftline.pipelines.generation.settings import (
    GenerateConfig,
    as_begun,
    choose_backend,
    engine_changes,
    model_changes,
    pinned,
    precision,
    step_settings,
)
from draftline.pipelines.input.columns import check_named_columns, check_prompt_source
from draftline.pipelines.input.source import SourceRows, Survey
from draftline.pipelines.input.source_rows import BATCH
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part
from draftline.pipelines.store.manifest import Manifest, section_changes
from draftline.pipelines.store.rows import UNFINISHED
from draftline.pipelines.tools.checks import TOOL_TIMEOUT, check_template, check_tool_keys
from draftline.pipelines.tools.local_turns import LocalTurns
from draftline.pipelines.tools.loop import ToolLoop
from draftline.pipelines.tools.remote_turns import RemoteTurns
from draftline.pipelines.tools.toolbox import Toolbox
from draftline.prompts.layouts import final_assistant_refusal
from draftline.prompts.rows import Encoder, Row

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig

# Few rows draw all of `max_n`, and small parts are slow, so at worst a part may be this many times the usual size.
_UNTIL_SLACK = 4


class Generate(Step[GenerateConfig]):
    Config = GenerateConfig
    branches = True
    settings: Settings

    def __init__(self, config: GenerateConfig, job: "JobConfig", earlier: Mapping[str, Step[Any]]) -> None:
        super().__init__(config, job, earlier)
        self._continued = self._step_continued(earlier)
        continued = self._continued.settings.input if self._continued else None
        self.settings = step_settings(job.sections(), job.model, config, is_later=self.depth > 0, continued=continued)
        self._check_keys()
        check_tool_keys(config, self.settings)
        self._tool_timeout_s = job.functions.timeout_s
        self.toolbox: Toolbox | None = None
        """From `bind` on: the functions that its prompts offer as tools."""

    @classmethod
    def unused_keys(cls, stored: Mapping[str, Any]) -> Collection[str]:
        return () if stored.get("call_tools") else ("max_turns",)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("prompting", "_turns")}

    @property
    def only_scores(self) -> bool:
        return self.settings.decoding.strategy == "score"

    @property
    def model_key(self) -> Hashable:
        return self.settings.engine_settings().model_dump_json(), self.settings.cluster

    @property
    def account(self) -> tuple[str, str] | None:
        """The server and the model that its tokens are paid to, if any."""
        model = self.settings.model
        return (model.api.url, model.name) if model.api else None

    @cached_property
    def prompting(self) -> Prompting:
        return Prompting(
            self.settings.input,
            self.settings.decoding,
            self.path,
            depth=self.depth,
            continuations=self.config.continuations or (),
            history=self.config.history,
            replaces_system=self.config.system is not None,
        )

    def check(self, loader: Loader) -> None:
        super().check(loader)
        settings, source = self.settings, loader.source(self.settings)
        self.settings = settings.model_copy(update={"decoding": source.settled(settings.decoding, settings.input)})
        try:  # whatever no backend could run is refused before the cluster is known
            choose_backend(self.settings, [], Hardware(gpu=False))
        except RefusedError:
            choose_backend(self.settings, [], Hardware(gpu=True))
        self.encoder(source)
        _ = self.prompting  # making it checks the templates
        self._chats = bool(settings.input.chat and source.has_chat_template)
        self._can_see = source.can_see
        if self._continued and not (self._chats and self._continued._chats):
            raise RefusedError(f"history needs a chat template, both here and in step {self.config.history}")

    def resume(self, stored: Manifest) -> Iterator[str]:
        self.settings = as_begun(self.settings, stored.config)
        yield from model_changes(stored, self.settings)
        yield from engine_changes(stored.config, self.settings)
        yield from section_changes(
            "decoding", stored.config.decoding, self.settings.decoding, ["prompt_lookup_num_tokens"]
        )
        yield from super().resume(stored)

    def fingerprint(self) -> dict[str, Any]:
        return {TOOL_TIMEOUT: self._tool_timeout_s} if self.config.call_tools else {}

    def check_input(self, survey: Survey) -> Sequence[str]:
        config, files = self.settings.input, [file for file in survey.files if file.rows]
        if config.template is None and config.final_assistant is None and survey.final_assistants:
            raise final_assistant_refusal(survey.final_assistants)
        self.image_columns(survey.schema.names)
        if self.name and config.template is not None:
            check_named_columns(config, survey.schema.names)
        elif all(file.format != BATCH for file in files):
            check_prompt_source(config, survey.schema.names)
        lacking = [file.name for file in files if not (config.template or file.prompt_column or file.format == BATCH)]
        return [f"{name} has no prompt column, so its rows will be error rows" for name in lacking]

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        self.prompting.check(self.inputs)
        if self.config.call_tools:
            self.toolbox = Toolbox(self.config.call_tools, functions)
        elif self._continued and "tools" not in self.config.model_fields_set:
            self.toolbox = self._continued.toolbox  # a conversation keeps its tools
        return ()

    def resolve(self, hardware: Hardware, decodings: Sequence[DecodingConfig], loader: Loader) -> None:
        source = loader.source(self.settings)
        resolved = choose_backend(self.settings, [] if self.depth else decodings, hardware)
        self.settings = pinned(self.settings, source, resolved)
        if self.toolbox and self.config.call_tools:
            check_template(self.encoder(source), self.toolbox)
        self._can_see = source.can_see
        self._resolved = {
            "model_revision": source.revision,
            "backend_reason": resolved.reason,
            "reproducible": resolved.reproducible,
        }

    def manifest_fields(self) -> dict[str, Any]:
        return super().manifest_fields() | self._resolved

    def describe(self) -> list[str]:
        model = self.settings.model
        return [
            f"Model    {model.name} ({model.api.url if model.api else precision(model)})",
            f"Backend  {self.settings.engine.backend}: {self._resolved['backend_reason']}",
        ]

    def fan_out(self) -> tuple[int, int]:
        drawn, until = len(self.config.continuations or []) or self.settings.decoding.n, self.config.until
        if until is None:
            return drawn, drawn
        kept = min(until.max_n, until.kept + drawn - 1)  # a row stops with the round that gives it enough
        return max(kept, until.max_n // _UNTIL_SLACK), kept

    def image_columns(self, columns: Sequence[str]) -> list[str]:
        """Those of the input's `columns` whose images its prompts get."""
        follows_reply = any(isinstance(step, Generate) for step in self.ancestors)
        return shown_columns(
            self.settings,
            columns,
            can_see=self._can_see,
            follows_reply=follows_reply,
            has_history=bool(self._continued),
        )

    def rows(self, given: pa.Table, source: SourceRows) -> list[Row]:
        """The prompts for the rows that this step has read."""
        images = self.image_columns(source.inputs.type.names)
        rows = self.prompting.rows(self.parent.child_ids(given).to_pylist(), given, source, images)
        if self.toolbox:
            return [self.toolbox.offered_to(row, runs_calls=bool(self.config.call_tools)) for row in rows]
        return rows

    def tool_loop(self, source: ModelSource, journal: Journal | None) -> ToolLoop | None:
        if not (self.toolbox and self.config.call_tools):
            return None
        if not isinstance(source, LocalSource):
            return ToolLoop(self.toolbox, RemoteTurns(self.encoder(source, journal)), self.config.max_turns)
        if "_turns" not in vars(self):  # making it tries out the chat template
            self._turns = LocalTurns(source.checkpoint, self.settings.input)
        return ToolLoop(self.toolbox, self._turns, self.config.max_turns)

    def encoder(self, source: ModelSource, journal: Journal | None = None) -> Encoder:
        return source.encoder(self.settings.input, self.settings.decoding, journal)

    def run(self, part: Part) -> pa.Table:
        assert part.model
        return Rounds(self, part, part.model).run()

    def default_drops(self, table: pa.Table) -> pa.ChunkedArray | None:
        if not self.name:  # a plain job has no verdicts of its own
            return None
        return pa.array(UNFINISHED.values()).take(pc.index_in(table["finish_reason"], pa.array(UNFINISHED)))

    def _step_continued(self, earlier: Mapping[str, Step[Any]]) -> "Generate | None":
        if (name := self.config.history) is None:
            return None
        if name not in self.path:
            raise RefusedError(
                f"history must name a step that its rows came through ({', '.join(self.path) or 'none did'})"
            )
        step = earlier[name].maker
        while not step.branches and step.ancestors:  # a union's first member stands for it
            step = step.sources[0].maker
        if not isinstance(step, Generate) or step.only_scores:
            raise RefusedError(f"history names {name}, whose rows have no reply; name a step that writes one")
        return step

    def _check_keys(self) -> None:
        config, decoding = self.config, self.settings.decoding
        if self.depth and config.model_fields_set - {"name", "source"} in ({"keep"}, {"columns"}, {"keep", "columns"}):
            raise RefusedError(
                "it has only columns or keep, but would generate a new reply for every row; "
                "set kind: compute, or kind: generate if that is meant"
            )
        makers = [step for step in self.ancestors[1:] if step.branches]
        repeats_prompt = all(isinstance(step, Generate) and step.settings.input.template is None for step in makers)
        if (config.history and config.template is None) or (
            self.settings.input.template is None and not repeats_prompt
        ):
            raise RefusedError("it needs a template")
        if config.continuations and decoding.strategy != "score":
            raise RefusedError("continuations need decoding.strategy: score")
        if config.until and decoding.strategy != "sample":
            raise RefusedError(f"until draws more samples, so it cannot be used with strategy: {decoding.strategy}")
        if config.until and config.until.max_n < decoding.n:
            raise RefusedError(f"until.max_n ({config.until.max_n}) cannot be below decoding.n ({decoding.n})")
