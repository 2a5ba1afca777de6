"""The engines under test. Each imports only its own library, since the peers live in environments of their own.

`generate` returns each prompt's candidates as token ids, up to and including EOS. Making their text is timed too.
"""

import json
import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.workloads import Workload

Candidates = list[list[int]]
PRECISIONS = ("float32", "bfloat16", "int8")
INT8_CACHE = "+int8-cache"
DRAFTLINE_PRECISIONS = (*PRECISIONS, *(precision + INT8_CACHE for precision in PRECISIONS))
VLLM_ARGS = {"block_size": 32}  # its CPU default of 128 would waste shared prefixes


def vllm_cpu_environment() -> dict[str, str]:
    """Left alone, vLLM's CPU build sets one core aside and claims most of the memory."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": cores, "GLOO_SOCKET_IFNAME": "lo"}
    return {key: os.environ.get(key, value) for key, value in defaults.items()} | {"VLLM_NO_USAGE_STATS": "1"}


def precision_settings(precision: str) -> dict[str, str]:
    """One of DRAFTLINE_PRECISIONS, as `model` settings."""
    products = precision.removesuffix(INT8_CACHE)
    settings = {"quantization": "int8"} if products == "int8" else {"dtype": products}
    return settings if products == precision else settings | {"kv_cache_dtype": "int8"}


class Draftline:
    precisions = DRAFTLINE_PRECISIONS

    def __init__(self, model: str, precision: str = "float32") -> None:
        import draftline

        self._llm = draftline.LLM(model, **precision_settings(precision), engine={"backend": "native", "device": "cpu"})
        self.version = draftline.__version__

    def reset(self) -> None:
        self._llm._engine.reset()

    def stats(self) -> dict[str, float]:
        return self._llm.stats()

    def generate(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        if workload.beams:
            decoding = {"strategy": "beam", "num_beams": workload.beams}
        else:
            decoding = {"temperature": workload.temperature, "top_p": workload.top_p, "ignore_eos": workload.ignore_eos}
        results = self._llm.generate(prompts, n=workload.n, max_tokens=workload.max_tokens, **decoding)
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
        return [[candidate.token_ids for candidate in result.candidates] for result in results]


class Vllm:
    """vLLM's own `LLM`, compiled, with nothing of Draftline's around it."""

    precisions = ("float32", "bfloat16", "float16")

    def __init__(self, model: str, precision: str = "float32", **arguments) -> None:
        os.environ.update(vllm_cpu_environment())
        import vllm

        self._llm = vllm.LLM(model, dtype=precision, **VLLM_ARGS | arguments)
        self.version = vllm.__version__

    def reset(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not empty its prefix cache")

    def stats(self) -> dict[str, float]:
        return {}

    def generate(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        from vllm.sampling_params import BeamSearchParams, SamplingParams

        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        if workload.beams:
            found = self._llm.beam_search(inputs, BeamSearchParams(workload.beams, workload.max_tokens))
            return [
                [beam.tokens[len(prompt) :] for beam in output.sequences[: workload.n]]
                for prompt, output in zip(prompts, found, strict=True)
            ]
        sampling = SamplingParams(
            n=workload.n,
            max_tokens=workload.max_tokens,
            temperature=workload.temperature,
            top_p=workload.top_p,
            ignore_eos=workload.ignore_eos,
        )
        outputs = self._llm.generate(inputs, sampling, use_tqdm=False)
        return [[list(sample.token_ids) for sample in output.outputs] for output in outputs]


class Transformers:
    """`generate` on static batches, sorted by length so that little of each is padding."""

    precisions = ("float32", "bfloat16", "float16")

    def __init__(self, model: str, precision: str = "float32", max_sequences: int = 64) -> None:
        import transformers

        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=precision, use_safetensors=True)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        stated = self._model.generation_config.eos_token_id
        self._eos = set(stated if isinstance(stated, list) else [stated])
        self._max_sequences = max_sequences
        self.version = transformers.__version__

    def reset(self) -> None:
        """Nothing is kept between calls."""

    def stats(self) -> dict[str, float]:
        return {}

    def generate(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        size = max(1, self._max_sequences // max(workload.n, workload.beams))
        found = {}
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            found.update(zip(rows, self._generate_batch([prompts[row] for row in rows], workload), strict=True))
        return [found[row] for row in range(len(prompts))]

    def _generate_batch(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        sampling = {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        sequences = self._model.generate(
            **batch,
            max_new_tokens=workload.max_tokens,
            num_return_sequences=workload.n,
            num_beams=workload.beams or 1,
            do_sample=workload.temperature > 0,
            pad_token_id=self._tokenizer.pad_token_id,
            **(sampling if workload.temperature else {}),
            **({"eos_token_id": None} if workload.ignore_eos else {}),
        )
        outputs = sequences[:, batch["input_ids"].shape[1] :].tolist()
        if not workload.ignore_eos:
            outputs = [self._through_eos(tokens) for tokens in outputs]
        self._tokenizer.batch_decode(outputs, skip_special_tokens=True)
        return [outputs[start : start + workload.n] for start in range(0, len(outputs), workload.n)]

    def _through_eos(self, tokens: list[int]) -> list[int]:
        end = next((position + 1 for position, token in enumerate(tokens) if token in self._eos), len(tokens))
        return tokens[:end]


class OpenVino:
    """OpenVINO GenAI's continuous batching, on a GGUF file, with prefix caching."""

    precisions = ()  # the file decides

    def __init__(self, gguf: str, eos_token_ids: list[int], cache_gib: int) -> None:
        import openvino_genai

        self._gguf, self._eos = gguf, set(eos_token_ids)
        self._scheduler = openvino_genai.SchedulerConfig()
        self._scheduler.cache_size = cache_gib
        self._scheduler.enable_prefix_caching = True
        self._scheduler.max_num_batched_tokens = 512
        self._pipeline = None
        self.version = f"{openvino_genai.__version__.partition('-')[0]}, {Path(gguf).name}"

    def reset(self) -> None:
        """Only a new pipeline has an empty prefix cache. It is warmed up on prompts that no workload begins with."""
        import openvino_genai

        self._pipeline = None  # so that two are never held
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(self._gguf, self._scheduler, "CPU")
        self.generate([[1000 + row] * 16 for row in range(4)], Workload("warm-up", 4))

    def stats(self) -> dict[str, float]:
        return {}

    def generate(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        import numpy as np
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(
            max_new_tokens=workload.max_tokens, num_return_sequences=workload.n, num_beams=workload.beams or 1
        )
        config.stop_token_ids, config.ignore_eos = self._eos, workload.ignore_eos
        if workload.temperature:
            config.do_sample, config.temperature, config.top_p = True, workload.temperature, workload.top_p
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        outputs = [result.m_generation_ids for result in self._pipeline.generate(inputs, [config] * len(inputs))]
        if not all(len(candidates) == workload.n and all(candidates) for candidates in outputs):
            raise RuntimeError("OpenVINO dropped a request; raise --openvino-cache-gib")
        self._pipeline.get_tokenizer().decode([tokens for candidates in outputs for tokens in candidates])
        return outputs


class LlamaCpp:
    """A client of a running `llama-server`, which has a request open for each prompt."""

    precisions = ()  # the server's file decides

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        properties = self._call("/props")
        self._slots = properties["total_slots"]
        self._cache_is_empty = False
        self.version = f"{properties['build_info']}, {Path(properties['model_path']).name}, {self._slots} slots"

    def reset(self) -> None:
        for slot in range(self._slots):
            self._call(f"/slots/{slot}?action=erase", {})
        self._cache_is_empty = True

    def stats(self) -> dict[str, float]:
        return {}

    def generate(self, prompts: list[list[int]], workload: Workload) -> list[Candidates]:
        settings = {"n_predict": workload.max_tokens, "n_cmpl": workload.n, "return_tokens": True}
        settings |= {"temperature": workload.temperature, "top_p": workload.top_p, "ignore_eos": workload.ignore_eos}
        if workload.temperature:
            settings |= {"top_k": 0, "min_p": 0}  # its defaults would sample from another distribution
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: self._call("/completion", settings | {"prompt": prompt}), prompts))
        replies = [reply if isinstance(reply, list) else [reply] for reply in replies]
        if self._cache_is_empty and all(sample["timings"]["cache_n"] > 0 for reply in replies for sample in reply):
            raise RuntimeError("llama-server kept prompts from an earlier run; start it with --cache-ram 0")
        self._cache_is_empty = False
        return [[sample["tokens"] for sample in reply] for reply in replies]

    def _call(self, path: str, body: dict | None = None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"llama-server refused {path}: {error.read().decode()}") from None
