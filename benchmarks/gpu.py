"""Check and time the native engine on a GPU beside transformers, with random weights and no network.

    python benchmarks/gpu.py                    Qwen3-8B's and Qwen3.5-0.8B's shapes, in bfloat16
    python benchmarks/gpu.py qwen3.5-0.8b       one of them
    python benchmarks/gpu.py --tiny --device cpu

Parity: transformers in float32 scores the tokens that the engine generated. The engine's log-probabilities may be
off by a small multiple of what transformers itself is off by in the same dtype. The exit status is 1 if they are
off by more, or if the Triton kernels fail their start-up check.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

from draftline import LLM
from draftline.decoding.types import Candidate
from draftline.models.kernels.cuda import KernelFallbackWarning

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
}
TINY_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "initializer_range": 0.1,
}
ERROR_MULTIPLE, ERROR_FLOOR = 2, 1e-3


@dataclass(frozen=True)
class Workload:
    rows: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Different for each seed and workload, so that the prefix cache never helps."""
        random = np.random.default_rng([seed, self.rows, self.prompt_tokens])
        return random.integers(1, vocab_size, (self.rows, self.prompt_tokens)).tolist()


WORKLOADS = {"one row": Workload(1, 128, 64), "batch": Workload(64, 128, 64), "long prompts": Workload(8, 2048, 16)}
TINY_WORKLOADS = {"one row": Workload(1, 8, 4), "batch": Workload(4, 8, 4), "long prompts": Workload(2, 70, 2)}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(SHAPES), metavar="MODEL", help=" or ".join(SHAPES))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16, or float32 on the CPU")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the workloads")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after one to warm up")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(SHAPES):
        parser.error(f"unknown model {unknown.pop()}; choose from {', '.join(SHAPES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; to try this command without one, add --tiny --device cpu")
    options.dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    return options


def write_random_model(folder: str, shape: dict[str, Any], device: str, dtype: str) -> Any:
    """Gives transformers' model. Its tokenizer is a list of numbers, in which 0 is EOS."""
    config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=4096, eos_token_id=0, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)
    words = models.WordLevel({str(token): token for token in range(config.vocab_size)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0").save_pretrained(folder)
    return model.eval()


def generate_with_engine(llm: LLM, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    results = llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    return [candidate.token_ids for result in results for candidate in result.candidates]


def generate_with_transformers(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    inputs = torch.tensor(prompts, device=model.device)
    outputs = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=new_tokens, do_sample=False, eos_token_id=None
    )
    return outputs[:, inputs.shape[1] :].tolist()


def median_seconds(
    contenders: list[Callable[..., list[list[int]]]], workload: Workload, vocab_size: int, repeats: int
) -> list[float]:
    """They take turns. Each returns lists, so the device has finished when the clock is read."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for run in range(1 + repeats):
        prompts = workload.prompts(vocab_size, seed=run)
        for generate, taken in zip(contenders, seconds, strict=True):
            started = time.perf_counter()
            outputs = generate(prompts, workload.new_tokens)
            taken.append(time.perf_counter() - started)
            if sum(map(len, outputs)) != workload.rows * workload.new_tokens:
                sys.exit(f"a run of {workload} gave the wrong number of tokens, so its time means nothing")
    return [statistics.median(taken[1:]) for taken in seconds]


def generate_for_parity(llm: LLM, vocab_size: int) -> dict[str, list[Candidate]]:
    """Ragged prompts through each way of using the cache."""
    random = np.random.default_rng(0)
    prompts = [random.integers(1, vocab_size, length).tolist() for length in (3, 32, 150)]
    modes: dict[str, dict[str, Any]] = {
        "samples": {"n": 2, "top_p": 0.9},
        "beams": {"strategy": "beam", "num_beams": 3, "n": 2},
        # Output made of two tokens repeats itself, so some drafts are accepted and some are not.
        "drafts": {"prompt_lookup_num_tokens": 4, "logit_bias": {1: 50, 2: 50}, "temperature": 2},
    }
    candidates = {}
    for mode, decoding in modes.items():
        results = llm.generate(prompts, max_tokens=16, ignore_eos=True, **decoding)
        if errors := [result.error for result in results if result.error]:
            sys.exit(f"the engine failed on {mode}: {errors[0]}")
        candidates[mode] = [candidate for result in results for candidate in result.candidates]
    return candidates


@torch.inference_mode()
def score(model: Any, candidates: list[Candidate]) -> np.ndarray:
    """transformers' log-probability of every generated token."""
    logprobs = []
    for candidate in candidates:
        tokens = torch.tensor(candidate.prompt_token_ids + candidate.token_ids, device=model.device)
        count = len(candidate.token_ids)
        logits = model(tokens[None, :-1], use_cache=False).logits[0, -count:]
        logprobs += logits.float().log_softmax(1).gather(1, tokens[-count:, None])[:, 0].tolist()
    return np.array(logprobs)


def report_parity(model: Any, generated: dict[str, list[Candidate]]) -> bool:
    """Leaves `model` in float32."""
    own_dtype = {mode: score(model, candidates) for mode, candidates in generated.items()}
    model.float()
    print(f"  {'RMS error of logprobs':<24}{'Draftline':>12}{'transformers':>14}")
    verdicts = []
    for mode, candidates in generated.items():
        exact = score(model, candidates)
        engine = np.concatenate([candidate.token_logprobs for candidate in candidates])
        error, rounding = (np.sqrt(np.mean((logprobs - exact) ** 2)) for logprobs in (engine, own_dtype[mode]))
        verdicts.append(error <= ERROR_MULTIPLE * rounding + ERROR_FLOOR)
        print(f"  {mode:<24}{error:>12.1e}{rounding:>14.1e}  {'ok' if verdicts[-1] else 'FAILED'}")
    return all(verdicts)


def benchmark(name: str, options: argparse.Namespace) -> bool:
    shape = SHAPES[name] | (TINY_SHAPE if options.tiny else {})
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(folder, shape, options.device, options.dtype)
        print(f"\n{name}{' (tiny)' if options.tiny else ''}: {model.num_parameters():,} parameters")
        # The default cache would take the memory that transformers needs. Speculation is off because random
        # weights repeat themselves, which would flatter it.
        engine = {"backend": "native", "device": options.device, "kv_cache_gib": 0.1 if options.tiny else 4}
        with LLM(folder, dtype=options.dtype, engine=engine, speculation={"method": "off"}) as llm:
            generated = generate_for_parity(llm, shape["vocab_size"])
            contenders = [partial(generate_with_engine, llm), partial(generate_with_transformers, model)]
            print(f"  {'Output tokens a second':<24}{'Draftline':>12}{'transformers':>14}")
            for label, workload in (TINY_WORKLOADS if options.tiny else WORKLOADS).items():
                ours, theirs = median_seconds(contenders, workload, shape["vocab_size"], options.repeats)
                tokens = workload.rows * workload.new_tokens
                print(f"  {label:<24}{tokens / ours:>12.0f}{tokens / theirs:>14.0f}  {theirs / ours:.2f}x", flush=True)
    gc.collect()  # the engine's memory must be free before the float32 copy is made
    return report_parity(model, generated)


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    transformers.logging.disable_progress_bar()
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{hardware}, {options.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelFallbackWarning)
        verdicts = [benchmark(name, options) for name in options.models]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
