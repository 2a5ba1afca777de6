"""`--dry-run` of a recipe: the first step as any job's, then each step on a row with stand-in replies."""

from collections.abc import Sequence

import pyarrow as pa

from draftline.configs import JobConfig
from draftline.configs.recipe import Step, split_steps
from draftline.console import show
from draftline.decoding.types import Candidate, Request, Result
from draftline.engine.table import results_table
from draftline.errors import shortened
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver.plan import checked_survey, refuse_on_any_hardware
from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.driver.resume import find_input, refuse_changes
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.input.files import find_files
from draftline.pipelines.recipe.plan import check_before_input, input_schemas, widest
from draftline.pipelines.recipe.rows import StepRows, UnitRows
from draftline.pipelines.steps.columns import StepColumns
from draftline.pipelines.store.folder import refuse_occupied
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location, storage_refusals
from draftline.prompts.rows import RowEncoder

_ROWS_TRIED = 20
_CHARACTERS_SHOWN = 2000


def preview_recipe(config: JobConfig, *, limit: int | None = None) -> None:
    steps = split_steps(config)
    checkpoints = []
    for step in steps:
        with step.named():
            checkpoints.append(Checkpoint.open(step.config.model))
            refuse_on_any_hardware(step.config)
    check_before_input(steps, checkpoints)
    with storage_refusals():
        location = Location.parse(config.output.path) if config.output.path else None
        output = JobOutput.find(location) if location else None
        steps, files = find_input(steps, location, output)
        first = steps[0].config
        if output:
            refuse_changes(output, steps, files, limit)
            show(JobReport.of(output, output.inventories()).describe())
        elif location:
            refuse_occupied(location)
        survey = checked_survey(files, first, limit)
        schemas = input_schemas(steps, survey.schema)
        plan = (
            output.folders[0].manifest.plan
            if output
            else survey.plan(widest(steps).decoding, first.output.rows_per_part, first.cluster.actors or 1)
        )
        given = files.first_rows(plan, _ROWS_TRIED)
    unnamed = first.output.model_copy(update={"path": None, "rows_per_part": plan.rows_per_part})
    alone = first.model_copy(update={"output": unnamed})
    if output and find_files(first.input, None)[0] != files.files:  # the output lies inside the input folder
        named = first.input.model_copy(update={"paths": [str(file.location) for file in files.files]})
        alone = alone.model_copy(update={"input": named})
    preview_job(alone, limit=limit)

    source, parts = given.sources[0], dict[str, pa.Table]()
    for step, schema, checkpoint in zip(steps, schemas, checkpoints, strict=True):
        assert step.rules
        with step.named():
            reader, encoder = StepRows(step, schema), RowEncoder(checkpoint, step.config.input)
        rows = reader.from_parent(source, parts[step.path[-1]]) if step.path else reader.from_input(given)
        encoded = [encoder.encode(row) for row in rows.rows]
        show("", *_describe(step, encoded, checkpoint))
        parts[step.rules.name] = _stand_in_part(step, schema, rows, encoded, encoder)


def _describe(step: Step, encoded: Sequence[Request | Result], checkpoint: Checkpoint) -> list[str]:
    assert step.rules
    rules, decoding = step.rules, step.config.decoding
    how = "score" if decoding.strategy == "score" else f"{decoding.strategy}, n = {decoding.n}"
    until = f", until {rules.until.kept} are kept or {rules.until.max_n} drawn" if rules.until else ""
    lines = [f"=== Step {rules.name}, from {rules.parent}: {step.config.model.name} ({how}{until})"]
    lines += [f"column   {name} = {text}" for name, text in rules.columns.items()]
    lines += [f"keep     {rules.keep}"] if rules.keep else []
    if request := next((each for each in encoded if isinstance(each, Request)), None):
        text = checkpoint.tokenizer.decode(request.prompt_token_ids, clean_up_tokenization_spaces=False)
        return [*lines, f"--- {request.id}", shortened(text, _CHARACTERS_SHOWN)]
    errors = [each.error for each in encoded if isinstance(each, Result)]
    return [*lines, f"warning: no prompt to show, given stand-in replies ({errors[0] if errors else 'no rows'})"]


def _stand_in_part(
    step: Step, schema: pa.Schema, rows: UnitRows, encoded: Sequence[Request | Result], encoder: RowEncoder
) -> pa.Table:
    """One kept candidate for each row. Its text, and each text column, names what would stand there."""
    assert step.rules
    name = step.rules.name

    def result(request: Request) -> Result:
        text = f"[{name}.content]"
        candidate = Candidate(request.id, 0, text, [0], [0.0], None, 0.0, 0.0, "stop", request.prompt_token_ids)
        return encoder.finish(request, Result(request.id, [candidate]))

    results = [each if isinstance(each, Result) else result(each) for each in encoded]
    table = results_table(results, rows.inputs).append_column("root_id", rows.root_ids)
    usable = table["error_code"].is_null()
    table = StepColumns(step.rules, step.path, schema).add_to(table).drop_columns("kept").append_column("kept", usable)
    for column in step.rules.columns:
        if table[column].type == pa.string():
            labels = pa.array([f"[{name}.{column}]"] * len(table), pa.string())
            table = table.set_column(table.schema.get_field_index(column), column, labels)
    return table
