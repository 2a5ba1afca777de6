"""The whole of `draftline train-head`: read the examples, fit a head, save it and measure it on held-out rows."""

import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.configs import DecodingConfig, EngineSettings, SpeculationConfig
from draftline.decoding.types import Request
from draftline.engine.native.engine import NativeEngine
from draftline.engine.native.loading import load_decoder, prepare_parts
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.head_files import HeadConfig, save_head
from draftline.training.features import Example, FeatureStore
from draftline.training.trainer import Trainer

REPORT_DRAFTS = 4
_HELD_OUT_ROWS, _HELD_OUT_EVERY = 32, 10
_READING_ENDS, _TRAINING_ENDS = 0.4, 0.92  # as shares of the time allowed

ShowProgress = Callable[[str, float, str], None]
"""Called with the phase, the share of it that is done, and a note."""


@dataclass(frozen=True)
class Limits:
    epochs: int
    seconds: float
    examples: int
    """How many will be offered, for the progress bar."""


@dataclass(frozen=True)
class Report:
    examples: int
    epochs: float
    held_out_rows: int
    first_draft_accuracy: float
    acceptance: float = 0.0
    """Of `REPORT_DRAFTS` drafts a step, in the engine itself, on the held-out prompts."""
    tokens_per_step: float = 0.0


def train_head(
    settings: EngineSettings,
    decoding: DecodingConfig,
    examples: Iterable[Example],
    folder: Path,
    limits: Limits,
    progress: ShowProgress,
) -> Report:
    started = time.monotonic()
    checkpoint, decoder = load_decoder(settings)
    with tempfile.TemporaryFile(dir=folder) as file:  # beside the head, since /tmp may be held in memory
        store = FeatureStore(decoder, file)
        count, training, held_out, prompts = _read(store, examples, limits, started, progress)
        trainer = Trainer(decoder, store)
        seconds = max(started + _TRAINING_ENDS * limits.seconds - time.monotonic(), limits.seconds / 4)
        epochs = trainer.fit(
            training, limits.epochs, seconds, lambda done, loss: progress("Training", done, f"loss {loss:.2f}")
        )
        accuracy = trainer.first_draft_accuracy(held_out)
        draft_temperature = trainer.best_draft_temperature(held_out, decoding.temperature or 1.0)
    report = Report(count, round(epochs, 2), len(prompts), accuracy)
    config = HeadConfig(
        model=settings.model.name,
        model_fingerprint=checkpoint.weights_fingerprint,
        mtp_num_hidden_layers=1,
        draft_vocab_size=len(trainer.draft_token_ids),
        draft_temperature=draft_temperature,
    )
    save_head(folder, config, trainer.tensors(), trainer.draft_token_ids)
    progress("Measuring", 0, f"{len(prompts)} held-out prompts")
    counts = _try_out(settings, checkpoint, decoder, folder, [Request(e.id, e.prompt, decoding) for e in prompts])
    return replace(
        report,
        acceptance=counts["accepted_tokens"] / max(counts["drafted_tokens"], 1),
        tokens_per_step=counts["generated_tokens"] / max(counts["verified_steps"], 1),
    )


def _read(
    store: FeatureStore, examples: Iterable[Example], limits: Limits, started: float, progress: ShowProgress
) -> tuple[int, list[int], list[int], list[Example]]:
    """Fill the store.

    Gives the number of examples to train on, their pieces, the held-out pieces, and one example of each held-out row.
    """
    training: list[int] = []
    held_out: list[int] = []
    held_rows: dict[str, Example] = {}
    rows, read, trained_on, previous = 0, 0, 0, None
    for example in examples:
        if len(example.output) < 2:
            continue
        if example.id != previous:  # a row's samples all go one way
            rows, previous = rows + 1, example.id
            if rows % _HELD_OUT_EVERY == 2 and len(held_rows) < _HELD_OUT_ROWS:
                held_rows[example.id] = example
        (held_out if example.id in held_rows else training).extend(store.add(example))
        read, trained_on = read + 1, trained_on + (example.id not in held_rows)
        elapsed = (time.monotonic() - started) / (_READING_ENDS * limits.seconds)
        progress("Reading", max(read / limits.examples, elapsed), f"{read} examples")
        if elapsed >= 1 and held_out:
            break
    if not held_out:
        raise RefusedError("training needs at least two rows of two or more generated tokens; hundreds work best")
    return trained_on, training, held_out, list(held_rows.values())


def _try_out(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    decoder: Decoder,
    folder: Path,
    requests: list[Request],
) -> dict[str, float]:
    """The engine's counts after running `requests` with the head as it was saved."""
    speculation = SpeculationConfig(method="mtp", max_draft_tokens=REPORT_DRAFTS, adaptive=False)
    with_head = replace(checkpoint, model=checkpoint.model.model_copy(update={"mtp_head": str(folder)}))
    engine = NativeEngine(prepare_parts(settings.model_copy(update={"speculation": speculation}), with_head, decoder))
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return engine.stats()
