"""Handing out units: each goes to one ticket, and near the end only to an actor that has room."""

import threading
from concurrent.futures import ThreadPoolExecutor

from draftline.actors.ledger import Ledger
from draftline.pipelines.driver.claims import Claims
from draftline.pipelines.input.source import Unit

UNITS = [Unit(number, 0, number, 1) for number in range(20)]


def take(claims, ticket):
    with claims.redeemed(ticket) as unit:
        return unit


def test_a_ticket_keeps_its_unit_when_its_actor_is_restarted_and_spare_tickets_get_none():
    ledger = Ledger(2)
    first, restarted = (Claims(UNITS[:3], 2, ledger.claim, len) for _ in range(2))
    assert [take(first, ticket) for ticket in (7, 3)] == UNITS[:2]
    assert [take(restarted, ticket) for ticket in (3, 0, 1, 7)] == [UNITS[1], UNITS[2], None, UNITS[0]]


def test_a_busy_actor_queues_units_early_but_leaves_the_last_ones_to_an_idle_actor():
    ledger, refused, has_room = Ledger(2), threading.Event(), threading.Event()

    def claim(ticket, limit):
        if (position := ledger.claim(ticket, limit)) is None:
            refused.set()
        return position

    busy = Claims(UNITS, 2, claim, lambda in_hand: 0 if has_room.is_set() else 1)
    idle = Claims(UNITS, 2, ledger.claim, lambda in_hand: 0)
    with ThreadPoolExecutor(1) as thread:
        taken = thread.map(lambda ticket: take(busy, ticket), range(14))
        assert refused.wait(60)
        by_idle = [take(idle, ticket) for ticket in range(100, 107)]
        has_room.set()
        assert list(taken) == [*UNITS[:12], UNITS[19], None]
    assert by_idle == UNITS[12:19]


def test_a_lone_actor_never_waits():
    claims = Claims(UNITS, 1, Ledger(1).claim, lambda in_hand: 100)
    assert [take(claims, ticket) for ticket in range(20)] == UNITS
