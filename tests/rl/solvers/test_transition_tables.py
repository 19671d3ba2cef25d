"""Solving a Gymnasium env from its table P."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rachel
from rachel.errors import UnsolvableError

SMALL, LARGE = [(1.0, 0, 1.0, True)], [(1.0, 0, 10.0, True)]


class MaskedBandit(gymnasium.Env):
    """One step. Action 0 pays 1. Action 1 would pay 10, but the mask forbids it."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, **attributes):
        vars(self).update({"P": {0: {0: SMALL, 1: LARGE}}} | attributes)

    def reset(self, *, seed=None, options=None):
        return 0, {} if hasattr(self, "action_masks") else {"action_mask": np.int8([1, 0])}

    def step(self, action):
        assert action == 0, "an illegal move"
        return 0, 1.0, True, False, {}


@pytest.mark.parametrize(
    "attributes",
    [
        {"action_mask": lambda state: [1, 0]},
        {"P": {0: {0: SMALL}}},
        {"P": [[SMALL, []]]},
        {"P": {0: {0: SMALL}}, "action_mask": lambda: [1, 0]},
    ],
)
def test_illegal_actions_are_excluded(attributes):
    assert rachel.solve(MaskedBandit(**attributes)).value == 1


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({}, "mask forbids"),
        ({"action_masks": lambda: [1, 0]}, "mask forbids"),
        ({"P": 0.3}, "table of transitions"),
        ({"P": np.eye(2)}, "table of transitions"),
        ({"action_space": spaces.MultiDiscrete([2])}, "Discrete spaces"),
    ],
)
def test_inconsistent_table_is_rejected(attributes, reason):
    with pytest.raises(UnsolvableError, match=reason):
        rachel.solve(MaskedBandit(**attributes))


def test_taxi_variants():
    assert rachel.solve(gymnasium.make("Taxi-v4", is_rainy=True)).value == pytest.approx(3.954575)
    with pytest.raises(UnsolvableError, match="fickle"):
        rachel.solve(gymnasium.make("Taxi-v4", fickle_passenger=True))
