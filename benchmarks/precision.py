"""What each precision costs in accuracy, and the memory that loading it takes.

Float32 answers a workload's first prompts greedily. Each precision then predicts every token of that same text, and
is compared with transformers in float32 by the KL divergence over the whole vocabulary. For scale, llama.cpp's Q8_0
is simulated in transformers, by rounding both operands of every product, the LM head's included.
"""

import argparse
import math
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from harness.contenders import PRECISIONS, precision_settings
from harness.workloads import make_workload, read_conversations
from torch import Tensor

from draftline import LLM
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint
from draftline.models.runner import ModelRunner

Q8_0_GROUP = 32


class Text(NamedTuple):
    tokens: list[int]
    prompt_length: int


def load(model: str, precision: str) -> tuple[LLM, float]:
    """The engine, and this process's peak resident gigabytes. A cache takes no memory until it is written."""
    llm = LLM(model, **precision_settings(precision), engine={"backend": "native", "device": "cpu"})
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return llm, int(kibibytes) * 1024 / 1e9


def answer(model: str, prompts: list[list[int]], positions: int) -> tuple[list[Text], float]:
    llm, peak = load(model, "float32")
    length = math.ceil(positions / len(prompts))
    results = llm.generate(prompts, temperature=0, max_tokens=length, min_tokens=length)
    pairs = zip(prompts, results, strict=True)
    return [Text(prompt + result.candidates[0].token_ids, len(prompt)) for prompt, result in pairs], peak


@torch.inference_mode()
def engine_logits(model: str, precision: str, texts: list[Text]) -> tuple[list, float]:
    """[positions, vocabulary] for each text. A token's logits do not depend on its batch, so one pass does for all."""
    llm, peak = load(model, precision)
    runner = ModelRunner.for_one_sequence(llm._engine._runner.decoder, max(len(text.tokens) for text in texts))
    logits = []
    for text in texts:
        result = runner.forward([runner.own_span(text.tokens[:-1])])
        runner.refine(result, [0], [other.tokens[0] for other in texts])
        logits.append(runner.logits(result.hidden).numpy().copy())
    return logits, peak


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def round_to_q8_0(values: Tensor) -> Tensor:
    groups = values.unflatten(-1, (-1, Q8_0_GROUP))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / scale).nan_to_num_().round_().mul_(scale.half().float()).flatten(-2)


@torch.no_grad()
def reference_logits(folder: Path, texts: list[Text]) -> tuple[list[Tensor], list[Tensor]]:
    """transformers in float32, and then with Q8_0's rounding."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    inputs = [torch.tensor([text.tokens[:-1]]) for text in texts]
    exact = [model(tokens, use_cache=False).logits[0] for tokens in inputs]
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(round_to_q8_0(module.weight))  # a tied embedding stays exact
            module.register_forward_pre_hook(lambda _, arguments: round_to_q8_0(arguments[0]))
    return exact, [model(tokens, use_cache=False).logits[0] for tokens in inputs]


def divergences(texts: list[Text], exact: list[Tensor], logits: list) -> tuple[Tensor, Tensor, Tensor]:
    """KL(exact || logits) at the positions that predict generated tokens, prompt tokens, and each second token."""
    generated, prompt = [], []
    for text, *both in zip(texts, exact, logits, strict=True):
        p, q = (torch.as_tensor(values).double().log_softmax(-1) for values in both)
        divergence = (p.exp() * (p - q)).sum(-1)
        prompt.append(divergence[: text.prompt_length - 1])
        generated.append(divergence[text.prompt_length - 1 :])
    return torch.cat(generated), torch.cat(prompt), torch.stack([values[0] for values in prompt])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, help="JSON Lines with `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["bfloat16", "int8"])
    parser.add_argument("--positions", type=int, default=800, help="of each kind, at least")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(ModelConfig(name=arguments.model), weights=True)
    prompts = []
    for prompt in make_workload("chat", read_conversations(arguments.workload), checkpoint.tokenizer).prompts:
        if sum(map(len, prompts)) - len(prompts) < arguments.positions:
            prompts.append(prompt)

    texts, peak = in_own_process(answer, arguments.model, prompts, arguments.positions)
    exact, simulated = reference_logits(checkpoint.folder, texts)
    baseline = divergences(texts, exact, simulated)
    print(f"{arguments.model}: {len(baseline[0])} generated and {len(baseline[1])} prompt positions")
    print(f"Loading in float32 peaks at {peak:.2f} GB. Mean KL from float32:\n")
    print("| Precision | Generated | x Q8_0 | Prompt | x Q8_0 | Position 0 | x Q8_0 | Peak GB |\n" + "|---" * 8 + "|")

    def show(name: str, kinds: tuple[Tensor, ...], memory: str) -> None:
        cells = [f"{own.mean():.2g} | {own.mean() / q8.mean():.2f}" for own, q8 in zip(kinds, baseline, strict=True)]
        print(f"| {name} | {' | '.join(cells)} | {memory} |", flush=True)

    show("Q8_0, simulated", baseline, "")
    for precision in arguments.precisions:
        logits, peak = in_own_process(engine_logits, arguments.model, precision, texts)
        show(precision, divergences(texts, exact, logits), f"{peak:.2f}")


if __name__ == "__main__":
    main()
