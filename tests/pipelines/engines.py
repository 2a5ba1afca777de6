"""A trivial engine whose results follow from the prompt, and whose faults are scripted by words in it."""

import json
import os
import time
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE

from draftline.actors.model import Loader
from draftline.decoding.types import Candidate, Result, Update
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


def expected_tokens(row_id, index, seed=0):
    return [zlib.crc32(f"{seed} {row_id} {index}".encode()) % 256, 7]


class ByteTokenizer:
    """Spares each test's actors the seconds that transformers takes to import."""

    chat_template = bos_token_id = None
    backend_tokenizer = Tokenizer(BPE())  # it has no marker of reasoning or of calls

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
    - `WAIT` gets no result until the file `go` exists, or with `three-may-go` unless it is among the first three.
    """

    control: Path
    actors: int = 1
    """No row gets a result until this many processes have been given rows."""
    refuse: bool = False

    def checkpoint(self, config):
        return ByteCheckpoint.open(config.model)

    def engine(self, config):
        if self.refuse:
            raise RefusedError("this model cannot be loaded")
        self.log("loads", os.getpid())
        return ScriptedEngine(self)

    def signalled(self, name):
        return (self.control / name).exists()

    def log(self, name, value):
        with open(self.control / name, "a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self, name):
        path = self.control / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be half-written
        return [json.loads(line) for line in lines]

    def all_actors_have_rows(self):
        return self.actors == 1 or len({process for _, process in self.read("rows")}) >= self.actors


class ScriptedEngine:
    kernel_path, context_length, reproducible = "scripted", 256, True

    def __init__(self, loader):
        self._loader = loader
        self._prompts = {}
        self._finished = 0

    def add(self, request):
        prompt = bytes(token % 256 for token in request.prompt_token_ids)
        self._loader.log("rows", [request.id, os.getpid()])
        if b"FLAKY" in prompt and not self._loader.signalled("fixed"):
            raise RowError("flaky", "not yet")
        self._prompts[request] = prompt

    def step(self):
        going = self._loader.signalled("go") or (self._finished < 3 and self._loader.signalled("three-may-go"))
        request = next((each for each, prompt in self._prompts.items() if going or b"WAIT" not in prompt), None)
        if request is None or not self._loader.all_actors_have_rows():
            time.sleep(0.05)
            return []
        prompt = self._prompts.pop(request)
        if b"POISON" in prompt:
            os._exit(9)
        if b"RAISE" in prompt:
            raise RuntimeError("a scripted failure")
        self._finished += 1
        return [Update(request, result=trivial_result(request))]

    def cancel(self, request):
        self._prompts.pop(request, None)

    @property
    def busy(self):
        return bool(self._prompts)

    def stats(self):
        return {}

    def close(self):
        pass


def trivial_result(request):
    def candidate(index):
        tokens = expected_tokens(request.id, index, request.decoding.seed)
        text, prompt = f"{request.id}/{index}", request.prompt_token_ids
        return Candidate(request.id, index, text, tokens, [-1.0, -2.0], [0.0, 0.0], -3.0, -1.5, "stop", prompt)

    candidates = [candidate(index) for index in request.sample_indices]
    return Result(request.id, candidates, drafted_tokens=3, accepted_tokens=1, verified_steps=request.decoding.n)
