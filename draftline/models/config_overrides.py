"""`model.config_overrides`, merged into a checkpoint's config."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

from draftline.console import first_line
from draftline.errors import RefusedError

Config = dict[str, Any]

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # one setting, under its old and its new name
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # old configs state these beside that section, new ones in it
_ROPE_SCALING = (
    "rope_type",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "low_freq_factor",
    "high_freq_factor",
    "short_factor",
    "long_factor",
)
_ALWAYS_KNOWN = (*_ROPE_SECTIONS, *_ROPE_BASICS, "max_position_embeddings", "quantization_config")


def apply_overrides(stored: Config, overrides: Mapping[str, Any]) -> Config:
    """A multimodal config takes its language model's keys with or without `text_config` around them."""
    config = deepcopy(stored)
    text = config.get("text_config") or config
    if overrides:
        changes = deepcopy(dict(overrides))
        nested = _section(changes.pop("text_config", {}), "text_config")
        if text is not config:
            outer = {key: value for key, value in changes.items() if key in config}
            _merge(config, outer)
            changes = {key: value for key, value in changes.items() if key in text or key not in outer}
        _override_text(text, changes | nested, text.get("model_type") or config.get("model_type"))
    _extend_context(text)
    return config


def differences(stored: Config, config: Config) -> Config:
    """The keys of `config` that differ, each with its whole value. Only `text_config` is compared key by key."""
    changed = {key: value for key, value in config.items() if key not in stored or stored[key] != value}
    if "text_config" in changed:
        changed["text_config"] = differences(stored["text_config"], config["text_config"])
    return changed


def with_defaults(text: Config, model_type: str | None) -> Config:
    """The config as transformers completes it; empty for a model that only vLLM knows."""
    from transformers import CONFIG_MAPPING

    if model_type is None or model_type not in CONFIG_MAPPING:
        return {}
    try:
        return dict(CONFIG_MAPPING[model_type](**deepcopy(text)).get_text_config().to_dict())
    except Exception as error:
        reason = first_line(error.__cause__ or error)
        raise RefusedError(f"the model's config, with any model.config_overrides, is not valid: {reason}") from None


def _override_text(text: Config, changes: Config, model_type: str | None) -> None:
    _refuse_unknown(changes, {*text, *with_defaults(text, model_type), *_ALWAYS_KNOWN}, "key")
    trained_length = text.get("max_position_embeddings")
    rope_changes = {key: changes.pop(key) for key in _ROPE_BASICS if key in changes}
    for name in _ROPE_SECTIONS:
        if name in changes:
            rope_changes |= _section(changes.pop(name) or {"rope_type": "default"}, name)
    _merge(text, changes)
    if rope_changes:
        rope = with_defaults(text, model_type).get("rope_parameters") or _stated_rope(text)
        _override_rope(rope, rope_changes, trained_length)
        for key in (*_ROPE_SECTIONS, *_ROPE_BASICS):
            text.pop(key, None)
        text["rope_parameters"] = rope
    with_defaults(text, model_type)  # transformers checks the values


def _override_rope(rope: Config, changes: Config, trained_length: int | None) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if "full_attention" in rope:  # a section for each layer type; a longer context concerns only the global layers
        for layer_type in rope.keys() & changes.keys():
            _override_rope(rope[layer_type], _section(changes.pop(layer_type), layer_type), trained_length)
        rope = rope["full_attention"]
    if "type" in changes:
        changes.setdefault("rope_type", changes.pop("type"))
    _refuse_unknown(changes, {*rope, *_ROPE_BASICS, *_ROPE_SCALING}, "RoPE parameter")
    old_type = rope.pop("type", "default")
    old_type = rope.setdefault("rope_type", old_type)
    if changes.get("rope_type", old_type) != old_type:
        _refuse_unknown([changes["rope_type"]], ["default", *ROPE_INIT_FUNCTIONS], "rope_type")
        for key in _ROPE_SCALING:
            rope.pop(key, None)
    rope |= changes
    if rope["rope_type"] == "default" and "factor" in changes:
        raise RefusedError("model.config_overrides gives a RoPE factor but no rope_type, such as yarn")
    if rope["rope_type"] == "yarn":
        if not isinstance(rope.get("factor"), int | float) or rope["factor"] < 1:
            raise RefusedError("model.config_overrides: YaRN needs a factor, which is a number of at least 1")
        if not isinstance(rope.setdefault("original_max_position_embeddings", trained_length), int):
            raise RefusedError("model.config_overrides: YaRN needs original_max_position_embeddings, an integer")


def _extend_context(text: Config) -> None:
    """Raises the stated context to what YaRN allows.

    Model cards switch YaRN on and leave the stated context as it was, but transformers and vLLM go by that.
    """
    rope = _stated_rope(text)
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type", rope.get("type")) == "yarn":
        extended = int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0))
        if extended > (text.get("max_position_embeddings") or 0):
            text["max_position_embeddings"] = extended


def _stated_rope(text: Config) -> Config:
    basics = {key: text[key] for key in _ROPE_BASICS if key in text}
    return basics | (text.get("rope_scaling") or text.get("rope_parameters") or {})


def _merge(target: Config, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        else:
            target[key] = value


def _section(value: Any, name: str) -> Config:
    if not isinstance(value, Mapping):
        raise RefusedError(f"model.config_overrides: {name} must be a mapping")
    return dict(value)


def _refuse_unknown(keys: Iterable[Any], known: Collection[str], what: str) -> None:
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
            raise RefusedError(f"model.config_overrides: this model has no {what} {key!r}{hint}")
