"""Check that sampled rows obey a nested JSON schema, and time that beside unconstrained sampling (native engine).

Constrained rows end sooner than free ones, and a batch that empties runs at fewer tokens a second whatever the cause.
So each unconstrained row is made to run for exactly as many tokens as its constrained twin did.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from itertools import product
from statistics import median

import jsonschema

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.types import Candidate, Request
from draftline.engine.backends import create_engine
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.encoder import PromptEncoder


def closed_object(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 20}
SCHEMA = closed_object(
    name=WORD,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    address=closed_object(city=WORD, abroad={"type": "boolean"}),
    pets={"type": "array", "maxItems": 2, "items": closed_object(kind={"enum": ["cat", "dog", "fish"]}, name=WORD)},
)
JOBS = ["baker", "pilot", "nurse", "farmer", "judge", "painter", "miner", "teacher", "sailor", "chemist"]
PLACES = ["Lisbon", "Oslo", "Nairobi", "Lima", "Osaka", "Perth", "Quebec", "Cairo", "Delhi", "Dublin"]


def make_requests(encoder: PromptEncoder, rows: int, max_tokens: int) -> list[Request]:
    decoding = DecodingConfig(temperature=0.8, max_tokens=max_tokens, json_schema=SCHEMA)
    prompts = [
        f"Describe a {job} from {place} as JSON, with name, age, address and pets."
        for job, place in product(JOBS, PLACES)
    ]
    return [encoder.request(str(row), prompts[row % len(prompts)], decoding) for row in range(rows)]


def unconstrained_twin(request: Request, candidate: Candidate) -> Request:
    changes = {"json_schema": None, "ignore_eos": True, "max_tokens": len(candidate.token_ids)}
    return replace(request, decoding=request.decoding.model_copy(update=changes))


def timed(engine, requests: list[Request]) -> tuple[float, list[Candidate]]:
    """Tokens a second from an empty cache, and each request's candidate."""
    engine.reset()
    results = {}
    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.busy:
        results.update((update.request, update.result) for update in engine.step() if update.result)
    seconds = time.perf_counter() - start
    if errors := [result.error for result in results.values() if result.error]:
        sys.exit(f"{len(errors)} rows failed, such as {errors[0]}")
    candidates = [results[request].candidates[0] for request in requests]
    return sum(len(candidate.token_ids) for candidate in candidates) / seconds, candidates


def is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def measure(method: str, arguments: argparse.Namespace) -> bool:
    """Print one line of the table. True if every finished row was valid."""
    values = {"model": {"name": arguments.model}, "engine": {"backend": "native"}, "speculation": {"method": method}}
    settings = EngineSettings.parse(values)
    encoder = PromptEncoder(Checkpoint.open(settings.model), chat=True)
    requests = make_requests(encoder, arguments.rows, arguments.max_tokens)
    engine = create_engine(settings)
    timed(engine, make_requests(encoder, 8, 16))
    constrained, free = [], []
    for _ in range(arguments.repeats):
        rate, candidates = timed(engine, requests)
        constrained.append(rate)
        free.append(timed(engine, list(map(unconstrained_twin, requests, candidates)))[0])
    engine.close()
    finished = [candidate.text for candidate in candidates if candidate.finish_reason == "stop"]
    valid = sum(map(is_valid, finished))
    rates = f"{median(constrained):.1f} | {median(free):.1f} | {median(constrained) / median(free):.2f}"
    print(f"| {method} | {len(requests)} | {len(finished)} | {valid} | {rates} |", flush=True)
    return valid == len(finished)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculation", default="off,auto", help="the methods to try, with commas between")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Speculation | Rows | Finished | Valid | Tokens/s | Unconstrained | Ratio |\n" + "|---" * 7 + "|")
    outcomes = [measure(method, arguments) for method in arguments.speculation.split(",")]
    sys.exit(None if all(outcomes) else "a row that finished with `stop` does not validate")


if __name__ == "__main__":
    main()
