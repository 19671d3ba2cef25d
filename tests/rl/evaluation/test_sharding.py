import threading

import numpy as np
import pytest

import rachel
from rachel.core.jit import threads
from rachel.games import Cards, TicTacToe
from rachel.rl.envs import rollout


def test_evaluation_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(rollout, "_MAX_SHARD_EPISODES", 400)
    evaluations = []
    for thread_count in 1, 3:
        monkeypatch.setattr(threads, "get_thread_limit", lambda count=thread_count: count)
        evaluations.append(rachel.evaluate("random", TicTacToe(), 2001))
    np.testing.assert_array_equal(evaluations[0].lengths, evaluations[1].lengths)
    np.testing.assert_array_equal(evaluations[0].returns, evaluations[1].returns)
    assert evaluations[0].seats[0].wins.mean == pytest.approx(737 / 1260, abs=0.035)


def test_shards_play_the_same_episodes_as_a_function_on_the_calling_thread():
    solution, thread_ids = rachel.solve(Cards(2)), set()

    def act(observation):
        thread_ids.add(threading.get_ident())
        return solution.act(observation)

    sharded, serial = (rachel.evaluate(policy, Cards(2), 1001) for policy in (solution, act))
    np.testing.assert_array_equal(sharded.lengths, serial.lengths)
    assert thread_ids == {threading.get_ident()}


def test_error_in_one_shard_is_reported():
    class FailingPolicy(rollout.RandomPolicy):
        def bind(self, batch, buffers, seed, explore=False):
            if batch.episode_state.episodes[0] > 0:
                raise rachel.RachelError("second shard")
            return super().bind(batch, buffers, seed, explore)

    with pytest.raises(rachel.RachelError, match="second shard"):
        rachel.evaluate(FailingPolicy(), Cards(4), 20_000)
