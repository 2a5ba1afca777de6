"""Handing out units: each goes to one ticket, and near the end only to an actor that has room."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from draftline.actors import ledger as ledger_module
from draftline.actors.ledger import Effort, Ledger
from draftline.pipelines.driver.claims import Claims
from draftline.pipelines.driver.worker import Backlog
from draftline.pipelines.input.source import Unit

UNITS = [Unit(number, 0, 40 * number, 40) for number in range(20)]


def idle(in_hand):
    return Backlog(0, 0)


def take(claims, ticket):
    with claims.redeemed(ticket) as unit:
        return unit


def test_a_ticket_keeps_its_unit_when_its_actor_is_restarted_and_spare_tickets_get_none():
    ledger = Ledger(2)
    first, restarted = (Claims(UNITS[:3], 2, ledger.claim, idle) for _ in range(2))
    assert [take(first, ticket) for ticket in (7, 3)] == UNITS[:2]
    assert [take(restarted, ticket) for ticket in (3, 0, 1, 7)] == [UNITS[1], UNITS[2], None, UNITS[0]]


@pytest.mark.parametrize("backlog", [Backlog(278, 22), Backlog(11, 0, slowdown=5.5)], ids=["queued", "slow"])
def test_an_actor_that_would_be_late_takes_units_early_but_leaves_the_last_ones_to_an_idle_actor(backlog):
    ledger, refused, has_room = Ledger(2), threading.Event(), threading.Event()

    def claim(ticket, limit):
        if (answer := ledger.claim(ticket, limit)).position is None:
            refused.set()
        return answer

    late = Claims(UNITS, 2, claim, lambda in_hand: idle(in_hand) if has_room.is_set() else backlog)
    other = Claims(UNITS, 2, ledger.claim, idle)
    with ThreadPoolExecutor(1) as thread:
        taken = thread.map(lambda ticket: take(late, ticket), range(14))
        assert refused.wait(60)
        by_other = [take(other, ticket) for ticket in range(100, 107)]
        has_room.set()
        assert list(taken) == [*UNITS[:12], UNITS[19], None]
    assert by_other == UNITS[12:19]


@pytest.mark.parametrize(("actors", "backlog"), [(1, Backlog(900, 600, 4)), (8, Backlog(256, 0, 1.4))])
def test_a_lone_actor_never_waits_nor_does_one_of_the_usual_speed_with_room_in_its_batch(actors, backlog):
    claims = Claims(UNITS, actors, Ledger(actors).claim, lambda in_hand: backlog)
    assert [take(claims, ticket) for ticket in range(20)] == UNITS


def test_a_worker_is_slow_by_its_pace_and_not_for_joining_late_or_loading_long(monkeypatch):
    clock, ledger = SimpleNamespace(monotonic=lambda: second), Ledger(3)
    monkeypatch.setattr(ledger_module, "time", clock)
    for second in range(1, 12):
        finished = {"fast": 40 * (second - 1), "late": 40 * max(second - 9, 0), "slow": 10 * (second - 1)}
        slowdowns = {name: ledger.report(name, Effort(finished=count), {}) for name, count in finished.items()}
        assert slowdowns["late"] <= 1
    assert slowdowns == {"fast": 0.75, "late": 0.75, "slow": 3}
