"""The parts of the GPU check that run a model. Each gives a record for the report, and fails by raising or by "ok"."""

import gc
import hashlib
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from draftline import LLM
from draftline.decoding.types import Candidate
from draftline.models.families import parse_architecture
from draftline.models.kernels import Kernels
from draftline.models.kv_cache import CacheLayout
from harness.random_models import write_random_model

Record = dict[str, Any]
Generate = Callable[[list[list[int]], int], list[list[int]]]
ERROR_MULTIPLE, ERROR_FLOOR = 2, 1e-3


@dataclass(frozen=True)
class Workload:
    rows: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Different for each seed and workload, so that the prefix cache never helps."""
        random = np.random.default_rng([seed, self.rows, self.prompt_tokens, self.new_tokens])
        return random.integers(1, vocab_size, (self.rows, self.prompt_tokens)).tolist()


WORKLOADS = {"one row": Workload(1, 128, 64), "batch": Workload(64, 128, 64), "long prompts": Workload(8, 2048, 16)}
TINY_WORKLOADS = {"one row": Workload(1, 8, 4), "batch": Workload(4, 8, 4), "long prompts": Workload(2, 70, 2)}


@dataclass(frozen=True)
class Subject:
    """A model in `folder`, and how to run it."""

    folder: str
    shape: dict[str, Any]
    device: str
    dtype: str
    tiny: bool
    runs: int
    bandwidth: float
    """Of the device's memory. It is measured first, since an engine's cache leaves no room to."""

    def engine(self, **settings: Any) -> LLM:
        """Speculation is off because random weights repeat themselves, which would flatter it."""
        settings |= {"backend": "native", "device": self.device}  # and the cache is sized as it is by default
        return LLM(self.folder, dtype=self.dtype, engine=settings, speculation={"method": "off"})

    def reference(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=self.dtype).to(self.device)


def write_weights(subject: Subject) -> Record:
    write_random_model(subject.folder, subject.shape, subject.device, subject.dtype)
    return {}


def check_parity(subject: Subject) -> Record:
    """The RMS error of log-probabilities against transformers in float32, beside transformers' own in this dtype."""
    with subject.engine() as llm:
        generated = _generate_for_parity(llm, subject.shape["vocab_size"])
    gc.collect()  # the engine's memory must be free before the float32 copy is made
    model = subject.reference()
    own_dtype = {mode: _score(model, candidates) for mode, candidates in generated.items()}
    model.float()
    errors = {}
    for mode, candidates in generated.items():
        exact = _score(model, candidates)
        ours = np.concatenate([candidate.token_logprobs for candidate in candidates])
        both = {"draftline": ours, "transformers": own_dtype[mode]}
        errors[mode] = {name: float(np.sqrt(np.mean((logprobs - exact) ** 2))) for name, logprobs in both.items()}
    ok = all(own["draftline"] <= ERROR_MULTIPLE * own["transformers"] + ERROR_FLOOR for own in errors.values())
    return {"ok": ok, "rms_error": errors}


def check_engine(subject: Subject, **settings: Any) -> Record:
    """Its speed, and how many rows repeat to the bit."""
    with subject.engine(**settings) as llm:

        def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
            results = llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
            return [candidate.token_ids for result in results for candidate in result.candidates]

        speed, repeats = _speed(subject, generate), _repeats(subject, llm)
    ok = repeats["repeated"] == repeats["rows"] or not settings.get("reproducible", True)
    return {"ok": ok, **speed, **repeats}


def time_transformers(subject: Subject) -> Record:
    model = subject.reference()

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        inputs = torch.tensor(prompts, device=model.device)
        outputs = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
        )
        return outputs[:, inputs.shape[1] :].tolist()

    return _speed(subject, generate)


def time_vllm(subject: Subject) -> Record:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    import vllm
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        raise RuntimeError("the installed vLLM is built for the CPU, so it was not timed")
    llm = vllm.LLM(subject.folder, dtype=subject.dtype, max_num_seqs=64, skip_tokenizer_init=True)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        sampling = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return {"version": vllm.__version__, **_speed(subject, generate)}


def step_bytes(shape: dict[str, Any], dtype: str, rows: int, context: float) -> float:
    """The least that a decode step moves: the weights and keys and values once, and recurrent state in and out."""
    config = transformers.AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    kernels = Kernels(torch.device("meta"), getattr(torch, dtype))
    layout = CacheLayout(kernels, parse_architecture(config.to_dict()).layers)
    per_row = layout.page_bytes * context / kernels.page_size + 2 * layout.slot_bytes
    return (model.num_parameters() - looked_up) * kernels.dtype.itemsize + rows * per_row


def memory_bandwidth(device: str) -> float:
    """Bytes a second, read plus written, in the fastest of several large copies."""
    source = torch.ones(1 << (28 if device == "cuda" else 23), device=device)
    target, fastest = torch.empty_like(source), math.inf
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(4):
            target.copy_(source)
        target[0].item()
        fastest = min(fastest, (time.perf_counter() - started) / 4)
    return 2 * source.nbytes / fastest


def _speed(subject: Subject, generate: Generate) -> Record:
    """Output tokens a second, and the share of the memory's bandwidth that the batch's decode steps use."""
    workloads = TINY_WORKLOADS if subject.tiny else WORKLOADS
    seconds = {label: _median_seconds(subject, generate, workload) for label, workload in workloads.items()}
    batch = workloads["batch"]
    prefill = _median_seconds(subject, generate, Workload(batch.rows, batch.prompt_tokens, 1))
    step = (seconds["batch"] - prefill) / (batch.new_tokens - 1)
    moved = step_bytes(subject.shape, subject.dtype, batch.rows, batch.prompt_tokens + batch.new_tokens / 2)
    return {
        "tokens_per_second": {label: w.rows * w.new_tokens / seconds[label] for label, w in workloads.items()},
        "batch_step_ms": 1000 * step,
        "bandwidth_share": moved / step / subject.bandwidth,
    }


def _median_seconds(subject: Subject, generate: Generate, workload: Workload) -> float:
    """After one run to warm up. `generate` returns lists, so the device has finished when the clock is read."""
    seconds = []
    for run in range(1 + subject.runs):
        prompts = workload.prompts(subject.shape["vocab_size"], seed=run)
        started = time.perf_counter()
        outputs = generate(prompts, workload.new_tokens)
        seconds.append(time.perf_counter() - started)
        if sum(map(len, outputs)) != workload.rows * workload.new_tokens:
            raise RuntimeError(f"a run of {workload} gave the wrong number of tokens, so its time means nothing")
    return statistics.median(seconds[1:])


def _repeats(subject: Subject, llm: LLM) -> Record:
    """Sampled rows all at once, then in reverse, in batches of growing size and with drafts."""
    random = np.random.default_rng(0)
    lengths = (
        [1, 70, *random.integers(2, 40, 6)] if subject.tiny else [1, 511, 2048, 3001, *random.integers(2, 300, 196)]
    )
    # Prompts and output are made of four tokens, so some drafts are accepted and some are not.
    prompts = [random.integers(1, 5, length).tolist() for length in lengths]
    decoding = {"max_tokens": 12, "ignore_eos": True, "top_p": 0.95, "logit_bias": dict.fromkeys(range(1, 5), 50)}

    def bits(rows: list[int], **more: Any) -> dict[int, Any]:
        results = llm.generate([prompts[row] for row in rows], ids=rows, **decoding, **more)
        found = (result.candidates[0] for result in results)
        return {row: (one.token_ids, one.token_logprobs) for row, one in zip(rows, found, strict=True)}

    first, again = bits(list(range(len(prompts)))), {}
    llm._engine.reset()  # so that no prompt is read from the prefix cache
    for rows in np.split(np.arange(len(prompts))[::-1], [1, 3, 8, 25, 70]):
        again |= bits(rows.tolist(), prompt_lookup_num_tokens=3) if len(rows) else {}
    return {
        "rows": len(prompts),
        "repeated": sum(first[row] == again[row] for row in first),
        "digest": hashlib.sha256(repr(first).encode()).hexdigest()[:16],
    }


def _generate_for_parity(llm: LLM, vocab_size: int) -> dict[str, list[Candidate]]:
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
            raise RuntimeError(f"the engine failed on {mode}: {errors[0]}")
        candidates[mode] = [candidate for result in results for candidate in result.candidates]
    return candidates


@torch.inference_mode()
def _score(model: Any, candidates: list[Candidate]) -> np.ndarray:
    """transformers' log-probability of every generated token."""
    logprobs = []
    for candidate in candidates:
        tokens = torch.tensor(candidate.prompt_token_ids + candidate.token_ids, device=model.device)
        count = len(candidate.token_ids)
        logits = model(tokens[None, :-1], use_cache=False).logits[0, -count:]
        logprobs += logits.float().log_softmax(1).gather(1, tokens[-count:, None])[:, 0].tolist()
    return np.array(logprobs)
