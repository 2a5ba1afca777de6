"""`draftline train-head`: a job's output folder in, a head's folder out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from draftline.configs import DecodingConfig, EngineSettings
from draftline.console import say
from draftline.engine.backends import resolve
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver.progress import progress_bar
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.manifest import Manifest
from draftline.prompts.conversation import image_paths
from draftline.training.features import Example
from draftline.training.train import REPORT_DRAFTS, Limits, Report, ShowProgress, train_head

_EPOCHS, _MINUTES, _ROWS = 6, 25.0, 50_000
_COLUMNS = ["id", "prompt_token_ids", "token_ids", "finish_reason", "prompt_messages"]


def train_head_from_output(
    output: str, to: str, epochs: int | None = None, max_minutes: float | None = None, max_rows: int | None = None
) -> Report:
    job = OutputFolder.open(output)
    if not job.manifest.has_model:
        raise RefusedError(f"step {job.manifest.name} generates nothing; give the folder of a step that does")
    settings = _engine_settings(job.manifest)
    rows = sum(1 for _ in islice(_examples(job), max_rows or _ROWS))
    if not rows:
        raise RefusedError(
            f"{output} holds no generated rows without images; train on the output of a sampling or beam job"
        )
    folder = _empty_folder(to)
    decoding = job.manifest.config.decoding
    decoding = decoding.override({"n": 1}) if decoding.strategy == "sample" else DecodingConfig(temperature=0)
    limits = Limits(epochs or _EPOCHS, 60 * (max_minutes or _MINUTES), rows)
    with _progress() as progress:
        report = train_head(settings, decoding, islice(_examples(job), rows), folder, limits, progress)
    print(
        f"Trained on {report.examples:,} rows for {report.epochs:g} epochs. On {report.held_out_rows} held-out rows:",
        f"  first drafts that are the model's best token: {report.first_draft_accuracy:.0%}",
        f"  acceptance, with {REPORT_DRAFTS} drafts a step: {report.acceptance:.0%}",
        f"  tokens per step: {report.tokens_per_step:.2f}",
        f"Use it with: --set model.mtp_head={to}",
        sep="\n",
    )
    return report


def _engine_settings(manifest: Manifest) -> EngineSettings:
    """The job's model on this machine's native engine, wherever the job itself ran."""
    if manifest.config.model.api:
        raise RefusedError("a head is trained on its model's weights, but this job's model is behind a URL (model.api)")
    model = manifest.config.model.model_copy(update={"dtype": "auto", "mtp_head": None})
    settings = EngineSettings.parse({"model": model, "engine": {"backend": "native"}})
    if not Checkpoint.open(model).matches(manifest.model_revision):
        raise RefusedError(f"{model.name} has changed since the job ran; restore it, or run the job again")
    return resolve(settings).settings


def _examples(job: OutputFolder) -> Iterator[Example]:
    for table in job.tables(_COLUMNS):
        for row in table.to_pylist():
            # Training reads tokens alone, which say nothing of an image.
            if row["finish_reason"] in ("stop", "length") and not image_paths(
                json.loads(row["prompt_messages"] or "[]")
            ):
                yield Example(row["id"], row["prompt_token_ids"], row["token_ids"])


def _empty_folder(path: str) -> Path:
    if "://" in path:
        raise RefusedError("--to takes a local folder; copy the head elsewhere afterwards")
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RefusedError(f"cannot make the folder {path}: {error.strerror}") from None
    if any(folder.iterdir()):
        raise RefusedError(f"{path} is not empty; give --to a new folder, or remove this one")
    return folder


@contextmanager
def _progress() -> Iterator[ShowProgress]:
    """A bar on a terminal, and elsewhere a line for each tenth of a phase."""
    with progress_bar() as bar:
        task, printed = bar.add_task("", total=1), set()

        def show(phase: str, done: float, note: str) -> None:
            line = f"{phase} {min(done, 1):.0%}: {note}"
            bar.update(task, completed=done, description=line, refresh=True)
            if bar.disable and (phase, int(done * 10)) not in printed:
                printed.add((phase, int(done * 10)))
                say(line)

        yield show
