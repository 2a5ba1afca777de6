"""Engine settings as vLLM's arguments and environment."""

from typing import Any

from draftline.configs import EngineSettings
from draftline.configs.limits import MAX_TOP_LOGPROBS
from draftline.models.checkpoint import Checkpoint

FIT_CONTEXT = -1
"""As `max_model_len`: the model's whole context, or as much of it as the cache can hold."""
OUTPUT_ARGUMENTS = (
    *("quantization", "quantization_config", "hf_overrides", "disable_sliding_window"),
    *("kv_cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "mm_processor_kwargs"),
)
"""The `vllm_args` that change what the model computes. The others only tune how."""
_GIB = 2**30
_IMAGE_CACHE_GIB = 1  # enough for a row's samples to share their preprocessing; its default is 4, in two processes
_CPU_CACHE_GIB = 4  # left alone, vLLM claims nearly all of the machine's memory
_CPU_BLOCK_SIZE = 32  # its default of 128 shares few prefixes
_GPU_MEMORY_UTILIZATION = 0.92  # vLLM's default, which is a share of the whole GPU
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others
_DRAFT_TOKENS = {"lookup": 5, "mtp": 2}
_LOOKUP = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def speculative_config(settings: EngineSettings) -> dict[str, Any] | None:
    """`auto` is off here: vLLM's drafts have a fixed length, which can slow a full batch severalfold."""
    speculation = settings.speculation
    if speculation.method in ("auto", "off"):
        return settings.engine.vllm_args.get("speculative_config")
    drafter = _LOOKUP if speculation.method == "lookup" else {"method": "mtp"}
    return {**drafter, "num_speculative_tokens": speculation.max_draft_tokens or _DRAFT_TOKENS[speculation.method]}


def engine_arguments(settings: EngineSettings, checkpoint: Checkpoint, *, on_gpu: bool) -> dict[str, Any]:
    engine = settings.engine
    arguments: dict[str, Any] = {
        "model": str(checkpoint.folder),
        "tokenizer": str(checkpoint.tokenizer_folder),
        "dtype": settings.model.dtype,
        "max_model_len": checkpoint.max_length if settings.model.max_length else FIT_CONTEXT,
        "max_num_seqs": engine.max_sequences,
        "tensor_parallel_size": settings.gpus,
        "load_format": "safetensors",
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "max_logprobs": MAX_TOP_LOGPROBS,
        "structured_outputs_config": {"backend": "guidance"},
        "use_tqdm_on_load": False,
    }
    if "vision_config" in checkpoint.config:
        options = settings.model.image_options
        arguments["language_model_only"] = not options  # until a row has an image; see `VllmEngine._load_tower`
        arguments |= {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_cache_gb": _IMAGE_CACHE_GIB}
        arguments |= {"mm_processor_kwargs": options} if options else {}
    if changes := checkpoint.config_changes:
        arguments["hf_overrides"] = changes
    if adapter := checkpoint.adapter:
        rank = next((rank for rank in _LORA_RANKS if rank >= adapter.rank), adapter.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank}
    if not on_gpu:
        arguments["block_size"] = _CPU_BLOCK_SIZE
    elif settings.memory_share < 1:
        arguments["gpu_memory_utilization"] = _GPU_MEMORY_UTILIZATION * settings.memory_share
    if cache_gib := engine.kv_cache_gib or (None if on_gpu else _CPU_CACHE_GIB):
        arguments["kv_cache_memory_bytes"] = int(cache_gib * _GIB)
    if first_gpu := int(engine.device.partition(":")[2] or 0):
        arguments["device_ids"] = list(range(first_gpu, first_gpu + settings.gpus))
    if settings.gpus > 1:
        arguments["distributed_executor_backend"] = "mp"  # inside an actor it would otherwise ask Ray for more GPUs
    if speculation := speculative_config(settings):
        arguments |= {"speculative_config": speculation, "per_request_spec_decode_metrics": "summary"}
    return arguments | engine.vllm_args


def default_environment(*, on_gpu: bool, threads: int) -> dict[str, str]:
    """Variables that vLLM gets unless the user has set them."""
    environment = {
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads and may have touched CUDA
        "VLLM_HOST_IP": "127.0.0.1",  # one engine's workers share a node
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs nvcc at start-up, and seeded requests never use it
    }
    # Binding would put every actor of a node on the same cores.
    cpu = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    return environment if on_gpu else environment | cpu
