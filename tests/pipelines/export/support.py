"""What the tests of exports, publications and reports share."""

import json
import sys

import pyarrow.parquet as pq
import pytest

from draftline import cli
from draftline.decoding.types import Candidate, Result
from draftline.pipelines.export.export import export_results
from tests.chat_models import spelled

SOLVE = {"name": "solve", "decoding": {"n": 4, "max_tokens": 6}, "columns": {"digit": "left(content, 1)::INTEGER"}}
JUDGE = {
    "name": "judge",
    "template": "Is {{ solve.content }} right?",
    "decoding": {"strategy": "score"},
    "continuations": ["Yes", "No"],
    "columns": {"p": "exp(logprob) / sum(exp(logprob)) OVER (PARTITION BY id)"},
    "keep": "index = 0",
}


def questions(count):
    return [{"id": f"q{n}", "question": f"What is {n} + {n}?", "level": ["easy", "hard"][n % 2]} for n in range(count)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def conversation(row):
    return [user(row["input"]["question"]), assistant(row["text"])]


def exported(bench, *arguments, name="export.jsonl", **options):
    target = bench.folder / name
    export_results(str(bench.output), str(target), *arguments, **options)
    if name.endswith(".parquet"):
        return pq.read_table(target).to_pylist()
    return [json.loads(line) for line in target.read_text().splitlines()]


def loaded(path):
    """A file as `datasets` gives it to a trainer."""
    import datasets

    read = datasets.Dataset.from_parquet if path.suffix == ".parquet" else datasets.Dataset.from_json
    return read(str(path), cache_dir=str(path.parent / "cache"))


def script(monkeypatch, tokenizer, say):
    """Makes the dice engine's replies `say(id, index)`."""

    def result(request):
        def candidate(index):
            text = say(request.id, index)
            tokens = [*spelled(tokenizer, text), tokenizer.eos_token_id]
            logprobs = [-1.0] * len(tokens)
            prompt = request.prompt_token_ids
            return Candidate(request.id, index, text, tokens, logprobs, None, sum(logprobs), -1.0, "stop", prompt)

        return Result(request.id, list(map(candidate, request.sample_indices)))

    monkeypatch.setattr("tests.pipelines.dice.dice_result", result)


def command(*arguments):
    """Runs the command line in this process, and gives its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["draftline", *map(str, arguments)])
        cli.main()
    return ending.value.code
