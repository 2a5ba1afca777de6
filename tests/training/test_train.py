import json
import random
import shutil
import tempfile
from array import array

import pytest
import torch

import draftline
from draftline.configs import DecodingConfig, EngineSettings
from draftline.models.architecture import LayerSpec
from draftline.models.batch import Batch, Span
from draftline.models.mtp import MtpHead
from draftline.models.runner import ModelRunner
from draftline.models.weights import Weights
from draftline.training.features import Example, FeatureStore
from draftline.training.head import Chains, TrainableHead
from draftline.training.muon import Muon
from draftline.training.train import Limits, train_head
from tests.engines import CPU, make_parts
from tests.tiny import ARCHITECTURES

GREEDY = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}


def prompts(count, seed):
    rng = random.Random(seed)
    return [rng.choices(range(8), k=4) for _ in range(count)]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(initializer_range=0.1)


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    with draftline.LLM(model) as llm:
        results = llm.generate(prompts(300, 0), **GREEDY)
    examples = [Example(result.id, result.prompt_token_ids, result.candidates[0].token_ids) for result in results]
    settings = EngineSettings.parse({"model": {"name": model, "dtype": "float32"}})
    folder, limits = tmp_path_factory.mktemp("head"), Limits(epochs=5, seconds=1e6, examples=300)
    return folder, train_head(settings, DecodingConfig.parse(GREEDY), examples, folder, limits, lambda *_: None)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "granitemoe", "gemma4", "qwen3_5_moe"])
@torch.no_grad()
def test_the_head_that_is_trained_is_the_head_that_runs(tiny, architecture):
    decoder = make_parts(tiny(architecture), device=CPU).runner.decoder
    attention, mlp = decoder.architecture.trained_head_layer
    torch.manual_seed(0)
    trainable = TrainableHead(decoder.architecture)
    for parameter in trainable.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    tokens = random.Random(0).choices(range(256), k=41)
    with tempfile.TemporaryFile() as file:
        store = FeatureStore(decoder, file)
        store.add(Example("0", tokens[:30], tokens[30:]))
        hidden = store[0].hidden  # of the first 40 tokens
    embedded, rotary = decoder.embed(torch.tensor(tokens[1:])), decoder.loader.rotary(attention.rope)
    chains = Chains(trainable, embedded, hidden, [40], rotary, starts=torch.tensor([33, 36, 37]))

    weights = Weights({f"mtp.{k}": v.clone for k, v in trainable.state_dict().items()})
    head = MtpHead(decoder, weights, [LayerSpec(attention, (mlp,))])
    runner, pages, inputs = ModelRunner(decoder, head, 2, 1), array("i", [1, 0]), None
    head.absorb(Batch([Span(tokens[:38], 0, pages)], CPU), hidden[:38], runner.cache)
    for depth in range(3):  # the last chain, which must not see the drafts of the others
        logits, inputs = runner.draft([Span([tokens[38 + depth]], 38 + depth, pages)], inputs, depth)
        torch.testing.assert_close(logits, decoder.logits(chains.outputs[-1:]), atol=1e-3, rtol=0)
        chains.advance(torch.ones(3, dtype=torch.bool))
    assert chains.rows.tolist() == [36, 39]  # it ended with its example


def test_every_token_of_a_long_output_is_in_one_piece_behind_its_context(tiny, monkeypatch):
    monkeypatch.setattr("draftline.training.features.MAX_CONTEXT_TOKENS", 12)
    monkeypatch.setattr("draftline.training.features.PIECE_TOKENS", 8)
    parts, tokens = make_parts(tiny(), device=CPU), list(range(50))
    hidden = parts.runner.forward([Span(tokens, 0, array("i", [0, 1]))]).hidden
    with tempfile.TemporaryFile() as file:
        store = FeatureStore(parts.runner.decoder, file)
        store.add(Example("first", [1, 2], [3, 4]))
        pieces = [store[number] for number in store.add(Example("long", tokens[:20], tokens[20:]))]
    assert [token for piece in pieces for token in piece.tokens[-piece.outputs :].tolist()] == tokens[21:]
    for piece in pieces:
        assert len(piece.tokens) - piece.outputs == 12
        torch.testing.assert_close(piece.hidden, hidden[piece.tokens[:-1]], atol=5e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_as_pytorchs_does(shape):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(shape))
    theirs = torch.nn.Parameter(ours.detach().clone())
    muon, reference = Muon([ours], torch.bfloat16), torch.optim.Muon([theirs], 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        muon.step(0.1)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)


def test_a_trained_head_foresees_new_rows_and_changes_none(model, trained):
    folder, report = trained
    assert (report.examples, report.held_out_rows) == (270, 30)
    assert report.first_draft_accuracy > 0.4
    assert report.tokens_per_step > 1.4
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "head.safetensors"]
    with draftline.LLM(model, speculation={"method": "off"}) as llm:
        plain = llm.generate(prompts(20, 1), **GREEDY)
    with draftline.LLM(model, mtp_head=folder, speculation={"method": "mtp", "adaptive": False}) as llm:
        assert [r.candidates for r in llm.generate(prompts(20, 1), **GREEDY)] == [r.candidates for r in plain]
        assert llm.stats()["accepted_tokens"] > 0.25 * llm.stats()["generated_tokens"]


def test_a_head_is_refused_for_another_model_of_the_same_shape(tiny, trained):
    with pytest.raises(draftline.RefusedError, match="trained for another model"):
        draftline.LLM(tiny(seed=1), mtp_head=trained[0])


def test_a_folder_that_is_no_head_or_a_newer_one_is_refused(model, trained, tmp_path):
    with pytest.raises(draftline.RefusedError, match="holds no MTP head"):
        draftline.LLM(model, mtp_head=model)
    config = shutil.copytree(trained[0], tmp_path / "head") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(draftline.RefusedError, match="upgrade"):
        draftline.LLM(model, mtp_head=config.parent)
