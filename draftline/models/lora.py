"""Merging a PEFT LoRA into a checkpoint's tensors as they are read: W + scale * B @ A, in float32."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from draftline.errors import RefusedError
from draftline.models.adapter import Adapter
from draftline.models.tensor_files import Readers, open_tensors, text_model_name

# Options that are implemented here, that show in the adapter's tensors, or that matter only in training.
# Any other that is switched on is refused, so a variant that PEFT adds later is never merged as a plain LoRA.
_UNDERSTOOD = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|runtime_config"
    r"|r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|layers_to_transform|bias|fan_in_fan_out"
    r"|target_(modules|parameters)|exclude_modules|modules_to_save|ensure_weight_tying|init_lora_weights"
    r"|(eva|loftq|megatron)_config|megatron_core|qalora_group_size"
)
# The other initialisations, such as PiSSA's, change the base weights as well.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?A(\.weight)?")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|vision_model|connector|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)
_TOWERS_THAT_RUN = ("model.visual.", "model.vision_model.", "model.connector.")
_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Adapters use transformers' names in memory, which for Granite MoE are not the checkpoint's.
_STORED_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
_ROWS_AT_ONCE = 1024

Factors = Callable[[], tuple[Tensor, Tensor]]
"""Gives scale * B [..., outputs, rank] and A [..., rank, inputs], with a first axis of experts if they are stacked."""


def check_lora(adapter: Adapter) -> None:
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise _unsupported(adapter, f"peft_type {config.get('peft_type')!r}")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise _unsupported(adapter, f"task_type {config['task_type']!r}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        raise _unsupported(adapter, f"init_lora_weights {config['init_lora_weights']!r}")
    for key, value in config.items():
        if value and not _UNDERSTOOD.fullmatch(key):
            raise _unsupported(adapter, key)


def changes_tower(adapter: Adapter) -> bool:
    """Whether the adapter has tensors for a part of the model other than the language model."""
    return any(_NOT_TEXT.match(name.removeprefix("base_model.model.")) for name in open_tensors([adapter.weight_file]))


def merge_lora(base: Readers, adapter: Adapter) -> Readers:
    """Readers of the merged tensors. Every tensor of the adapter must have a place in the model."""
    tensors = {
        name.removeprefix("base_model.model."): read for name, read in open_tensors([adapter.weight_file]).items()
    }
    towers = tuple(prefix for prefix in _TOWERS_THAT_RUN if any(name.startswith(prefix) for name in base))
    tensors = {name: read for name, read in tensors.items() if name.startswith(towers) or not _NOT_TEXT.match(name)}
    if not tensors:
        raise RefusedError(f"the adapter {adapter.name} holds no tensors for a language model")
    updates = list(_take_updates(tensors, adapter))
    readers = dict(base)
    # PEFT adapts the embedding and a tied LM head separately, so changing either one unties them.
    changed = {text_model_name(name) for name in [*tensors, *(update.parameter for update in updates)]}
    if _LM_HEAD not in base and _EMBEDDING in base and changed & {_EMBEDDING, _LM_HEAD}:
        shared = [read for name, read in tensors.items() if re.search(r"(embed_tokens|lm_head)\.base_layer\.", name)]
        readers[_EMBEDDING] = readers[_LM_HEAD] = shared[0] if shared else base[_EMBEDDING]
    for name, read in tensors.items():  # saved whole: modules_to_save, biases and embeddings
        if (stored := _stored_name(name.replace(".base_layer", ""), readers)) is None:
            raise _misplaced(adapter, name)
        readers[stored] = read
    for update in updates:
        if not (targets := list(update.targets(readers))):
            raise _misplaced(adapter, update.parameter)
        for name, factors in targets:
            readers[name] = partial(_merged, name, readers[name], factors)
    return readers


@dataclass(frozen=True)
class _Update:
    """The two low-rank factors for one parameter."""

    parameter: str
    read_a: Callable[[], Tensor]
    read_b: Callable[[], Tensor]
    rank: int
    scale: float
    is_embedding: bool

    def targets(self, readers: Readers) -> Iterator[tuple[str, Factors]]:
        """The stored tensors that this changes. A checkpoint may store apart the experts that PEFT adapts together."""
        if stored := _stored_name(self.parameter, readers):
            yield stored, partial(_factors, self)
            return
        module, _, leaf = text_model_name(self.parameter).rpartition(".")
        projections = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(leaf, [])
        experts = 0
        while f"{module}.{experts}.down_proj.weight" in readers:
            experts += 1
        for expert in range(experts):
            for part, projection in enumerate(projections):
                factors = partial(self._expert_factors, expert, experts, part, len(projections))
                yield f"{module}.{expert}.{projection}.weight", factors

    def _expert_factors(self, expert: int, experts: int, part: int, parts: int) -> tuple[Tensor, Tensor]:
        b, a = _factors(self)
        if a.shape[:-2] != (experts,):
            raise RefusedError(f"the adapter's factors for {self.parameter} are not for {experts} experts")
        return b[expert].chunk(parts)[part], a[expert]


@lru_cache(maxsize=2)  # a layer's experts are read one after another, and share two updates
def _factors(update: _Update) -> tuple[Tensor, Tensor]:
    a, b, rank = update.read_a().float(), update.read_b().float() * update.scale, update.rank
    stacked = not update.parameter.endswith(".weight")
    if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or (len(a) % rank if stacked else len(a) != rank):
        raise RefusedError(
            f"the adapter's factors for {update.parameter} have shapes {list(a.shape)} and {list(b.shape)}, "
            f"but its config states rank {rank}"
        )
    if stacked:  # A is [experts * rank, inputs], and B is [outputs, rank * experts]
        return b.unflatten(1, (rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, rank))
    return (a.T, b.T) if update.is_embedding else (b, a)


def _take_updates(tensors: Readers, adapter: Adapter) -> Iterator[_Update]:
    """Removes each pair of factors from `tensors`."""
    config = adapter.config
    for name in list(tensors):
        match = _FACTOR.fullmatch(name)
        if not match or (partner := "B".join(name.rsplit("A", 1))) not in tensors:
            continue
        parameter = _targeted_parameter(match["module"], config)
        key = parameter or match["module"]
        rank = _by_pattern(config.get("rank_pattern"), key, config.get("r", 8))
        alpha = _by_pattern(config.get("alpha_pattern"), key, config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        factors = tensors.pop(name), tensors.pop(partner)
        yield _Update(parameter or f"{key}.weight", *factors, rank, scale, bool(match["embedding"]))


def _targeted_parameter(module: str, config: dict[str, Any]) -> str | None:
    """The parameter of `module` that `target_parameters` names, if it names one.

    PEFT wraps a module once for each, in the module's own order, and a wrapper calls what it wraps `base_layer`.
    """
    depth, module = module.count(".base_layer"), module.replace(".base_layer", "")
    leaves = ["down_proj", "gate_up_proj"] if module.endswith(".experts") else ["weight"]
    outermost_first = [f"{module}.{leaf}" for leaf in leaves]
    suffixes = tuple(f".{target}" for target in config.get("target_parameters") or ())
    targeted = [name for name in outermost_first if f".{name}".endswith(suffixes)]
    return targeted[depth] if depth < len(targeted) else None


def _by_pattern(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of `name`, from a dot on."""
    matches = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return next(matches, default)


def _stored_name(name: str, readers: Readers) -> str | None:
    name = text_model_name(name)
    spellings = [name, *(name.replace(in_memory, stored) for in_memory, stored in _STORED_NAMES.items())]
    return next((spelling for spelling in spellings if spelling in readers), None)


def _merged(name: str, read: Callable[[], Tensor], factors: Factors) -> Tensor:
    weight, (b, a) = read().float(), factors()
    if weight.shape != (shape := (*b.shape[:-1], a.shape[-1])):
        raise RefusedError(
            f"the adapter changes {name} by a matrix of shape {list(shape)}, but the model's has shape "
            f"{list(weight.shape)}; it was trained on another model"
        )
    # In float64, so that the result does not depend on the order in which this machine's BLAS adds.
    for matrix, left, right in zip(weight, b, a, strict=True) if weight.ndim == 3 else [(weight, b, a)]:
        for rows, left_rows in zip(matrix.split(_ROWS_AT_ONCE), left.split(_ROWS_AT_ONCE), strict=True):
            rows += left_rows.double() @ right.double()
    return weight


def _misplaced(adapter: Adapter, name: str) -> RefusedError:
    return RefusedError(f"the adapter {adapter.name} has a tensor for {name}, which has no place in this model")


def _unsupported(adapter: Adapter, what: str) -> RefusedError:
    return RefusedError(
        f"the adapter {adapter.name} has {what}, but model.adapter takes only a plain LoRA; merge it with PEFT's "
        "merge_and_unload, and give the result as model.name"
    )
