"""What each precision costs in accuracy, and the memory that loading it takes.

Float32 answers a workload's first prompts greedily. Each precision then predicts every token of that same text, and
is compared with transformers in float32 by the KL divergence over the whole vocabulary. For scale, llama.cpp's Q8_0
is simulated in transformers, by rounding both operands of every product, the LM head's included.

With --context, the workload's prompts are joined into longer ones, and only their ends and answers are compared.
"""

import argparse
import math
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from harness.contenders import DRAFTLINE_PRECISIONS, precision_settings
from harness.workloads import make_workload, read_conversations
from torch import Tensor

from draftline import LLM
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint
from draftline.models.runner import ModelRunner

Q8_0_GROUP = 32
COMPARED_END = 400  # prompt positions, with --context


class Text(NamedTuple):
    tokens: list[int]
    prompt_length: int
    compared: list[int]
    """Positions, in order. The first is 0, and the last predicts the last token."""


def load(model: str, precision: str) -> tuple[LLM, float]:
    """The engine, and this process's peak resident gigabytes. A cache takes no memory until it is written."""
    llm = LLM(model, **precision_settings(precision), engine={"backend": "native", "device": "cpu"})
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return llm, int(kibibytes) * 1024 / 1e9


def answer(model: str, prompts: list[list[int]], positions: int, context: int) -> tuple[list[Text], float]:
    llm, peak = load(model, "float32")
    length = math.ceil(positions / len(prompts))
    results = llm.generate(prompts, temperature=0, max_tokens=length, min_tokens=length)
    first, texts = max(context - COMPARED_END, 1), []
    for prompt, result in zip(prompts, results, strict=True):
        tokens = prompt + result.candidates[0].token_ids
        texts.append(Text(tokens, len(prompt), [0, *range(first, len(tokens) - 1)]))
    return texts, peak


@torch.inference_mode()
def engine_logits(model: str, precision: str, texts: list[Text]) -> tuple[list, float]:
    """[positions, vocabulary] for each text. A token's logits do not depend on its batch, so one pass does for all."""
    llm, peak = load(model, precision)
    runner = ModelRunner.for_one_sequence(llm._engine._runner.decoder, max(len(text.tokens) for text in texts))
    logits = []
    for text in texts:
        result = runner.forward([runner.own_span(text.tokens[:-1])])
        runner.refine(result, [0], [other.tokens[0] for other in texts])
        logits.append(runner.logits(result.hidden[text.compared]).numpy().copy())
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

    def logits(text: Text) -> Tensor:
        tokens, compared = torch.tensor([text.tokens[:-1]]), torch.tensor(text.compared)
        return model(tokens, use_cache=False, logits_to_keep=compared).logits[0]

    exact = [logits(text) for text in texts]
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(round_to_q8_0(module.weight))  # a tied embedding stays exact
            module.register_forward_pre_hook(lambda _, arguments: round_to_q8_0(arguments[0]))
    return exact, [logits(text) for text in texts]


def divergences(texts: list[Text], exact: list[Tensor], logits: list) -> tuple[Tensor, Tensor, Tensor]:
    """KL(exact || logits) at the positions that predict generated tokens, prompt tokens, and each second token."""
    generated, prompt = [], []
    for text, *both in zip(texts, exact, logits, strict=True):
        p, q = (torch.as_tensor(values).double().log_softmax(-1) for values in both)
        divergence = (p.exp() * (p - q)).sum(-1)
        split = text.compared.index(text.prompt_length - 1)
        prompt.append(divergence[:split])
        generated.append(divergence[split:])
    return torch.cat(generated), torch.cat(prompt), torch.stack([values[0] for values in prompt])


def choose_prompts(conversations: list, tokenizer, positions: int, context: int) -> list[list[int]]:
    """Enough for `positions`. One of `context` tokens is a user's turn that holds the next conversations' turns."""
    prompts: list[list[int]] = []
    if not context:
        for prompt in make_workload("chat", conversations, tokenizer).prompts:
            if sum(map(len, prompts)) - len(prompts) < positions:
                prompts.append(prompt)
        return prompts
    turns = []
    for messages in conversations:
        turns.append(messages[-1]["content"])
        [prompt] = make_workload("chat", [[{"role": "user", "content": "\n\n".join(turns)}]], tokenizer).prompts
        if len(prompt) >= context:
            prompts.append(prompt[: context // 2] + prompt[-context // 2 :])  # the template's ends stay
            turns = []
        if len(prompts) * COMPARED_END >= positions:
            return prompts
    raise SystemExit(f"the workload is too short for {positions} positions at a context of {context}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, help="JSON Lines with `messages`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=DRAFTLINE_PRECISIONS, default=["bfloat16", "int8"])
    parser.add_argument("--positions", type=int, default=800, help="of each kind, at least")
    parser.add_argument("--context", type=int, default=0, help="the length of each prompt, in tokens")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(ModelConfig(name=arguments.model), weights=True)
    conversations, sizes = read_conversations(arguments.workload), (arguments.positions, arguments.context)
    prompts = choose_prompts(conversations, checkpoint.tokenizer, *sizes)
    texts, peak = in_own_process(answer, arguments.model, prompts, *sizes)
    exact, simulated = reference_logits(checkpoint.folder, texts)
    baseline = divergences(texts, exact, simulated)
    print(f"{arguments.model}: {len(baseline[0])} generated and {len(baseline[1])} prompt positions")
    print(f"Loading in float32 peaks at {peak:.2f} GB. Mean KL from float32:\n")
    print("| Precision | Generated | x Q8_0 | Prompt | x Q8_0 | Position 0 | x Q8_0 | Peak GB |\n" + "|---" * 8 + "|")

    def show(name: str, kinds: tuple[Tensor, ...], memory: str) -> None:
        cells = [f"{own.mean():.3g} | {own.mean() / q8.mean():.2f}" for own, q8 in zip(kinds, baseline, strict=True)]
        print(f"| {name} | {' | '.join(cells)} | {memory} |", flush=True)

    show("Q8_0, simulated", baseline, "")
    for precision in arguments.precisions:
        logits, peak = in_own_process(engine_logits, arguments.model, precision, texts)
        show(precision, divergences(texts, exact, logits), f"{peak:.2f}")


if __name__ == "__main__":
    main()
