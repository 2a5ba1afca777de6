"""Checking a job's settings against the columns that its input has."""

from draftline.configs import InputConfig
from draftline.prompts.columns import find_column, missing_column, prompt_candidates
from draftline.prompts.template import Template

_OPTIONAL_COLUMNS = ("continuation_column", "context_column", "tools_column", "chat_template_kwargs_column")


def check_prompt_source(config: InputConfig, columns: list[str]) -> None:
    """Refuse settings under which no row with these columns could have a prompt, or a column that they name."""
    for key in _OPTIONAL_COLUMNS:
        named = getattr(config, key)
        if named not in (None, InputConfig.model_fields[key].default) and not find_column(tuple(columns), (named,)):
            raise missing_column(f"no column is named {named!r}", columns, f"correct input.{key}")
    if config.template is not None:
        for variable in Template(config.template).variables:
            if not find_column(tuple(columns), (variable,)):
                raise missing_column(f"input.template uses {variable!r}, which is no column", columns, "correct it")
    elif not find_column(tuple(columns), prompt_candidates(config)):
        names = " or ".join(map(repr, prompt_candidates(config)))
        raise missing_column(f"no column is named {names}", columns, "set input.prompt_column or input.template")
