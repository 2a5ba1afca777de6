"""Native engines with hand-sized pools, and transformers as the independent reference."""

import os
from dataclasses import replace
from functools import cache

import torch
import transformers

from draftline.configs import DecodingConfig, EngineSettings, ModelConfig
from draftline.decoding.types import Request
from draftline.engine.native.engine import NativeEngine
from draftline.engine.native.loading import prepare_parts
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.families import parse_architecture
from draftline.models.kernels import Kernels
from draftline.models.kernels.cpu.kernels import CpuKernels
from draftline.models.runner import ModelRunner, cache_layout
from draftline.models.weights import Weights

CPU = torch.device("cpu")
DEVICE = torch.device(os.environ.get("DRAFTLINE_TEST_DEVICE") or ("cuda:0" if torch.cuda.is_available() else "cpu"))
"""Where engines run unless a test says otherwise."""
PRECISIONS = {"float32": (torch.float32, False), "bfloat16": (torch.bfloat16, False), "int8": (torch.bfloat16, True)}


def _kernels(device, page_size, precision):
    """A `page_size` selects the portable kernels, which take any; without one, the device's tuned kernels run."""
    if page_size:
        return Kernels(device, torch.float32, page_size)
    products, _, cache = precision.partition("+")  # as in "float32+int8-cache", which only the CPU has
    dtype, int8 = PRECISIONS[products]
    if device == CPU:
        return CpuKernels(dtype, int8, int8_cache=bool(cache))
    from draftline.models.kernels.cuda.kernels import TritonKernels

    return TritonKernels(device, dtype, int8=int8)


@cache
def _parts(folder, device, page_size, max_length, precision, speculation):
    model, engine = {"name": folder, "max_length": max_length}, {"kv_cache_gib": 0.03}  # this cache is replaced
    settings = EngineSettings.parse({"model": model, "engine": engine, "speculation": dict(speculation)})
    checkpoint = Checkpoint.open(settings.model, weights=True)
    kernels = _kernels(device, page_size, precision)
    weights = Weights.open(checkpoint)
    decoder = Decoder(parse_architecture(checkpoint.text_config), weights, kernels, checkpoint.max_length)
    return prepare_parts(settings, checkpoint, decoder)


def make_parts(
    folder,
    *,
    pages=256,
    slots=64,
    page_size=None,
    prefill=512,
    sequences=256,
    max_length=None,
    precision="float32",
    device=DEVICE,
    bucket_tokens=0,
    **speculation,
):
    parts = _parts(folder, device, page_size, max_length, precision, tuple(({"method": "off"} | speculation).items()))
    decoder, head = parts.runner.decoder, parts.runner.head
    runner = ModelRunner(decoder, head, pages, slots if cache_layout(decoder, head).slot_bytes else 0, bucket_tokens)
    runner.cache.fill(torch.nan, paged=True)  # so that reading anything unwritten shows
    return replace(parts, runner=runner, prefill_tokens=prefill, max_sequences=sequences)


def make_engine(folder, **options):
    return NativeEngine(make_parts(folder, **options))


def request(prompt, row_id="0", continuations=None, **decoding):
    return Request(row_id, list(prompt), DecodingConfig.parse(decoding), continuations)


def run(engine, *requests):
    """The requests' results, in order."""
    results = {}
    for each in requests:
        engine.add(each)
    while engine.busy:
        results |= {update.request: update.result for update in engine.step()}
    assert engine.stats()["pages_used"] == 0
    return [results[each] for each in requests]


@cache
def reference_model(folder):
    checkpoint = Checkpoint.open(ModelConfig(name=folder), weights=True)
    capped = checkpoint.config.get("attn_logit_softcapping")  # which only eager attention applies
    return transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, attn_implementation="eager" if capped else None
    ).eval()


@torch.no_grad()
def reference_logprobs(folder, tokens):
    """[len(tokens), vocabulary], from one pass with no cache."""
    return reference_model(folder)(torch.tensor([list(tokens)]), use_cache=False).logits[0].log_softmax(-1)


def assert_scores_match(folder, candidate):
    """Checks every logprob of a generated or scored continuation. Returns the reference distributions."""
    tokens = candidate.prompt_token_ids + candidate.token_ids
    logprobs = reference_logprobs(folder, tokens)[:-1]
    own = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    split = len(candidate.prompt_token_ids) - 1
    torch.testing.assert_close(torch.tensor(candidate.token_logprobs), own[split:], atol=1e-3, rtol=0)
    if candidate.prompt_logprobs is not None:
        torch.testing.assert_close(torch.tensor(candidate.prompt_logprobs), own[:split], atol=1e-3, rtol=0)
    return logprobs[split:]


def assert_beams_match(folder, result, decoding, **extra):
    """Compares with transformers' `generate`. `extra` goes to it, for settings that it spells differently."""
    prompt = result.prompt_token_ids
    expected = reference_model(folder).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        num_beams=decoding.num_beams,
        num_return_sequences=decoding.n,
        max_new_tokens=decoding.max_tokens,
        min_new_tokens=decoding.min_tokens,
        length_penalty=decoding.length_penalty,
        early_stopping=decoding.early_stopping,
        repetition_penalty=decoding.repetition_penalty,
        no_repeat_ngram_size=decoding.no_repeat_ngram_size,
        output_scores=True,
        return_dict_in_generate=True,
        **extra,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    sequences = [row[len(prompt) :][:length] for row, length in zip(expected.sequences.tolist(), lengths, strict=True)]
    assert [candidate.token_ids for candidate in result.candidates] == sequences
    scores = torch.tensor([candidate.score for candidate in result.candidates], dtype=torch.float32)
    torch.testing.assert_close(scores, expected.sequences_scores, atol=1e-3, rtol=0)
