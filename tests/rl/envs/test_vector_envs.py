"""Vector envs, as Gymnasium's own classes and wrappers really behave."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation

import rachel
from rachel.rl.envs.factory import resolve_env


class StepCounter(gymnasium.Env):
    """Observes the step count, with a reward of 1. At step t the one legal action is t mod 2."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length, mask_type=np.int8, masked=lambda step: True, truncates=False):
        self.length, self.mask_type, self.masked, self.truncates = length, mask_type, masked, truncates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), self.get_info()

    def get_info(self):
        return {"action_mask": self.mask_type([1 - self.steps % 2, self.steps % 2])} if self.masked(self.steps) else {}

    def step(self, action):
        assert action == self.steps % 2 or not self.masked(self.steps), "an illegal move"
        self.steps += 1
        done = self.steps == self.length
        return np.float32([self.steps]), 1.0, done and not self.truncates, done and self.truncates, self.get_info()


def make_counters(*lengths, mode=AutoresetMode.NEXT_STEP, **options):
    return SyncVectorEnv([lambda n=n: StepCounter(n, **options) for n in lengths], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_inactive_sub_env_gets_legal_actions(mode):
    assert rachel.evaluate("random", make_counters(3, 20, mode=mode), 4).lengths.tolist() == [3, 20, 3, 20]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_max_steps_truncates_only_its_sub_env(mode):
    evaluation = rachel.evaluate("random", make_counters(3, -1, 7, mode=mode), 12, max_steps=7)
    assert (evaluation.returns.tolist(), evaluation.capped) == ([3, 7, 7] * 4, 4)


def test_max_steps_without_reset_mask_support():
    env = NormalizeObservation(make_counters(3, -1, masked=lambda step: False))
    assert rachel.evaluate("random", env, 6, max_steps=7).returns.tolist() == [3, 7] * 3


def test_max_steps_with_vector_entry_point():
    env = gymnasium.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point")
    evaluation = rachel.evaluate(lambda observation: 0, env, 400, max_steps=10)  # the pole falls in 8 to 11 steps
    assert evaluation.mean_length == pytest.approx(9.35, abs=0.12)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, DictInfoToList])
@pytest.mark.parametrize("mask_type", [np.int8, list])
@pytest.mark.parametrize("masked", [lambda step: True, lambda step: step != 1, lambda step: step > 0])
def test_masks_in_all_info_formats(mode, wrap, mask_type, masked):
    env = wrap(make_counters(3, 4, mode=mode, mask_type=mask_type, masked=masked, truncates=True))
    batch = resolve_env(env).create_batch(2, 0)
    buffers = batch.buffers
    batch.restart()
    for _ in range(12):
        for step, legal in zip(buffers.observations[:, 0], buffers.legal.tolist(), strict=True):
            assert legal == ([step % 2 == 0, step % 2 == 1] if masked(step) else [True, True])
        buffers.actions[:] = buffers.legal.argmax(axis=1)
        batch.advance()
    assert buffers.last_observations.tolist() == [[3], [4]]
    assert buffers.last_legal.tolist() == [[False, True], [True, False]]


def test_first_mask_after_reset():
    assert rachel.evaluate("random", StepCounter(9, masked=lambda step: step > 0), 5).mean_length == 9


@pytest.mark.parametrize("nested", [False, True])
def test_multi_discrete_masks(nested):
    class MultiDiscreteEnv(StepCounter):
        action_space = spaces.MultiDiscrete([[2, 3]] if nested else [2, 3])

        def get_info(self):
            return {}

        def action_masks(self):
            parts = np.int8([0, 1]), np.int8([0, 0, 1])
            return (parts,) if nested else parts

        def step(self, action):
            return np.float32([0]), float(action.ravel().tolist() == [1, 2]), True, False, {}

    assert rachel.evaluate("random", SyncVectorEnv([lambda: MultiDiscreteEnv(1)] * 2), 10).mean_return == 1


@pytest.mark.parametrize("vectorization_mode", ["sync", "async"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_player_vector_env_is_rejected(vectorization_mode):
    env = gymnasium.make_vec("rachel/TicTacToe-v0", 2, vectorization_mode)
    with pytest.raises(rachel.RachelError, match="one player only"):
        rachel.evaluate("random", env, 2)
    env.close()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("num_envs", "vectorization_mode", "wrap"),
    [(2, "sync", lambda env: env), (3, "sync", DictInfoToList), (2, "async", lambda env: env)],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_evaluation_matches_single_env(mode, num_envs, vectorization_mode, wrap):
    def balance(observation):
        return int(observation[2] > 0)

    env = wrap(gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode, {"autoreset_mode": mode}))
    actual, expected = (rachel.evaluate(balance, source, 11, seed=3, max_steps=45) for source in (env, "CartPole-v1"))
    env.close()
    assert actual.lengths.tolist() == expected.lengths.tolist()
    assert 0 < actual.capped == expected.capped < 11


def test_vector_entry_point_starts_do_not_depend_on_policy():
    def record_starts(action):
        env, starts = gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"), {}
        batch = resolve_env(env).create_batch(3, 0, episodes=9)
        batch.restart()
        while batch.buffers.active.any():
            for index in np.flatnonzero(batch.buffers.active & (batch.statistics.lengths == 0)):
                starts[batch.episode_state.episodes[index]] = batch.buffers.observations[index].tolist()
            batch.buffers.actions[:] = action
            batch.advance()
        return starts

    assert record_starts([0, 0, 1]) == record_starts([1, 1, 0])
    assert len({tuple(start) for start in record_starts(0).values()}) == 9
