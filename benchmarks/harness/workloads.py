"""The workloads' settings, and their prompts as token ids."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    name: str
    max_tokens: int
    together: bool = True
    """Whether the prompts are given all at once, or one at a time."""
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    beams: int = 0
    ignore_eos: bool = False
    prompts: list[list[int]] = field(default_factory=list)

    def batches(self) -> list[list[list[int]]]:
        return [self.prompts] if self.together else [[prompt] for prompt in self.prompts]

    def warm_up(self) -> "Workload":
        """Enough of this workload to compile and allocate what it needs."""
        return replace(self, max_tokens=min(self.max_tokens, 16), prompts=self.prompts[: 8 if self.together else 2])


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("chat", 128),
        Workload("fewshot", 96, n=8, temperature=0.7, top_p=0.95),
        Workload("long", 384, temperature=0.7, top_p=0.95, ignore_eos=True),
        Workload("beam", 48, beams=4),
        Workload("open", 128, together=False),
        Workload("edit", 160, together=False),
        Workload("math", 128, together=False),
    )
}


def read_conversations(path: Path) -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]


def make_workload(name: str, conversations: list[list[dict[str, str]]], tokenizer) -> Workload:
    """Every contender is given the same token ids, so none is timed on its chat template."""
    texts = [
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        for messages in conversations
    ]
    return replace(WORKLOADS[name], prompts=[tokenizer.encode(text, add_special_tokens=False) for text in texts])
