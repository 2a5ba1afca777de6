"""Captioning drawn images with SmolVLM: the speed of each engine, and a job's memory as its images multiply.

    python benchmarks/images.py speed [draftline transformers vllm] [--images 16] [--samples 4] [--tokens 64] [--split]
    python benchmarks/images.py memory [16 160] [--tile 512]

Every engine gets the same images and text, in float32, and writes exactly `--tokens` tokens for each sample. The time
runs from PIL images to text, after a warm-up on another image. Without `--split` an image is one tile; with it, the
model's default of 13. `vllm` is vLLM's own `LLM`, so run that contender with the Python that has it.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness.contenders import VLLM_ARGS, vllm_cpu_environment
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."
TEMPERATURE = 0.8
CACHE_GIB = 0.25  # for `memory`. Finished prompts stay cached until this is full, with or without images.

Generate = Callable[[list[Image.Image], int], list[str]]
"""Takes the images and the tokens to write, and gives every sample's text."""


def drawing(seed: int) -> Image.Image:
    """Shapes on a grainy ground, so that its file is as large as a photograph's."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(200, 256, (768, 1024, 3), np.uint8))
    pen = ImageDraw.Draw(image)
    for draw in (pen.ellipse, pen.rectangle, pen.ellipse):
        left, top, size = random.integers(100, 500, 3).tolist()
        draw((left, top, left + size, top + size), fill=tuple(random.integers(200, size=3).tolist()))
    return image


def messages(image: Image.Image | None = None) -> list[dict]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]


def draftline_engine(options: dict, samples: int) -> Generate:
    import draftline

    llm = draftline.LLM(MODEL, image_options=options, engine={"backend": "native", "device": "cpu"})

    def generate(images: list[Image.Image], tokens: int) -> list[str]:
        settings = {"n": samples, "temperature": TEMPERATURE, "max_tokens": tokens, "ignore_eos": True}
        return [each.text for row in llm.generate(list(map(messages, images)), **settings) for each in row.candidates]

    return generate


def transformers_engine(options: dict, samples: int) -> Generate:
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    text = processor.apply_chat_template(messages(), add_generation_prompt=True)

    def generate(images: list[Image.Image], tokens: int) -> list[str]:
        inputs = processor(
            text=[text] * len(images), images=[[each] for each in images], return_tensors="pt", **options
        )
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": samples}
        written = model.generate(**inputs, **sampling, max_new_tokens=tokens, min_new_tokens=tokens)
        return processor.batch_decode(written[:, -tokens:], skip_special_tokens=True)

    return generate


def vllm_engine(options: dict, samples: int) -> Generate:
    os.environ.update(vllm_cpu_environment())
    import vllm

    llm = vllm.LLM(MODEL, dtype="float32", mm_processor_kwargs=options, limit_mm_per_prompt={"image": 1}, **VLLM_ARGS)
    text = llm.get_tokenizer().apply_chat_template(messages(), add_generation_prompt=True, tokenize=False)

    def generate(images: list[Image.Image], tokens: int) -> list[str]:
        sampling = vllm.SamplingParams(n=samples, temperature=TEMPERATURE, max_tokens=tokens, ignore_eos=True)
        prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in images]
        return [each.text for row in llm.generate(prompts, sampling, use_tqdm=False) for each in row.outputs]

    return generate


ENGINES = {"draftline": draftline_engine, "transformers": transformers_engine, "vllm": vllm_engine}


def speed(name: str, arguments: argparse.Namespace) -> str:
    generate = ENGINES[name]({"do_image_splitting": arguments.split}, arguments.samples)
    generate([drawing(arguments.images).resize((1024, 64))], 2)
    images, started = list(map(drawing, range(arguments.images))), time.perf_counter()
    texts = generate(images, arguments.tokens)
    seconds = time.perf_counter() - started
    assert len(texts) == arguments.images * arguments.samples
    return f"{name}: {seconds:.1f} s for {len(texts)} samples of {arguments.tokens} tokens"


def memory(count: int, arguments: argparse.Namespace) -> str:
    """A whole job in this process, so that its peak is that of the driver and the worker together."""
    from draftline import JobConfig
    from draftline.pipelines.driver.executors import LocalExecutor
    from draftline.pipelines.driver.run import Options, run_on

    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("w") as rows:
            for seed in range(count):
                drawing(seed).save(f"{folder}/{seed}.png", compress_level=1)
                print(json.dumps({"prompt": QUESTION, "image": f"{seed}.png"}), file=rows)
        options = {"do_image_splitting": arguments.split, "max_image_size": {"longest_edge": arguments.tile}}
        settings = {
            "model": {"name": MODEL, "image_options": options},
            "input": {"paths": rows.name},
            "output": {"path": f"{folder}/out"},
            "engine": {"backend": "native", "device": "cpu", "kv_cache_gib": CACHE_GIB},
            "decoding": {"n": arguments.samples, "temperature": TEMPERATURE, "max_tokens": arguments.tokens},
        }
        with contextlib.redirect_stdout(sys.stderr):
            run_on(LocalExecutor(), JobConfig.parse(settings), Options())
    return f"{count} images: a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("cases", nargs="*", help="engines for speed, and numbers of images for memory")
    for name, default in {"images": 16, "samples": 4, "tokens": 64, "tile": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--split", action="store_true")
    arguments = parser.parse_args()
    cases = arguments.cases or {"speed": ["draftline", "transformers"], "memory": ["16", "160"]}[arguments.measure]
    if len(cases) == 1:
        print(speed(cases[0], arguments) if arguments.measure == "speed" else memory(int(cases[0]), arguments))
        return
    flags = sys.argv[2 + len(arguments.cases) :]
    for case in cases:  # each in a process of its own
        subprocess.run([sys.executable, __file__, arguments.measure, case, *flags], check=True)


if __name__ == "__main__":
    main()
