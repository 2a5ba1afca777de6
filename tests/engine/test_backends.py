"""The choice of a backend, which needs no engine: whether vLLM is installed is the one thing pretended."""

import json
import shutil
import threading

import pytest

from draftline.configs import DecodingConfig, EngineSettings, Settings, SpeculationConfig
from draftline.engine import backends
from draftline.engine.vllm.arguments import default_environment, engine_arguments
from draftline.engine.vllm.engine import startup_lock
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint

NATIVE_ONLY = [
    ({"strategy": "beam"}, "beam"),
    ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
    ({"temperature": 2.5}, "temperature"),
    ({"temperature": 0.001}, "temperature"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"min_p": 0.1, "top_p": 0.9}, "min_p"),
    ({"prompt_lookup_num_tokens": 4}, "prompt_lookup_num_tokens"),
]


@pytest.fixture
def choose(tiny, monkeypatch):
    def choice(
        decoding=None, *, installed=True, on_gpu=True, bfloat16=True, model=None, speculation=None, gpus=1, **engine
    ):
        monkeypatch.setattr(backends, "vllm_installed", lambda: installed)
        values = {
            "model": {"name": tiny(), **(model or {})},
            "engine": engine,
            "speculation": speculation,
            "gpus": gpus,
        }
        return backends.resolve(
            EngineSettings.parse(values), [DecodingConfig.parse(decoding)], backends.Hardware(on_gpu, bfloat16)
        )

    return choice


def test_auto_takes_vllm_only_when_installed_and_on_a_gpu(choose):
    chosen = choose()
    assert (chosen.backend, chosen.dtype) == ("vllm", "bfloat16")
    assert "reproducibility promise does not hold" in chosen.reason
    chosen = choose(installed=False)
    assert (chosen.backend, chosen.dtype, chosen.reason) == ("native", "bfloat16", "vLLM is not installed")
    chosen = choose(on_gpu=False)
    assert (chosen.backend, chosen.dtype, chosen.reason) == ("native", "float32", "there is no GPU")


def test_the_device_is_pinned_and_a_missing_gpu_never_means_the_cpu(choose, monkeypatch):
    assert choose(on_gpu=False).settings.engine.device == "cpu"
    planned = choose(installed=False).settings
    assert planned.engine.device == "cuda"
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    with pytest.raises(RefusedError, match=r"sees 0 GPUs.*driver supports CUDA 13.0"):
        backends.require_device(planned.engine.device)


def test_vllm_chooses_the_dtype_on_a_gpu_without_bfloat16(choose):
    """It refuses Gemma in float16, so we must not ask for that."""
    chosen = choose(bfloat16=False)
    assert engine_arguments(chosen.settings, chosen.checkpoint, on_gpu=True)["dtype"] == "auto"
    assert choose(bfloat16=False, model={"dtype": "float32"}).dtype == "float32"


def test_resolved_settings_check_a_row_without_opening_the_model_again(choose, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    resolved = choose(model={"name": folder}, speculation={"method": "mtp"})
    shutil.rmtree(folder)
    resolved.check(DecodingConfig(temperature=0.7))
    with pytest.raises(RefusedError, match="vLLM does not support a temperature"):
        resolved.check(DecodingConfig(temperature=2.5))


def test_more_logit_biases_than_vllm_has_room_for_are_refused(choose):
    with pytest.raises(RefusedError, match="1,024 logit_bias"):
        choose({"logit_bias": dict.fromkeys(range(1025), 1)}, backend="vllm")


@pytest.mark.parametrize(("decoding", "named"), NATIVE_ONLY)
def test_what_vllm_lacks_sends_auto_to_native_and_is_refused_on_vllm(choose, decoding, named):
    chosen = choose(decoding)
    assert chosen.backend == "native"
    assert named in chosen.reason
    with pytest.raises(RefusedError, match=f"{named}.*engine.backend: native"):
        choose(decoding, backend="vllm")


def test_speculation_on_vllm(choose, tiny):
    assert choose({"logit_bias": {1: 2}}).backend == "vllm"
    assert choose({"logit_bias": {1: 2}}, speculation={"method": "lookup"}).backend == "native"
    assert choose({"min_tokens": 4}, speculation={"method": "lookup"}).backend == "native"
    assert choose({"min_tokens": 4, "ignore_eos": True}, speculation={"method": "lookup"}).backend == "vllm"
    assert choose(model={"name": tiny("qwen3_5")}, speculation={"method": "mtp"}).backend == "vllm"
    with pytest.raises(RefusedError, match="no MTP head"):
        choose(backend="vllm", speculation={"method": "mtp"})
    with pytest.raises(RefusedError, match="mtp_head"):
        choose(backend="vllm", model={"mtp_head": "head"})
    with pytest.raises(RefusedError, match="not both"):
        choose(speculation={"method": "off"}, vllm_args={"speculative_config": {"method": "ngram"}})


@pytest.mark.parametrize(
    "drafting", [{"speculation": {"method": "lookup"}}, {"vllm_args": {"speculative_config": {"method": "ngram"}}}]
)
def test_vllm_on_cpu_speculates_only_when_greedy(choose, drafting):
    assert choose({"temperature": 1}, backend="vllm", **drafting).backend == "vllm"
    assert choose({"temperature": 0}, backend="vllm", on_gpu=False, **drafting).backend == "vllm"
    assert choose({"strategy": "score"}, backend="vllm", on_gpu=False, **drafting).backend == "vllm"
    with pytest.raises(RefusedError, match="speculation on CPU at a temperature above 0"):
        choose({"temperature": 1}, backend="vllm", on_gpu=False, **drafting)


def test_auto_takes_vllm_for_a_model_that_only_it_supports(choose, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "other")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "olmo", "architectures": ["OlmoForCausalLM"]})
    )
    assert choose(model={"name": folder}, on_gpu=False).backend == "vllm"
    with pytest.raises(RefusedError, match=r"(?i)olmo"):
        choose(model={"name": folder}, installed=False)


def test_settings_that_neither_backend_covers_name_both_causes(choose):
    with pytest.raises(RefusedError, match=r"one GPU.*beam"):
        choose({"strategy": "beam"}, gpus=2)


def test_a_bad_schema_is_refused_whatever_the_backend(choose):
    for backend in ("auto", "native", "vllm"):
        for on_gpu in (False, True):
            with pytest.raises(RefusedError, match="json_schema"):
                choose({"json_schema": {"type": "nonsense"}}, backend=backend, on_gpu=on_gpu)


def test_a_missing_vllm_names_the_extra(choose):
    with pytest.raises(RefusedError, match=r"draftline\[vllm\]"):
        choose(backend="vllm", installed=False)


@pytest.mark.parametrize(
    "vllm_args",
    [
        {"trust_remote_code": True},
        {"load_format": "pt"},
        {"load_format": "auto"},
        {"worker_cls": "some.Worker"},
        {"logits_processors": ["some:Processor"]},
        {"distributed_executor_backend": "some.Executor"},
        {"compilation_config": {"backend": "some.compiler"}},
        {"compilation_config": '{"backend": "some.compiler"}'},
        {"hf_overrides": {"auto_map": {"AutoModel": "some.Model"}}},
        {"speculative_config": {"model": "some.Proposer"}},
        {"speculative_config": {"model": "org/draft", "draft_load_config": {"load_format": "pt"}}},
        {"logging_config": {"pylogging_config_file": "some.json"}},
        {"logprobs_mode": "processed_logprobs"},
        {"model": "other"},
        {"hf_token": "some-secret"},
    ],
)
def test_vllm_args_name_no_code_pickle_or_secret(choose, vllm_args):
    with pytest.raises(RefusedError, match="vllm_args") as refusal:
        choose(vllm_args=vllm_args)
    assert "some" not in str(refusal.value)


def test_settings_become_vllm_arguments(tiny):
    engine = {"kv_cache_gib": 2, "max_sequences": 9, "vllm_args": {"quantization": "fp8", "max_logprobs": 5}}
    speculation = {"method": "mtp", "max_draft_tokens": 3}
    model = {"name": tiny("qwen3_5"), "dtype": "float16", "max_length": 99}
    settings = EngineSettings.parse({"model": model, "engine": engine, "speculation": speculation, "gpus": 4})
    expected = {
        "dtype": "float16",
        "max_model_len": 99,
        "max_num_seqs": 9,
        "kv_cache_memory_bytes": 2 * 2**30,
        "tensor_parallel_size": 4,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        "load_format": "safetensors",
        "quantization": "fp8",
        "max_logprobs": 5,
    }
    arguments = engine_arguments(settings, Checkpoint.open(settings.model), on_gpu=True)
    assert {key: arguments[key] for key in expected} == expected


def test_vllm_fits_the_context_and_keeps_to_its_share_of_the_gpu(tiny):
    def arguments(**values):
        settings = EngineSettings.parse({"model": {"name": tiny()}, **values})
        return engine_arguments(settings, Checkpoint.open(settings.model), on_gpu=True)

    assert arguments()["max_model_len"] == -1
    assert "gpu_memory_utilization" not in arguments()
    assert arguments(memory_share=0.5)["gpu_memory_utilization"] == pytest.approx(0.46)
    own = arguments(memory_share=0.5, engine={"vllm_args": {"gpu_memory_utilization": 0.3}})
    assert own["gpu_memory_utilization"] == 0.3


def test_vllm_needs_no_nvcc():
    assert default_environment(on_gpu=True, threads=1)["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_int8_is_the_native_engines_alone_and_computes_in_bfloat16(choose):
    chosen = choose(model={"quantization": "int8"}, on_gpu=False)
    assert (chosen.backend, chosen.dtype) == ("native", "bfloat16")
    with pytest.raises(RefusedError, match=r"vLLM does not support model\.quantization: int8"):
        choose(model={"quantization": "int8"}, backend="vllm")


def test_an_int8_cache_is_refused_on_a_gpu_before_anything_loads(choose):
    assert choose(model={"kv_cache_dtype": "int8"}, on_gpu=False).backend == "native"
    with pytest.raises(RefusedError, match="int8 runs only on a CPU"):
        choose(model={"kv_cache_dtype": "int8"})


def test_a_written_reproducible_sends_auto_to_native_and_is_refused_where_it_cannot_be_kept(choose):
    chosen = choose(reproducible=True)
    assert (chosen.backend, chosen.reproducible) == ("native", True)
    assert "engine.reproducible: true" in chosen.reason
    for impossible in (
        {"backend": "vllm"},
        {"gpus": 2},
        {"bfloat16": False},
        {"on_gpu": False, "model": {"dtype": "float16"}},
    ):
        with pytest.raises(RefusedError, match=r"engine\.reproducible"):
            choose(reproducible=True, **impossible)


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"on_gpu": False}, None),
        ({"installed": False}, None),
        ({}, "on vLLM"),
        ({"installed": False, "reproducible": False}, "with engine.reproducible: false"),
        ({"installed": False, "bfloat16": False}, "on a GPU of compute capability below 8.0"),
        ({"on_gpu": False, "model": {"dtype": "float16"}}, "with model.dtype: float16 on a CPU"),
    ],
)
def test_the_plan_says_where_there_is_no_promise_and_an_actor_reaches_the_same(choose, options, obstacle):
    planned = choose(**options)
    assert planned.reproducible == (obstacle is None)
    assert planned.reason.partition("promise does not hold ")[2] == (obstacle or "")
    stored = EngineSettings.parse(planned.settings.model_dump(mode="json"))
    again = backends.resolve(stored, hardware=backends.Hardware(planned.on_gpu, options.get("bfloat16", True)))
    assert (again.settings, again.reproducible) == (planned.settings, planned.reproducible)
    assert again.settings.engine.reproducible is not True


def test_a_fingerprint_follows_only_the_engine_keys_that_change_the_output(choose):
    def fingerprint(**options):
        return backends.fingerprint(choose(**options).settings)

    assert fingerprint() == fingerprint(max_sequences=3, vllm_args={"enforce_eager": True})
    changed = fingerprint(vllm_args={"kv_cache_dtype": "fp8"}).items() - fingerprint().items()
    assert changed == {("engine.vllm_args.kv_cache_dtype", "fp8")}
    native = fingerprint(backend="native")
    assert native == fingerprint(backend="native", reproducible=True, vllm_args={"kv_cache_dtype": "fp8"})
    assert native == fingerprint(on_gpu=False, reproducible=False) != fingerprint(backend="native", reproducible=False)


def test_vllm_engines_on_one_gpu_start_in_turn(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def turn(gpu, share=0.5):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)
        return startup_lock(EngineSettings.parse({"model": {"name": tiny()}, "memory_share": share}))

    def start(own):
        with own:
            order.append("neighbour")

    order, neighbour = [], threading.Thread(target=start, args=[turn("0")])
    with turn("0"):
        neighbour.start()
        neighbour.join(0.2)
        with turn("1"), turn("0", share=1):
            order.append("first")
    neighbour.join()
    assert order == ["first", "neighbour"]


def test_the_native_engine_never_drops_a_change_to_the_model_that_was_given_for_vllm(choose):
    overrides = {"vllm_args": {"hf_overrides": {"max_position_embeddings": 9000}}}
    assert choose(on_gpu=False, **overrides).backend == "vllm"
    with pytest.raises(RefusedError, match=r"hf_overrides; use model\.config_overrides"):
        choose({"strategy": "beam"}, **overrides)


def test_prompt_lookup_num_tokens_is_a_decoding_setting_that_a_job_turns_into_speculation():
    job = Settings.parse({"model": "any", "decoding": {"prompt_lookup_num_tokens": 5}})
    assert job.speculation == SpeculationConfig(method="lookup", adaptive=False, max_draft_tokens=5)
    with pytest.raises(RefusedError, match="keep one"):
        Settings.parse({"model": "any", "decoding": {"prompt_lookup_num_tokens": 5}, "speculation": {"method": "mtp"}})
    with pytest.raises(RefusedError, match="put it in decoding"):
        SpeculationConfig.parse({"prompt_lookup_num_tokens": 5})
