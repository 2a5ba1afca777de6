"""`draftline run --dry-run`: the plan and the first prompts. It starts no Ray, loads no weights and writes nothing."""

from dataclasses import replace

from draftline.actors.pool import gpus_per_actor
from draftline.configs import JobConfig
from draftline.configs.recipe import Step
from draftline.console import show
from draftline.decoding.types import Request, Result
from draftline.engine.backends import Hardware
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver.plan import checked_survey, choose
from draftline.pipelines.driver.resume import find_input, keep_resolved, refuse_changes
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.store.folder import refuse_occupied
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location, storage_refusals
from draftline.prompts.rows import RowEncoder

_ROWS_COUNTED = 1000
_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 2000


def preview_job(config: JobConfig, *, limit: int | None = None) -> None:
    with storage_refusals():
        location = Location.parse(config.output.path) if config.output.path else None
        output = JobOutput.find(location) if location else None
        [step], files = find_input([Step(config)], location, output)
        config, folder = step.config, output.folders[0] if output else None
        if output and folder:
            refuse_changes(output, [step], files, limit)
            config = keep_resolved(folder.manifest, config)
            show(JobReport.of(output, output.inventories()).describe())
        elif location:
            refuse_occupied(location)
        survey = checked_survey(files, config, limit)
        actors, rows_per_part = config.cluster.actors or 1, config.output.rows_per_part
        plan = folder.manifest.plan if folder else survey.plan(config.decoding, rows_per_part, actors)
        rows = RowReader(config).read(files.first_rows(plan, _ROWS_COUNTED))
        skipped = files.skipped
    checkpoint = Checkpoint.open(config.model)
    encoder = RowEncoder(checkpoint, config.input)
    here = Hardware.here(config.engine_settings())
    choice = choose(config, survey.decodings, replace(here, gpu=gpus_per_actor(config, here.gpu) > 0))

    show(f"Model    {config.model.name} ({choice.dtype}, a context of {checkpoint.max_length:,} tokens)")
    show(f"Backend  {choice.backend}: {choice.reason}", *files.describe(plan))
    for warning in [*survey.warnings, *(f"{name} is of another format, so it is skipped" for name in skipped[:5])]:
        show(f"warning: {warning}")
    encoded = [encoder.encode(row) for row in rows]
    requests = [each for each in encoded if isinstance(each, Request)]
    failures = [each for each in encoded if isinstance(each, Result)]
    for note in dict.fromkeys(note for request in requests for note in request.notes):
        show(f"warning: {note}")
    if requests:
        show(*_token_counts(requests, len(rows), plan.rows_total))
    if failures:
        show(f"Errors   {len(failures):,} of the first {len(rows):,} rows would be error rows, such as")
        show(*(f"         {failure.error}" for failure in failures[:_ROWS_SHOWN]))
    for request in requests[:_ROWS_SHOWN]:
        text = checkpoint.tokenizer.decode(request.prompt_token_ids, clean_up_tokenization_spaces=False)
        show(f"\n--- {request.id} ({len(request.prompt_token_ids):,} tokens)\n{_shortened(text)}")


def _token_counts(requests: list[Request], counted: int, total: int) -> list[str]:
    lengths = [len(request.prompt_token_ids) for request in requests]
    most = sum(each.decoding.n * each.decoding.max_tokens for each in requests if each.decoding.strategy != "score")
    about = "" if counted == total else "about "
    return [
        f"Tokens   prompts have {min(lengths):,} to {max(lengths):,}, and {sum(lengths) / len(lengths):,.0f} on average"
        + ("" if counted == total else f", in the first {counted:,} rows"),
        f"         {about}{sum(lengths) * total // counted:,} in all prompts, "
        f"and at most {about}{most * total // counted:,} to generate",
    ]


def _shortened(text: str) -> str:
    half = _CHARACTERS_SHOWN // 2
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}"
