"""Checking a job's settings against the columns that its input has."""

from draftline.configs import InputConfig
from draftline.prompts.columns import find_column, image_columns, missing_column, prompt_candidates
from draftline.prompts.template import Template

_OPTIONAL_COLUMNS = (
    *("continuation_column", "context_column", "system_column", "history_column", "image_column"),
    *("tools_column", "chat_template_kwargs_column"),
)


def check_named_columns(config: InputConfig, columns: list[str]) -> None:
    """Refuse settings that name a column which is not there."""
    names = tuple(columns)
    for key in _OPTIONAL_COLUMNS:
        named = getattr(config, key)
        if named not in (None, InputConfig.model_fields[key].default) and not find_column(names, (named,)):
            raise missing_column(f"no column is named {named!r}", columns, f"correct input.{key}")


def check_prompt_source(config: InputConfig, columns: list[str]) -> None:
    """Refuse settings under which no row with these columns could have its whole prompt."""
    check_named_columns(config, columns)
    names = tuple(columns)
    if config.template is not None:
        for variable in Template(config.template, needs_column=not image_columns(config, names)).variables:
            if not find_column(names, (variable,)):
                raise missing_column(f"input.template uses {variable!r}, which is no column", columns, "correct it")
    elif not find_column(names, prompt_candidates(config)):
        wanted = " or ".join(map(repr, prompt_candidates(config)))
        raise missing_column(f"no column is named {wanted}", columns, "set input.prompt_column or input.template")
