import numpy as np
import pytest

from rachel.rl.kernels.action_selection import find_greedy_action


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("actions", [1, 5, 31, 32, 33, 500])
def test_greedy_action_matches_masked_argmax(actions, dtype):
    rng = np.random.default_rng(actions)
    for offset in [-50, 0, 50] * 30:
        values = (rng.normal(offset, 3, actions).round() * rng.choice([1e-30, 1, 1e30])).astype(dtype)
        legal = rng.random(actions) < rng.random()
        assert find_greedy_action(values, legal) == np.where(legal, values, -np.inf).argmax()
        assert 0 <= find_greedy_action(values * np.nan, legal) < actions
