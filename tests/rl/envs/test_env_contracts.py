"""The contracts between agents and environments: termination, spaces, masks and invalid values."""

import random
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Bandit, Corridor

import rachel
from rachel.errors import TrainingError

VALUE_AGENTS = [rachel.QLearning, rachel.DynaQ, rachel.NeuralQ]
STORED_TARGET_AGENT = partial(rachel.NeuralQ, stored_targets=True, replay_size=100)
AGENTS = [*VALUE_AGENTS, rachel.PPO]


@pytest.mark.parametrize("agent_class", [*VALUE_AGENTS, STORED_TARGET_AGENT])
@pytest.mark.parametrize(
    ("ending", "values"), [((False, True), [1, 2]), ((True, False), [0.5, 1]), ((True, True), [0.5, 1])]
)
def test_only_termination_stops_bootstrapping(agent_class, ending, values):
    agent = agent_class(gamma=0.5, seed=0).learn(Corridor(ending), 3000)
    np.testing.assert_allclose(agent.q_values([0, 1])[:, 0], values, atol=0.02)


@pytest.mark.parametrize("agent_class", [*VALUE_AGENTS, STORED_TARGET_AGENT])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_autoreset_modes(agent_class, mode):
    env = SyncVectorEnv([Corridor] * 3, autoreset_mode=mode)
    agent = agent_class(gamma=0.5, seed=0).learn(env, 3000)
    np.testing.assert_allclose(agent.q_values([0, 1])[:, 0], [1, 2], atol=0.02)
    evaluation = rachel.evaluate(agent, env, 10)
    assert (evaluation.episodes, evaluation.mean_length, evaluation.mean_return) == (10, 2, 1)


SHARED_BUFFER = np.zeros(3, np.float32)


def write_in_place(context):
    SHARED_BUFFER[:] = np.eye(3)[context]
    return SHARED_BUFFER


OBSERVATIONS = {
    "offset": (spaces.Discrete(3, start=-1), lambda context: context - 1),
    "int32": (spaces.Discrete(3, start=5, dtype=np.int32), lambda context: np.int32(context + 5)),
    "in place": (spaces.Box(0, 1, (3,)), write_in_place),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=7)]), lambda c: (c % 2, 7 + c // 2)),
    "multi-discrete": (spaces.MultiDiscrete([2, 2], start=[3, -1]), lambda c: np.array([3 + c % 2, c // 2 - 1])),
    "multi-binary": (spaces.MultiBinary([2, 2]), lambda c: np.eye(4, dtype=np.int8)[c].reshape(2, 2)),
    "dict": (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 9, (1,))), lambda c: {"a": c % 2, "b": np.float32([c])}),
    "thousands": (spaces.Box(0, 1e7, (1,)), lambda context: np.float32([1e6 + 1000 * context])),
    "thousandths": (spaces.Box(0, 1, (1,)), lambda context: np.float32([context / 1000])),
}


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_spaces_learn_save_and_batch(agent_class, name, tmp_path):
    space, encode = OBSERVATIONS[name]
    agent_class(seed=0).learn(Bandit(space, encode), 10_000 if agent_class is rachel.PPO else 4000).save(
        tmp_path / "agent"
    )
    agent = rachel.load(tmp_path / "agent")
    assert [agent.act(encode(context)) for context in range(3)] == [0, 1, 2]
    batch = SyncVectorEnv([lambda: Bandit(space, lambda context: deepcopy(encode(context)))] * 5)
    assert agent.act(batch.reset(seed=0)[0]).tolist() == list(batch.get_attr("context"))


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    "actions",
    [spaces.Discrete(3, start=-1), spaces.Discrete(3, dtype=np.int32), spaces.MultiDiscrete([2, 2], start=[5, 1])],
)
def test_action_offset_and_dtype(agent_class, actions):
    agent = agent_class(seed=0).learn(Bandit(actions=actions), 4000)
    assert rachel.evaluate(agent, Bandit(actions=actions), 30).mean_return == 1
    assert actions.contains(agent.act(0))
    assert agent.act([0, 1]).dtype == actions.dtype


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize("prize", [5000, 0.001])
def test_reward_scale_survives_saving(agent_class, prize, tmp_path):
    agent_class(seed=0).learn(Bandit(prize=prize), 4000).save(tmp_path / "agent")
    agent = rachel.load(tmp_path / "agent")
    assert agent.act([0, 1, 2]).tolist() == [0, 1, 2]
    if agent_class is not rachel.PPO:
        np.testing.assert_allclose(agent.q_values([0, 1, 2]) / prize, np.eye(3), atol=0.02)


class MaskedEnv(gymnasium.Env):
    """Action 1 pays 10, but is legal only at the second step and half of the time. Its mask alone shows when."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, mask_in_info):
        self.mask_in_info = mask_in_info
        if not mask_in_info:
            self.action_masks = lambda: np.array([True, self.state == 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, self.get_info()

    def get_info(self):
        return {"action_mask": np.array([1, self.state == 2], np.int8)} if self.mask_in_info else {}

    def step(self, action):
        assert action == 0 or self.state == 2, "an illegal move"
        terminated, self.state = self.state > 0, self.state or 1 + int(self.np_random.integers(2))
        return self.state, 10.0 * action - terminated, terminated, False, self.get_info()


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: MaskedEnv(True),
        lambda: MaskedEnv(False),
        lambda: SyncVectorEnv([lambda: MaskedEnv(True)] * 2),
        lambda: SyncVectorEnv([lambda: MaskedEnv(False)] * 2),
    ],
)
def test_masks_apply_in_training_and_inference(agent_class, make):
    agent = agent_class(gamma=1, seed=0).learn(make(), 4000)
    assert rachel.evaluate(agent, make(), 200).mean_return == pytest.approx(4, abs=1.2)
    assert (agent.act(2), agent.act(2, mask=[1, 0])) == (1, 0)
    assert not agent.act([2] * 300, mask=[1, 0], explore=True).any()
    if agent_class is not rachel.PPO:  # an illegal move's value, which starts at 0, would make it 4.5
        assert agent.q_values(0)[0] == pytest.approx(4, abs=0.4)


class FixedLengthEnv(Corridor):
    def step(self, action):
        self.steps += 1
        return 1, 1.0, self.steps == self.ending, False, {}


def test_evaluation_has_no_length_bias():
    env = SyncVectorEnv([lambda: FixedLengthEnv(1), lambda: FixedLengthEnv(99)])
    assert rachel.evaluate("random", env, 10).mean_length == 50


@pytest.mark.parametrize("env", ["CliffWalking-v1", gymnasium.make_vec("CliffWalking-v1", 2)])
def test_max_steps_truncates_and_counts(env):
    evaluation = rachel.evaluate(lambda observation: 0, env, 4, max_steps=50)
    assert (evaluation.capped, evaluation.mean_length) == (4, 50)


def test_keep_best_restores_best_policy():
    def corrupt_q_table(progress):
        if progress.fraction > 0.9 and progress.fraction < 1:
            progress.agent.table.values[:3] = -100 * np.eye(3)

    kept, last = (
        rachel.QLearning(seed=0).learn(Bandit(), 20_000, callback=corrupt_q_table, keep_best=keep)
        for keep in (True, False)
    )
    assert kept.act([0, 1, 2]).tolist() == [0, 1, 2] != last.act([0, 1, 2]).tolist()
    assert "was kept" in kept.notes[-1]


def test_envs_have_independent_rng_states():
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    for env in "cards", "CartPole-v1":
        assert len(set(rachel.evaluate("random", env, 8).lengths)) > 4
        rachel.NeuralQ().learn(env, 500)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    ("attribute", "message"), [("prize", "reward that is NaN"), ("show", "observation that is NaN")]
)
def test_nan_stops_training_and_keeps_model(agent_class, attribute, message):
    env, agent = Bandit(), agent_class(seed=0)

    def inject_nan(progress):
        if progress.steps > 4000:
            setattr(env, attribute, np.nan if attribute == "prize" else lambda context: np.nan)

    with pytest.raises(TrainingError, match=message):
        agent.learn(env, 8000, callback=inject_nan)
    assert agent.act([0, 1, 2]).tolist() == [0, 1, 2]


def test_divergence_keeps_last_finite_model():
    agent = rachel.NeuralQ(seed=0, optimiser="sgd", learning_rate=1e6, hidden=(64,) * 8)
    with pytest.raises(TrainingError, match="diverged"):
        agent.learn("CartPole-v1", 20_000)
    assert np.isfinite(agent.weights).all()


@pytest.mark.parametrize(
    ("agent_class", "env", "other"),
    [
        (rachel.NeuralQ, "Pendulum-v1", "PPO"),
        (rachel.QLearning, "CartPole-v1", "NeuralQ"),
        (rachel.DynaQ, "tictactoe", "QLearning"),
    ],
)
def test_unsupported_env_suggests_agent(agent_class, env, other):
    agent = agent_class()
    with pytest.raises(rachel.RachelError, match=f"Use {other}"):
        agent.learn(env)
    assert agent.steps == 0


@pytest.mark.parametrize("observation", [3, -1, 0.5, np.nan, [[0]], "a"])
def test_invalid_observation_is_rejected(observation):
    with pytest.raises(rachel.RachelError, match="observation"):
        rachel.QLearning().learn(Bandit(), 10).act(observation)
