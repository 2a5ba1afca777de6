"""Verified output is right even with a broken head, so these compare the draft logits themselves."""

import copy
import random
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from draftline.engine.native.engine import NativeEngine
from tests.engines import make_parts, reference_model, request, run


@cache
def reference_head(folder, layers):
    """transformers' head. It maps one layer from this layout; Qwen's further layers share its projection and norms."""
    model = copy.copy(reference_model(folder))
    model.config = copy.deepcopy(model.config)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel.from_pretrained(model).eval()
    stored = load_file(f"{folder}/model.safetensors")
    for level in range(1, layers):
        head.layers.append(copy.deepcopy(head.layers[0]))
        prefix = f"mtp.layers.{level}."
        own = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
        head.layers[level].mtp_block.load_state_dict(own)
    return head


@torch.no_grad()
def reference_draft_logits(folder, layers, known, drafts):
    """The logits of the draft that follows `known` and `drafts`, with no cache."""
    model, head = reference_model(folder), reference_head(folder, layers)
    hidden = model.model(torch.tensor([known[:-1]]), use_cache=False).last_hidden_state
    for depth in range(len(drafts) + 1):
        tokens, below, outputs = torch.tensor([known + drafts[:depth]]), hidden, []
        for level, layer in enumerate(head.layers):
            positions = torch.arange(level + 1, tokens.shape[1])[None]
            embedded = model.get_input_embeddings()(tokens[:, level + 1 :])
            rotary = model.model.rotary_emb(embedded, positions[None].expand(3, 1, -1))
            below = layer(embedded, below[:, : positions.shape[1]], rotary, None, positions, None)
            outputs.append(below[:, -1:])
        hidden = torch.cat([hidden, outputs[depth % layers]], dim=1)
    return model.lm_head(hidden[0, -1])


@pytest.mark.parametrize("page_size", [None, 4], ids=["tuned", "portable"])
@pytest.mark.parametrize(
    ("family", "layers", "loud"),
    [("qwen3_5", 1, False), ("qwen3_5", 1, True), ("qwen3_5", 2, True), ("qwen3_5_moe", 1, True)],
)
def test_draft_logits_equal_transformers(tiny, monkeypatch, family, layers, loud, page_size):
    """Through chunked prefill, prefix hits, forks, accepted and rejected drafts, and preemption."""
    folder = tiny(family, mtp_layers=layers, loud=loud)
    pages = 26 if page_size else 6
    parts = make_parts(
        folder, method="mtp", adaptive=False, max_draft_tokens=3, page_size=page_size, pages=pages, prefill=27
    )
    engine, seen, chains = NativeEngine(parts), [], {}
    draft = parts.runner.head.draft

    def recording(batch, inputs, depth, memory):
        logits, following = draft(batch, inputs, depth, memory)
        sequences = {id(held.block_table): sequence for sequence, held in engine._blocks.allocations.items()}
        for span, row in zip(batch.spans, logits, strict=True):
            sequence = sequences[id(span.block_table)]
            chains[sequence] = chains[sequence] + span.tokens if depth else []
            seen.append((sequence.tokens.tolist(), chains[sequence], row.to("cpu", copy=True)))
        return logits, following

    monkeypatch.setattr(parts.runner.head, "draft", recording)
    rng = random.Random(0)
    prefix = rng.choices(range(256), k=56)
    run(engine, *(request(prefix + rng.choices(range(256), k=i), str(i), n=2, max_tokens=12) for i in range(1, 5)))
    stats = engine.stats()
    assert stats["preemptions"] > 0
    assert stats["cached_prompt_tokens"] > 0
    assert not loud or 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    checked = rng.sample(seen, 24)
    assert {len(drafts) for _, drafts, _ in checked} == {0, 1, 2}
    for known, drafts, logits in checked:
        torch.testing.assert_close(logits, reference_draft_logits(folder, layers, known, drafts), atol=1e-3, rtol=0)
