"""The worker's rules that need no cluster."""

from draftline.actors.ledger import Ledger
from draftline.configs import DecodingConfig
from draftline.decoding.types import Request
from draftline.engine.admission import admission_order


def test_shared_prefixes_meet_and_long_rows_start_early():
    first, second = [1] * 32, [2] * 32
    prompts = {
        "short": [9],
        "first-a": first + [3] * 32,
        "second-short": [*second, 1],
        "first-b": first + [4] * 40,
        "second-long": second + [5] * 100,
        "first-a-again": first + [3] * 33,
    }
    requests = [Request(name, tokens, DecodingConfig()) for name, tokens in prompts.items()]
    requests.append(Request("long-answer", [8], DecodingConfig(max_tokens=1000)))
    assert [request.id for request in admission_order(requests)] == [
        "long-answer",
        "second-long",
        "second-short",
        "first-b",
        "first-a-again",
        "first-a",
        "short",
    ]


def test_a_model_that_never_loads_is_given_up_on():
    ledger = Ledger(actors=1)
    for _ in range(5):
        assert ledger.starting() is None
        ledger.loading()
    assert "while they load the model" in ledger.starting()


def test_deaths_end_a_job_only_if_nothing_finishes_between_them():
    ledger = Ledger(actors=1)

    def restart():
        verdict = ledger.starting()
        ledger.loading()
        ledger.loaded(256)
        return verdict

    for batch in map(str, range(100)):
        assert restart() is None
        ledger.begin(batch)
        ledger.end(batch)
    ledger.dying("out of memory", [])
    assert [restart() for _ in range(16)] == [None] * 16
    assert "out of memory" in restart()


def test_only_a_death_while_running_alone_counts_against_a_row():
    ledger = Ledger(actors=1)
    ledger.begin("batch")
    ledger.isolate("batch", [0, 1])
    ledger.isolate("batch", [2, 3])
    history = ledger.begin("batch")
    assert (history.survived, history.suspects, history.solo_deaths) == ({0, 1}, {2, 3}, {})
    ledger.isolate("batch", [2])
    ledger.isolate("batch", [3])
    history = ledger.begin("batch")
    assert (history.survived, history.solo_deaths) == ({0, 1, 2}, {3: 1})
