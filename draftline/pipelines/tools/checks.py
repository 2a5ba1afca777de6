"""What `call_tools` refuses before a run, and what keeps a stored run of tools from being copied."""

from collections.abc import Iterator
from typing import Any

from draftline.configs import DecodingConfig, Settings
from draftline.decoding.types import Result
from draftline.errors import RefusedError
from draftline.pipelines.functions.builtins import BUILT_IN
from draftline.pipelines.generation.settings import GenerateConfig
from draftline.pipelines.store.manifest import FUNCTIONS, Manifest, changed
from draftline.pipelines.tools.toolbox import Toolbox, decoding_problem
from draftline.prompts.conversation import Message, assistant_turn, call_id
from draftline.prompts.rows import Encoder, Row

TOOL_TIMEOUT = "functions.timeout_s"
"""Its key in a manifest's fingerprint. The model reads that a call took too long, so the limit decides its rows."""
_FORCING_FIELDS = ("response_format", "structured_outputs", "json_schema", "regex", "grammar", "ebnf", "tool_choice")


def check_tool_keys(config: GenerateConfig, settings: Settings) -> None:
    if not config.call_tools:
        if "max_turns" in config.model_fields_set:
            raise RefusedError("max_turns needs call_tools", "max_turns")
        return
    if config.tools:
        raise RefusedError(
            "call_tools offers its functions as the tools, and could run no other; remove tools", "tools"
        )
    if len(set(config.call_tools)) < len(config.call_tools):
        raise RefusedError("call_tools names a function twice", "call_tools")
    if problem := decoding_problem(settings.decoding):
        raise RefusedError(problem, "call_tools")
    for key, value in settings.model.api.extra_body.items() if settings.model.api else ():
        if (key in _FORCING_FIELDS or key.startswith("guided_")) and value not in (None, "auto", {"type": "text"}):
            raise RefusedError(
                f"call_tools cannot be used with model.api.extra_body.{key}, which takes from the model the choice "
                "between a call and an answer; remove it here, and ask for that form in a later step",
                "call_tools",
            )


def check_template(encoder: Encoder, toolbox: Toolbox) -> None:
    """Refuses a model that could not be shown the tools, or a call's result."""

    def problem(prompt: str | list[Message]) -> str | None:
        request = encoder.encode(toolbox.offered_to(Row("sample", "", DecodingConfig(), prompt), runs_calls=True))
        return request.error_message if isinstance(request, Result) and request.error_code == "invalid_row" else None

    name = toolbox.tools[0]["function"]["name"]
    question = {"role": "user", "content": "Hello"}
    result = {"role": "tool", "tool_call_id": call_id(0), "name": name, "content": "Done"}
    calls = [assistant_turn({"tool_calls": [{"name": name, "arguments": "{}"}]}), assistant_turn({"content": name})]
    found = [problem([question, call, result]) for call in calls]
    if cause := problem(question["content"]) or (all(found) and found[-1]):
        raise RefusedError(f"call_tools cannot be used: {cause}", "call_tools")


def tool_changes(old: Manifest, new: Manifest) -> Iterator[str]:
    """Why a stored run of tools may go otherwise now, though its first turn would not."""
    before, now = _identity(old), _identity(new)
    for key in ("call_tools", "max_turns", TOOL_TIMEOUT, "input.special_tokens"):
        yield from changed(key, before.get(key), now.get(key))
    if before.get(FUNCTIONS) != now.get(FUNCTIONS):
        yield "the functions that its tools ran have changed"


def _identity(manifest: Manifest) -> dict[str, Any]:
    step = manifest.step.model_dump() if manifest.step else {}
    if not step.get("call_tools"):
        return {}
    runs_own_code = not set(step["call_tools"]) <= BUILT_IN.keys()
    encoding = {"input.special_tokens": manifest.input.special_tokens}
    return step | encoding | manifest.fingerprint | ({} if runs_own_code else {FUNCTIONS: None})
