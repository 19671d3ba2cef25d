import numpy as np

import rachel
from rachel.games import Cards


def test_threaded_batch_matches_small_batches():
    agent, rng = rachel.NeuralQ(seed=0).learn(Cards(4), 500, keep_best=False), np.random.default_rng(0)
    hands = np.eye(4, dtype=np.float32)[rng.integers(4, size=(5000, 4))].reshape(-1, 16)
    masks = rng.permuted(np.tile([True, True, False, False], (5000, 1)), axis=1)
    expected = [agent.act(hands[start : start + 100], masks[start : start + 100]) for start in range(0, 5000, 100)]
    np.testing.assert_array_equal(agent.act(hands, masks), np.concatenate(expected))
