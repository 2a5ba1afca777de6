"""A trained MTP head's folder: `config.json` and `head.safetensors`, named as in Qwen3.5's checkpoints."""

import json
from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from draftline.errors import RefusedError
from draftline.models.architecture import LayerSpec
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.mtp import DEFAULT_DRAFT_TEMPERATURE, MtpHead
from draftline.models.weights import Weights

FORMAT_VERSION = 1
_CONFIG, _WEIGHTS = "config.json", "head.safetensors"


class HeadConfig(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    model_fingerprint: str
    mtp_num_hidden_layers: PositiveInt
    draft_vocab_size: PositiveInt
    draft_temperature: float = Field(DEFAULT_DRAFT_TEMPERATURE, ge=0, allow_inf_nan=False)


def save_head(folder: Path, config: HeadConfig, tensors: dict[str, Tensor], draft_token_ids: Tensor) -> None:
    """The config is written last, so a folder that has one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CONFIG).unlink(missing_ok=True)
    save_file({**tensors, "draft_token_ids": draft_token_ids}, folder / _WEIGHTS)
    (folder / _CONFIG).write_text(config.model_dump_json(indent=2) + "\n")


def read_head_config(folder: str | Path) -> HeadConfig:
    try:
        values = json.loads((Path(folder).expanduser() / _CONFIG).read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise RefusedError(f"the head in {folder} has format version {values['format_version']}; upgrade Draftline")
        return HeadConfig.model_validate(values)
    except (OSError, KeyError, TypeError, json.JSONDecodeError, ValidationError):
        raise RefusedError(
            f"{folder} holds no MTP head; model.mtp_head takes a folder from `draftline train-head`"
        ) from None


def load_head(checkpoint: Checkpoint, decoder: Decoder) -> MtpHead | None:
    """The head that the settings name, else the checkpoint's own, if it has one."""
    folder = checkpoint.model.mtp_head
    if folder is None:
        layers, weights = decoder.architecture.mtp_layers, decoder.loader.weights
        return MtpHead(decoder, weights, layers) if layers and "mtp.fc.weight" in weights else None
    config = read_head_config(folder)
    if config.model_fingerprint != checkpoint.weights_fingerprint:
        raise RefusedError(
            f"the MTP head in {folder} was trained for another model ({config.model}), whose weights differ from "
            f"those of {checkpoint.model.name}; train one for this model with `draftline train-head`"
        )
    own = Weights.from_files([Path(folder).expanduser() / _WEIGHTS])
    attention, mlp = decoder.architecture.trained_head_layer
    layers = (LayerSpec(attention, (mlp,)),) * config.mtp_num_hidden_layers
    token_ids = own.get("draft_token_ids", config.draft_vocab_size)
    return MtpHead(decoder, own, layers, token_ids, config.draft_temperature)
