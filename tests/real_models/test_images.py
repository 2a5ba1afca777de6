"""SmolVLM-256M gives transformers' greedy tokens, through a job and through Serve."""

import json
from pathlib import Path

import PIL.Image
import pyarrow.parquet as pq
import pytest
import transformers

from tests.serve.support import serve_command
from tests.tiny_vision import ask, data_url

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES = Path(__file__).parents[2] / "examples" / "shapes"
OPTIONS = {"size": {"longest_edge": 1024}}  # few tiles, to be quick on a CPU
TOKENS = 16


def wide(name):
    """At the size above, this is two tiles and their overview."""
    return PIL.Image.open(SHAPES / f"{name}.png").resize((256, 128))


CONTENTS = [(wide("house"), "Describe this image."), ("Compare ", wide("circle"), " with ", wide("bars"), ".")]


@pytest.fixture(scope="module")
def expected():
    """For each prompt: its tokens, those of the reply, and the reply's text."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model, found = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32"), []
    for content in CONTENTS:
        text = processor.apply_chat_template(ask(*content), add_generation_prompt=True)
        images = [each for each in content if not isinstance(each, str)]
        inputs = processor(text=text, images=[images], return_tensors="pt", **OPTIONS)
        prompt = inputs["input_ids"][0].tolist()
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, len(prompt) :].tolist()
        found.append((prompt, reply, processor.decode(reply, skip_special_tokens=True)))
    return found


@pytest.mark.timeout(900)
def test_a_job(start, expected, tmp_path):
    with (tmp_path / "rows.jsonl").open("w") as rows:
        for number, content in enumerate(CONTENTS):
            names = {f"{number}-{at}.png": each for at, each in enumerate(content) if not isinstance(each, str)}
            for name, image in names.items():
                image.save(tmp_path / name)
            prompt = "".join(each if isinstance(each, str) else "<image>" for each in content)
            print(json.dumps({"prompt": prompt, "images": list(names)}), file=rows)
    settings = {
        "model": {"name": SMOLVLM, "image_options": OPTIONS},
        "engine": {"backend": "native", "device": "cpu", "kv_cache_gib": 0.25},
        "decoding": {"temperature": 0, "max_tokens": TOKENS},
    }
    assert start("run", settings, "--input", rows.name, "--output", tmp_path / "out").wait() == 0
    found = pq.read_table(tmp_path / "out").to_pylist()
    assert [(row["prompt_token_ids"], row["token_ids"], row["text"]) for row in found] == expected


@pytest.mark.timeout(900)
def test_the_openai_client(expected, tmp_path):
    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image_url", "image_url": {"url": data_url(each)}}

    settings = (f"model.image_options={json.dumps(OPTIONS)}", "engine.device=cpu", "engine.kv_cache_gib=0.25")
    with serve_command(SMOLVLM, tmp_path / "log", *settings) as (_, endpoint):
        for content, (prompt, tokens, text) in zip(CONTENTS, expected, strict=True):
            reply = endpoint.chat(
                [{"role": "user", "content": list(map(part, content))}], temperature=0, max_tokens=TOKENS
            )
            assert reply.choices[0].message.content.strip() == text.strip()
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
