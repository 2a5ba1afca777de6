"""A checkpoint's config as the shapes and options that the decoder is built from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftline.errors import RefusedError

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_5": "qwen3_5", "qwen3_5_text": "qwen3_5"}
_DEFAULT_HEAD_DIM = {"qwen3": 128, "qwen3_5": 256}


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    recurrent: tuple[bool, ...]
    """For each layer: delta-net, or else attention."""
    heads: int
    kv_heads: int
    head_dim: int
    rope: Mapping[str, Any]
    norm_eps: float
    norm_offset: float
    """Added to the stored norm weights: Qwen3.5 scales by 1 + w."""
    head_norms: bool
    gated_attention: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    delta_net: DeltaNetShape | None
    mtp_layers: int

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Architecture":
        """Read a text config. What the decoder does not implement is refused by name."""
        family = _FAMILIES.get(config.get("model_type", ""))
        if family is None:
            names = ", ".join(config.get("architectures") or [])
            raise _unsupported(
                f"the architecture {config.get('model_type')!r} ({names}), only Llama, Qwen2, Qwen3 and dense Qwen3.5"
            )
        try:
            _refuse_options(config)
            return cls._parse(config, family)
        except KeyError as error:
            raise RefusedError(f"the model's config.json lacks {error}") from None

    @classmethod
    def _parse(cls, config: Mapping[str, Any], family: str) -> "Architecture":
        hybrid = family == "qwen3_5"
        heads, interval = config["num_attention_heads"], config.get("full_attention_interval", 4)
        recurrent = [kind == "linear_attention" for kind in config.get("layer_types") or []] or [
            (layer + 1) % interval > 0 for layer in range(config["num_hidden_layers"])
        ]
        delta_keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            recurrent=tuple(recurrent) if hybrid else (False,) * config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or _DEFAULT_HEAD_DIM.get(family, config["hidden_size"] // heads),
            rope=_parse_rope(config, hybrid),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            norm_offset=float(hybrid),
            head_norms=family in ("qwen3", "qwen3_5"),
            gated_attention=hybrid,
            qkv_bias=family == "qwen2" or bool(config.get("attention_bias")),
            output_bias=family != "qwen2" and bool(config.get("attention_bias")),
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            delta_net=DeltaNetShape(*(config[f"linear_{key}"] for key in delta_keys)) if hybrid else None,
            mtp_layers=config.get("mtp_num_hidden_layers", config.get("num_mtp_layers")) or 0,
        )

    def rotary_table(self, length: int, device: torch.device) -> Tensor:
        """[length, 2, rotated dimensions / 2]: the cosines and sines of every position."""
        rotated = int(self.head_dim * self.rope["partial_rotary_factor"])
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device="cpu") / rotated
        frequencies = 1.0 / self.rope["rope_theta"] ** exponents
        if self.rope["rope_type"] == "llama3":
            # Waves too slow to turn within the original context are stretched, fast ones kept, the rest blended.
            low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
            turns = frequencies * self.rope["original_max_position_embeddings"] / (2 * math.pi)
            frequencies = torch.lerp(
                frequencies / self.rope["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
            )
        # The angles are rounded to float32, as in transformers. NumPy takes their cosines because PyTorch's first
        # threaded call of one in a process can be wrong in the fourth digit (pytorch/pytorch#188792).
        angles = (np.arange(length, dtype=np.float32)[:, None] * frequencies.numpy()).astype(np.float64)
        return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)).to(device)


def _parse_rope(config: Mapping[str, Any], hybrid: bool) -> dict[str, Any]:
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 0.25 if hybrid else 1.0),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **stated,
    }
    if rope["rope_type"] not in ("default", "llama3"):
        raise _unsupported(f"the rope_scaling type {rope['rope_type']!r}")
    if rope["partial_rotary_factor"] != 1 and not hybrid:
        raise _unsupported("partial_rotary_factor in this architecture")
    return rope


def _refuse_options(config: Mapping[str, Any]) -> None:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unsupported(f"hidden_act {config['hidden_act']!r}")
    for key in ("quantization_config", "use_sliding_window", "mtp_use_dedicated_embeddings", "rope_interleaved"):
        if config.get(key):
            raise _unsupported(key)
    if config.get("attn_output_gate") is False:
        raise _unsupported("attn_output_gate: false")
    for kind in config.get("layer_types") or []:
        if kind not in ("full_attention", "linear_attention"):
            raise _unsupported(f"{kind} layers")


def _unsupported(what: str) -> RefusedError:
    return RefusedError(f"the native engine does not support {what}; use another model, or engine.backend: vllm")
