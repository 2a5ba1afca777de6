"""The estimate of the time left, against a simulated batch whose true end is known."""

import random

import pytest

from draftline.actors.ledger import Effort
from draftline.pipelines.driver.progress import seconds_left


def simulate(lengths, seats):
    """(seconds, rows done, effort) after each step, at one token a second."""
    waiting, running, finished, tokens = list(lengths), [], [], 0
    while waiting or running:
        while waiting and len(running) < seats:
            running.append([0, waiting.pop()])
        tokens += len(running)
        for row in running:
            row[0] += 1
        finished += [length for made, length in running if made == length]
        running = [row for row in running if row[0] < row[1]]
        seated = min(seats, len(running) + len(waiting))
        yield tokens, len(finished), Effort(tokens, seated, len(finished), sum(finished))


@pytest.mark.parametrize("rows", [100, 300, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_an_estimate_is_withheld_until_it_is_near_the_truth(rows, seed):
    rng = random.Random(seed)
    lengths = [min(256, 1 + int(rng.lognormvariate(5, 0.8))) for _ in range(rows)]
    total = sum(lengths)
    estimates = [(now, seconds_left(now, done, rows - done, effort)) for now, done, effort in simulate(lengths, 64)]
    shown = [(now, left) for now, left in estimates if left is not None]
    assert estimates[0][1] is None
    assert shown
    assert all(0.7 * total < now + left < 1.3 * total for now, left in shown)


def test_an_engine_that_counts_no_tokens_is_judged_by_its_rows():
    assert seconds_left(10, 50, 150, Effort(finished=50)) == 30
