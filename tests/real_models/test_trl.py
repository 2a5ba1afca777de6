"""Exports of real models' replies, as the real TRL trains on them and real chat templates render them."""

import json
import math
from importlib import resources

import datasets
import peft
import pyarrow.parquet as pq
import pytest
import transformers
import trl

from draftline import RefusedError
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.publish import publish
from draftline.pipelines.export.reply_forms import ReplyForms
from draftline.prompts.conversation import call_id
from tests.chat_models import TIDE, assistant, make_tokenizer, user
from tests.pipelines.export.support import loaded

SMALL, CALLER = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
PLACES = ["Bergen", "Oslo", "Tromsø", "Bodø", "Molde", "Narvik"]
CALL = {"id": call_id(), "type": "function", "function": {"name": "tide", "arguments": {"port": "Bergen"}}}


def two_steps(kind, model, dataset, folder):
    """Trains a LoRA, and gives the tokenized rows and the tokenizer."""
    trainer_class, config_class = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[kind]
    options = {"per_device_train_batch_size": 1, "gradient_checkpointing": False, "save_strategy": "no"}
    trainer = trainer_class(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        args=config_class(str(folder / kind), max_steps=2, use_cpu=True, bf16=False, report_to=[], **options),
        train_dataset=dataset,
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"),
    )
    result = trainer.train()
    assert result.global_step == 2
    assert 0 < result.training_loss < math.inf
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    return trainer.train_dataset, trainer.processing_class


def test_trl_trains_on_the_prompts_and_replies_that_were_generated(start, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"id": place, "place": place}) for place in PLACES))
    chat = {"name": "chat", "model": SMALL, "template": "In one short sentence, which country is {{ place }} in?"}
    calls = {"name": "calls", "from": "input", "model": CALLER, "template": "When is high tide in {{ place }}?"}
    settings = {
        "input": {"paths": [str(tmp_path / "in.jsonl")]},
        "output": {"path": (output := str(tmp_path / "out"))},
        "decoding": {"n": 3, "temperature": 0.9, "max_tokens": 48},
        "steps": [chat, calls | {"tools": [TIDE]}],
    }
    assert start("run", settings).wait() == 0

    publish(output, str(tmp_path / "published"), step="calls", split={"validation": 0.3})
    splits = datasets.load_dataset(str(tmp_path / "published"), cache_dir=str(tmp_path / "cache"))
    assert len(splits["validation"]) > 0
    assert any("tool_calls" in line["messages"][-1] for line in splits["train"])
    tokenized, tokenizer = two_steps("sft", CALLER, splits["train"], tmp_path)
    stored = {f"{row['id']}/{row['index']}": row for row in pq.read_table(f"{output}/calls").to_pylist()}
    for line_id, tokens in zip(splits["train"]["id"], tokenized["input_ids"], strict=True):
        row = stored[line_id]
        assert tokenizer.decode(tokens).strip() == tokenizer.decode(row["prompt_token_ids"] + row["token_ids"])

    export_results(output, str(tmp_path / "pairs.jsonl"), "preference", step="chat", by="-length(content)")
    pairs = loaded(tmp_path / "pairs.jsonl")
    tokenized, tokenizer = two_steps("dpo", SMALL, pairs, tmp_path)
    for line, tokens in zip(pairs, tokenized["chosen_ids"], strict=True):
        assert tokenizer.decode(tokens, skip_special_tokens=True).strip() == line["chosen"][0]["content"].strip()


def test_smollm3s_template_gives_back_its_reasoning_and_call():
    model, options = ModelConfig(name="HuggingFaceTB/SmolLM3-3B"), {"tools": [TIDE]}
    text = f"<think>\nThe moon.\n</think>\n<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    turn = ReplyForms(None).of(assistant("", reasoning_content="The moon.", tool_calls=[CALL]), text, model, options)
    render = Checkpoint.open(model).tokenizer.apply_chat_template
    prompt = render([user("When?")], tokenize=False, add_generation_prompt=True, **options)
    assert render([user("When?"), turn], tokenize=False, **options) == f"{prompt}{text}<|im_end|>\n"


def with_template(folder, name):
    """A model whose chat template is TRL's copy of a published one."""
    tokenizer = make_tokenizer("byte_level", (resources.files(trl) / f"chat_templates/{name}.jinja").read_text())
    tokenizer.save_pretrained(folder / name)
    transformers.LlamaConfig().save_pretrained(folder / name)
    return ModelConfig(name=str(folder / name)), tokenizer


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_published_templates_show_an_exported_turns_reasoning_and_arguments(tmp_path, name):
    model, tokenizer = with_template(tmp_path, name)
    thinks = {} if name in ("qwen2_5", "llama3_1") else {"reasoning_content": "The moon."}
    turn = ReplyForms(None).of(assistant("", tool_calls=[CALL], **thinks), None, model, {"tools": [TIDE]})
    shown = tokenizer.apply_chat_template([user("When?"), turn], tools=[TIDE], tokenize=False).partition("When?")[2]
    assert turn["tool_calls"] == [CALL]
    assert all(each in shown for each in ("Bergen", *thinks.values()))
    assert "\\" not in shown


def test_an_r1_distill_needs_a_template_that_keeps_its_reasoning(tmp_path):
    turn, text = assistant("At noon.", reasoning_content="The moon."), "The moon.\n</think>\n\nAt noon."
    model, _ = with_template(tmp_path, "deepseek_r1_distill")
    with pytest.raises(RefusedError, match="--replies inline"):
        ReplyForms(None).of(turn, text, model, {})
    _, tokenizer = with_template(tmp_path, "deepseek_r1_distill_training")
    messages = [user("When?"), ReplyForms("inline").of(turn, text, model, {})]
    assert f"<think>\n{text}" in tokenizer.apply_chat_template(messages, tokenize=False)
