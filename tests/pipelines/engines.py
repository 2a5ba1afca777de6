"""A trivial engine whose results follow from the prompt, and whose faults are scripted by words in it."""

import json
import os
import time
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from draftline.actors.worker import Loader
from draftline.decoding.types import Candidate, Result, Update
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


def expected_tokens(row_id, index, seed=0):
    return [zlib.crc32(f"{seed} {row_id} {index}".encode()) % 256, 7]


class ByteTokenizer:
    """Spares each test's actors the seconds that transformers takes to import."""

    chat_template = bos_token_id = None

    def encode(self, text, **options):
        return list(text.encode())


class ByteCheckpoint(Checkpoint):
    @cached_property
    def tokenizer(self):
        return ByteTokenizer()


def write_model(folder, context=256):
    """The least that passes for a checkpoint folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 256, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return str(folder)


@dataclass(frozen=True)
class Trivial(Loader):
    """Keeps its log, and looks for its signals, in `control`. In a prompt:

    - `POISON` kills the process, and `RAISE` fails the engine;
    - `FLAKY` is an error row until the file `fixed` exists;
    - `WAIT` gets no result until the file `go` exists;
    - `LONG` takes a thousand steps, where other rows take ten.
    """

    control: Path
    actors: int = 1
    """Loading waits for this many processes."""
    refuse: bool = False
    real_tokenizer: bool = False

    def checkpoint(self, config):
        return (Checkpoint if self.real_tokenizer else ByteCheckpoint).open(config.model)

    def engine(self, config):
        if self.refuse:
            raise RefusedError("this model cannot be loaded")
        self.log("loads", os.getpid())
        while len(self.read("loads")) < self.actors:
            time.sleep(0.05)
        return ScriptedEngine(self, config.engine.max_sequences)

    def log(self, name, value):
        with open(self.control / name, "a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self, name):
        path = self.control / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class ScriptedEngine:
    def __init__(self, loader, max_sequences):
        self._loader, self._max_sequences = loader, max_sequences
        self._steps_left = {}
        self._tokens = 0

    def add(self, request):
        prompt = bytes(token % 256 for token in request.prompt_token_ids)
        self._loader.log("rows", [request.id, os.getpid()])
        if b"FLAKY" in prompt and not (self._loader.control / "fixed").exists():
            raise RowError("flaky", "not yet")
        self._steps_left[request] = [prompt, 1000 if b"LONG" in prompt else 10]

    def step(self):
        updates = []
        going = (self._loader.control / "go").exists()
        running = [(request, state) for request, state in self._steps_left.items() if going or b"WAIT" not in state[0]]
        if not running:
            time.sleep(0.02)
        for request, state in running[: self._max_sequences]:
            if b"POISON" in state[0]:
                os._exit(9)
            if b"RAISE" in state[0]:
                raise RuntimeError("a scripted failure")
            state[1] -= 1
            if not state[1]:
                del self._steps_left[request]
                updates.append(Update(request, result=trivial_result(request)))
                self._tokens += 2 * request.decoding.n
        return updates

    def cancel(self, request):
        self._steps_left.pop(request, None)

    @property
    def busy(self):
        return bool(self._steps_left)

    def stats(self):
        return {"generated_tokens": self._tokens}

    def close(self):
        pass


def trivial_result(request):
    def candidate(index):
        tokens = expected_tokens(request.id, index, request.decoding.seed)
        text, prompt = f"{request.id}/{index}", request.prompt_token_ids
        return Candidate(request.id, index, text, tokens, [-1.0, -2.0], [0.0, 0.0], -3.0, -1.5, "stop", prompt)

    candidates = [candidate(index) for index in range(request.decoding.n)]
    return Result(request.id, candidates, drafted_tokens=3, accepted_tokens=1, verified_steps=request.decoding.n)
