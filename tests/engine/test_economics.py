import numpy as np
import pytest

from draftline.engine.native.drafters.economics import StepCost


def test_step_cost_rises_when_steps_get_slower_and_falls_again():
    cost = StepCost(lambda tokens: 10 + tokens, 64)
    for _ in range(60):
        cost.observe(8, 54)
    assert float(cost(8)) == pytest.approx(54, rel=0.02)
    assert cost(8) - cost(1) > 7 * 2  # the drafts are dear now
    cost.observe(8, 18)
    assert cost(8) == 18


def test_one_disturbed_step_hardly_moves_the_cost():
    cost = StepCost(lambda tokens: 10 + tokens, 64)
    cost.observe(4, 5000)
    assert cost(4) < 1.1 * 14


def test_step_cost_is_timed_until_every_expert_is_in_use():
    def seconds(tokens):
        return 1 + 64 * (1 - (7 / 8) ** tokens) + tokens / 2  # reading the experts touched, then arithmetic

    sizes = np.array([1, 4, 16, 64, 256])
    np.testing.assert_allclose(StepCost(seconds, 512)(sizes), seconds(sizes))
