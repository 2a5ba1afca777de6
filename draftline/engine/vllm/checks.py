"""What the vLLM backend cannot do, found without importing vLLM or loading weights."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec

from draftline.configs import DecodingConfig, EngineSettings, ModelConfig
from draftline.decoding.types import Request
from draftline.engine.vllm.arguments import speculative_config
from draftline.engine.vllm.passthrough import check_passthrough
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.processors import PROCESSORS

_TEMPERATURES = (0.01, 2.0)
_MAX_PENALTY = 2.0
_MAX_LOGIT_BIASES = 1024  # more would kill its GPU runner, and every row with it


@cache
def vllm_installed() -> bool:
    return find_spec("vllm") is not None


def check_vllm(settings: EngineSettings) -> None:
    """Refuse settings that are wrong in themselves, whichever backend ends up running."""
    check_passthrough(settings.engine.vllm_args)
    if settings.speculation.method != "auto" and settings.engine.vllm_args.get("speculative_config"):
        raise RefusedError("give speculation.method or engine.vllm_args.speculative_config, not both")
    if settings.model.config_overrides and settings.engine.vllm_args.get("hf_overrides"):
        raise RefusedError("give model.config_overrides or engine.vllm_args.hf_overrides, not both")


def vllm_gaps(settings: EngineSettings, decodings: Iterable[DecodingConfig], *, on_gpu: bool) -> list[str]:
    """The settings that vLLM would refuse, ignore or give another meaning."""
    gaps = list(_engine_gaps(settings))
    for decoding in decodings:
        gaps += decoding_gaps(settings, decoding, on_gpu=on_gpu)
    return list(dict.fromkeys(gaps))


def _engine_gaps(settings: EngineSettings) -> Iterator[str]:
    method = settings.speculation.method
    if settings.engine.reproducible is True:
        yield "engine.reproducible: true"
    if settings.model.quantization == "int8":
        yield "model.quantization: int8 (it has engine.vllm_args.quantization)"
    if settings.model.kv_cache_dtype == "int8":
        yield "model.kv_cache_dtype: int8 (it has engine.vllm_args.kv_cache_dtype)"
    if settings.model.mtp_head and method in ("auto", "mtp"):
        yield "model.mtp_head"
    elif method == "mtp" and not _ships_mtp_head(settings.model):
        yield "speculation.method: mtp on a checkpoint with no MTP head"


def decoding_gaps(settings: EngineSettings, decoding: DecodingConfig, *, on_gpu: bool) -> Iterator[str]:
    if decoding.strategy == "beam":
        yield "strategy: beam"
    if decoding.strategy == "score":
        return
    if len(decoding.logit_bias) > _MAX_LOGIT_BIASES:
        yield f"more than {_MAX_LOGIT_BIASES:,} logit_bias entries"
    if decoding.max_thinking_tokens is not None and decoding.ignore_eos:
        yield "max_thinking_tokens with ignore_eos"  # there the budget is a grammar, which EOS ends
    if decoding.no_repeat_ngram_size:
        yield "no_repeat_ngram_size"
    if decoding.temperature and not _TEMPERATURES[0] <= decoding.temperature <= _TEMPERATURES[1]:
        yield "a temperature outside {:g} to {:g}, other than 0".format(*_TEMPERATURES)
    if max(abs(decoding.presence_penalty), abs(decoding.frequency_penalty)) > _MAX_PENALTY:
        yield f"a presence_penalty or frequency_penalty outside -{_MAX_PENALTY:g} to {_MAX_PENALTY:g}"
    if decoding.temperature and decoding.min_p and decoding.top_p < 1:
        yield "min_p together with top_p (it applies them in the other order)"
    speculation = speculative_config(settings) or {}
    if speculation and (decoding.logit_bias or (decoding.temperature and decoding.min_p)):
        yield "min_p or logit_bias with speculation"
    if speculation and decoding.min_tokens and not decoding.ignore_eos:
        yield "min_tokens with speculation"  # the token after a fully accepted draft would still ban EOS
    if speculation and decoding.temperature and not on_gpu:
        # It would check drafts at a temperature read from uninitialised memory (vllm-project/vllm#55005).
        yield "speculation on CPU at a temperature above 0"
    lookup_length = speculation.get("num_speculative_tokens") if speculation.get("method") == "ngram" else None
    if decoding.prompt_lookup_num_tokens not in (None, lookup_length):
        yield "prompt_lookup_num_tokens for single rows or calls (set speculation.method: lookup)"


def image_gaps(request: Request, checkpoint: Checkpoint) -> Iterator[str]:
    """For a request that has images."""
    from draftline.models.lora import changes_tower  # imports PyTorch

    if checkpoint.adapter and changes_tower(checkpoint.adapter):
        yield "images with an adapter that changes the vision tower"
    decoding = request.decoding
    scores_prompt = decoding.prompt_logprobs or (decoding.strategy == "score" and not request.continuations)
    if scores_prompt and checkpoint.config.get("model_type") not in PROCESSORS:  # only vLLM knows the image's tokens
        yield "the log-probabilities of a prompt with images, for this model"


def _ships_mtp_head(model: ModelConfig) -> bool:
    config = Checkpoint.open(model).text_config
    return any(value for key, value in config.items() if "mtp" in key or "nextn" in key)
