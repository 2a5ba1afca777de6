"""Jobs whose model is behind a URL."""

import json
from collections import Counter

import pytest

from draftline import DraftlineError, RefusedError
from draftline.cli import app
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.locations import StorageError
from tests.provider import Provider, completion, echo, failure, question

KEY = "sk-test-0123456789"


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


@pytest.fixture
def job(bench, provider):
    """Runs 20 rows, in parts of 8. Keywords that start with `api__` are those of `model.api`."""
    bench.on_ray, bench.model = False, "org/teacher"
    bench.write("a.jsonl", [{"id": f"r{number}", "prompt": f"q{number}"} for number in range(20)])

    def settings(**dotted):
        named = {f"model__{key}" if key.startswith("api__") else key: value for key, value in dotted.items()}
        return {"model__api__url": provider.url, "output__rows_per_part": 8} | named

    def job(**dotted):
        return bench.run(**settings(**dotted))

    job.settings = lambda **dotted: bench.settings(**settings(**dotted))
    return job


@pytest.fixture
def command(bench, capsys):
    def command(*arguments, settings=None):
        (bench.folder / "job.yaml").write_text(json.dumps(settings))
        capsys.readouterr()
        app([*map(str, arguments), *([str(bench.folder / "job.yaml")] if settings else [])], standalone_mode=False)
        return capsys.readouterr().out

    return command


def stored_text(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")


def test_a_recipe_mixes_a_server_with_a_local_model(inline, job, provider, tiny):
    inline.model = tiny()
    teacher = {"name": "org/teacher", "api": provider.url}
    steps = [
        {"name": "draft", "decoding": {"max_tokens": 3}, "keep": "true"},
        {"name": "teach", "model": teacher, "template": "Fix {{ prompt }}", "decoding": {"top_p": 1.0, "n": 2}},
        {"name": "more", "model": teacher, "history": "teach", "template": "Why?", "keep": "completion_tokens = 5"},
    ]
    inline.run(steps=steps, engine__backend="native", decoding__temperature=1.0)
    rows = inline.rows("more")
    assert len(rows) == 40 and all(row["kept"] for row in rows)
    assert [turn["content"] for turn in json.loads(rows[0]["prompt_messages"])] == ["Fix q0", "re: Fix q0", "Why?"]
    sent = Counter(tuple(sorted(body)) for body in provider.bodies)
    assert sent == {("messages", "model", "temperature", "top_p"): 40, ("messages", "model", "temperature"): 40}


def test_replies_outlast_a_part_that_was_never_committed(bench, job, provider, monkeypatch):
    def lost(*arguments, **keywords):
        raise StorageError("the machine is gone")

    with monkeypatch.context() as patch, pytest.raises(DraftlineError, match="gone"):
        patch.setattr(OutputFolder, "commit", lost)
        job(decoding__n=2, output__rows_per_part=20)
    assert len(provider.seen) == 40 and not bench.parts()
    job(decoding__n=2, output__rows_per_part=20)
    assert len(provider.seen) == 40
    assert [row["content"] for row in bench.rows()] == [f"re: q{number // 2}" for number in range(40)]
    assert not (bench.output / "_staged").exists()


def test_a_budget_holds_across_resumes_and_steps(bench, job, provider):
    steps = [{"name": "one"}, {"name": "two", "template": "{{ one.content }}", "decoding": {"top_k": 3}}]
    steps.insert(1, {"name": "unique", "kind": "dedup", "method": "exact"})  # so that each is a stage of its own
    for budget, asked in ((150, 10), (150, 10), (450, 30), (450, 30)):  # a reply costs 15 tokens
        with pytest.raises(DraftlineError, match="max_total_tokens"):
            job(steps=steps, api__max_total_tokens=budget)
        assert len(provider.seen) == asked
    job(steps=steps, api__max_total_tokens=600)
    assert len(provider.seen) == len(set(provider.questions)) == 40 and len(bench.rows("two")) == 20


def test_an_empty_quota_stops_the_job_and_costs_no_row(bench, job, provider, monkeypatch, capsys):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    provider.answer = lambda body: (
        echo(body) if len(provider.seen) <= 5 else failure(429, KEY, code="insufficient_quota")
    )
    with pytest.raises(DraftlineError, match="quota") as stopped:
        job(api__key_env="TEACHER_KEY")
    assert KEY not in f"{stopped.value}{capsys.readouterr()}{stored_text(bench.output)}"
    paid = provider.questions[:5]
    with Provider() as moved:
        job(api__url=moved.url, api__requests_per_minute=60_000)
    assert sorted(paid + moved.questions) == sorted(f"q{number}" for number in range(20))
    assert [row["error_code"] for row in bench.rows()] == [None] * 20


def test_a_job_that_was_turned_away_leaves_its_folder_free(bench, job, provider):
    with pytest.raises(RefusedError, match="NO_SUCH_KEY"):
        job(api__key_env="NO_SUCH_KEY")
    provider.answer = lambda body: failure(400, param="top_k") if "top_k" in body else echo(body)
    with pytest.raises(RefusedError, match="top_k"):
        job(decoding__top_k=5)
    job()
    assert len(bench.rows()) == 20


def test_a_rows_own_bad_setting_fails_only_that_row(bench, job, provider):
    bench.write("a.jsonl", [{"prompt": "a", "decoding": {"top_k": 5}}, {"prompt": "b"}, {"prompt": "c"}])
    provider.answer = lambda body: failure(400, param="top_k") if "top_k" in body else echo(body)
    job()
    assert [row["error_code"] for row in bench.rows()] == ["rejected", None, None]


def test_retrying_asks_again_only_for_failed_rows(bench, job, provider):
    provider.answer = lambda body: completion("", "content_filter") if question(body) == "q3" else echo(body)
    job()
    provider.answer = echo
    job(retry_failed=True)
    assert provider.questions[20:] == ["q3"] and bench.rows()[3]["content"] == "re: q3"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model__name": "other"}, "model.name"),
        ({"api__extra_body": {"reasoning_effort": "low"}}, "extra_body"),
        ({"decoding__temperature": 1.0}, "decoding sends"),
        ({"decoding__max_tokens": 256}, "decoding sends"),
    ],
)
def test_a_resume_is_refused_if_the_requests_would_differ(job, change, named):
    job()
    job()
    with pytest.raises(RefusedError, match=named):
        job(**change)


@pytest.mark.parametrize(
    ("change", "asked"),
    [
        ({"decoding__n": 2}, 20),
        ({"decoding__max_tokens": 5}, 0),
        ({"decoding__max_tokens": 4}, 20),
        ({"decoding__temperature": 1.0}, 20),
        ({"input__system": "Be brief."}, 20),
        ({"input__chat": False}, 20),
        ({"model__name": "other"}, 20),
    ],
)
def test_reuse_pays_only_for_what_changed(bench, job, provider, change, asked):
    job()
    job(reuse=bench.output, output__path=str(bench.folder / "new"), **change)
    assert len(provider.seen) == 20 + asked


def test_until_draws_new_samples(bench, job, provider):
    provider.answer = lambda body: completion(str(provider.questions.count(question(body))))
    job(steps=[{"name": "solve", "keep": "content = '3'", "until": {"kept": 1, "max_n": 8}}])
    assert len(provider.seen) == 60 and sum(row["kept"] for row in bench.rows("solve")) == 20


@pytest.mark.parametrize("chat", [True, False])
def test_a_dry_run_sends_nothing_and_try_a_few_rows(job, provider, command, chat):
    settings = job.settings(decoding__max_tokens=7, input__chat=chat)
    shown = command("run", "--dry-run", settings=settings)
    assert "Requests 20, with at most 140 tokens" in shown and '"q0"' in shown and not provider.seen
    shown = command("try", "--rows", 2, settings=settings)
    assert "re: q1" in shown and len(provider.seen) == 2


def test_exports_need_no_tokenizer_and_the_card_has_no_address(bench, job, provider, command):
    provider.answer = lambda body: completion("Yes.", reasoning="Hm.")
    job()

    def exported(*flags):
        command("export", bench.output, "--to", path := bench.folder / f"{len(flags)}{flags[1]}.jsonl", *flags)
        return json.loads(path.read_text().splitlines()[0])

    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert exported("--format", "messages")["messages"][-1] == answer
    assert exported("--format", "messages", "--replies", "inline")["messages"][-1]["content"].endswith(
        "</think>\n\nYes."
    )
    body = exported("--format", "openai-batch")["response"]["body"]
    assert (body["choices"][0]["message"]["content"], body["usage"]["total_tokens"]) == ("Yes.", 15)
    command("report", bench.output, "--to", bench.folder / "report.html")
    command("publish", bench.output, "--to", bench.folder / "hub")
    card = (bench.folder / "hub" / "README.md").read_text()
    assert "org/teacher" in card and "127.0.0.1" not in card and "temperature" not in card


def test_what_needs_the_weights_is_refused(bench, job, command):
    job()
    with pytest.raises(RefusedError, match=r"model\.api"):
        command("train-head", bench.output, "--to", bench.folder / "head")
    with pytest.raises(RefusedError, match=r"model\.api"):
        command("serve", settings={"model": job.settings()["model"]})
    for change in ({"decoding__strategy": "beam"}, {"input__on_too_long": "truncate"}):
        with pytest.raises(RefusedError, match="behind a URL"):
            job(output__path=str(bench.folder / "new"), **change)
