"""How the native engine's costs grow: with beam width, with the number of sequences, and with context length."""

import argparse
import random
import statistics
import time

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.types import Request
from draftline.engine.backends import create_engine
from draftline.models.decoder import Decoder

STEPS = 9
BEAM_PROMPT_TOKENS = 320
SAMPLED = {"temperature": 0.7, "top_p": 0.95}


class ModelClock:
    """Adds up the time spent inside the model."""

    def __init__(self) -> None:
        self.seconds = 0.0
        Decoder.forward, Decoder.logits = self._timed(Decoder.forward), self._timed(Decoder.logits)

    def _timed(self, method):
        def timed(*arguments):
            started = time.perf_counter()
            result = method(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def decode(engine, clock: ModelClock, prompt: list[int], requests: int, **settings) -> tuple[float, float, int]:
    """The median decoding step's seconds, in all and outside the model, and the most pages in use."""
    decoding = DecodingConfig.parse({"max_tokens": 100, "ignore_eos": True, **settings})
    batch = [Request(str(row), prompt, decoding) for row in range(requests)]
    for request in batch:
        engine.add(request)
    while engine.stats()["waiting_requests"]:
        engine.step()
    whole, outside, pages = [], [], 0
    for _ in range(STEPS):
        started, before = time.perf_counter(), clock.seconds
        engine.step()
        whole.append(time.perf_counter() - started)
        outside.append(whole[-1] - (clock.seconds - before))
        pages = max(pages, engine.stats()["pages_used"])
    for request in batch:
        engine.cancel(request)
    return statistics.median(whole), statistics.median(outside), pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    clock = ModelClock()
    engine = create_engine(
        EngineSettings.parse({"model": {"name": parser.parse_args().model}, "engine": {"device": "cpu"}})
    )
    tokens = random.Random(0).choices(range(3, 256), k=2000)

    print(f"Beams, behind a prompt of {BEAM_PROMPT_TOKENS} tokens (10 pages). Milliseconds per beam-token:\n")
    print("| Width | One search | 64 beams in all | Pages, one search | Pages if unshared |\n|---|---|---|---|---|")
    for width in (4, 8, 16, 32, 64):
        search = {"strategy": "beam", "num_beams": width}
        alone, _, pages = decode(engine, clock, tokens[:BEAM_PROMPT_TOKENS], 1, **search)
        full, _, _ = decode(engine, clock, tokens[:BEAM_PROMPT_TOKENS], 64 // width, **search)
        print(f"| {width} | {1e3 * alone / width:.2f} | {1e3 * full / 64:.2f} | {pages} | {11 * width} |")

    print("\nSampling at temperature 0.7 and top-p 0.95. Milliseconds per sequence per step:\n")
    print("| Sequences | Context | Whole step | Outside the model |\n|---|---|---|---|")
    for sequences, context in ((16, 200), (64, 200), (256, 200), (16, 700), (16, 2000)):
        whole, outside, _ = decode(engine, clock, tokens[:context], sequences // 8, n=8, **SAMPLED)
        print(f"| {sequences} | {context} | {1e3 * whole / sequences:.2f} | {1e3 * outside / sequences:.3f} |")


if __name__ == "__main__":
    main()
