import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from helpers import Bandit, Corridor

import rachel
from rachel.core.serialization.model_file import to_bytes
from rachel.games import Cards, GridWorld


class PythonCards(Cards):
    compiled = False


RUNS = [
    (lambda: rachel.NeuralQ(seed=3), lambda: Cards(5), 20_000),
    (lambda: rachel.NeuralQ(seed=3), lambda: PythonCards(3), 2000),
    (lambda: rachel.NeuralQ(seed=3, hidden=16), lambda: "tictactoe", 20_000),
    (lambda: rachel.QLearning(seed=3, carry_back=True), lambda: Cards(6), 50_000),
    (lambda: rachel.DynaQ(seed=3), lambda: Cards(6), 20_000),
    (lambda: rachel.PPO(seed=3), GridWorld, 20_000),
    (lambda: rachel.NeuralQ(seed=3), lambda: Cards(3), None),
]


@pytest.mark.parametrize(("create_agent", "create_env", "steps"), RUNS)
def test_resumed_run_equals_uninterrupted_run(create_agent, create_env, steps, tmp_path):
    expected, resumed, callback_counter = (
        create_agent().learn(create_env(), steps),
        create_agent(),
        iter(range(1, 10**6)),
    )
    settings = {"checkpoint": tmp_path / "run", "callback": lambda progress: next(callback_counter) % 17 != 0}
    resumed.learn(create_env(), steps, **settings)
    assert resumed.unfinished
    resumed.save(tmp_path / "model")
    assert not rachel.load(tmp_path / "model").unfinished
    while (resumed := rachel.load(tmp_path / "run")).unfinished:
        resumed.resume(create_env(), **settings)
    assert to_bytes(resumed) == to_bytes(expected)


def test_gymnasium_run_resumes_with_new_episodes(tmp_path):
    initial_observations = []

    class RecordResets(gymnasium.Wrapper):
        def reset(self, **options):
            observation, info = super().reset(**options)
            initial_observations.append(tuple(observation))
            return observation, info

    def make_env():
        return RecordResets(gymnasium.make("CartPole-v1"))

    options = {"checkpoint": tmp_path / "run", "callback": lambda progress: progress.steps < 900, "keep_best": False}
    stopped = rachel.NeuralQ(seed=0).learn(make_env, 2000, **options)
    before = set(initial_observations)
    initial_observations.clear()
    resumed = rachel.load(tmp_path / "run").resume(make_env)
    assert resumed.steps == 2000
    assert len(initial_observations) > 8
    assert before.isdisjoint(initial_observations)
    assert resumed.history[-1]["episodes"] > stopped.history[-1]["episodes"]
    assert not np.array_equal(resumed.weights, stopped.weights)


@pytest.mark.parametrize("agent_class", [rachel.NeuralQ, rachel.PPO, rachel.QLearning, rachel.DynaQ])
@pytest.mark.parametrize("env", ["cards", "FrozenLake-v1"])
def test_same_seed_gives_identical_model(agent_class, env):
    first, second, other = (agent_class(seed=seed).learn(env, 5000) for seed in (1, 1, 2))
    for duplicate in second, pickle.loads(pickle.dumps(first)), copy.deepcopy(first):
        assert to_bytes(duplicate) == to_bytes(first)
    assert first.history != other.history


class CustomAgent(rachel.QLearning):
    pass


def test_pickle_holds_model_file(cards_agent):
    assert to_bytes(cards_agent) in pickle.dumps(cards_agent)
    assert b"rachel.rl" not in pickle.dumps(cards_agent)


def test_pickle_keeps_untrained_options_and_subclass():
    assert pickle.loads(pickle.dumps(rachel.PPO(clip=0.3))).clip == 0.3
    restored = copy.deepcopy(CustomAgent(seed=0).learn("gridworld", 100))
    assert (type(restored), restored.steps) == (CustomAgent, 100)


def test_time_budget_completes_schedule():
    reports = []
    rachel.NeuralQ(seed=0).learn("cards", seconds=0.2, callback=reports.append)
    assert reports[-1].seconds >= 0.2
    assert reports[-1].fraction == 1 > reports[0].fraction


def test_history_length_is_bounded():
    agent = rachel.QLearning(seed=0, envs=1).learn(GridWorld(map="SG"), 1_000_000)
    history = agent.history
    assert 100 < len(history) <= 1000
    assert history[-1]["steps"] == agent.steps == 1_000_000
    assert history[-1]["mean_length"] < history[0]["mean_length"]


@pytest.mark.parametrize("agent_class", [rachel.NeuralQ, rachel.PPO, rachel.QLearning, rachel.DynaQ])
def test_manual_loop_learns_bandit(agent_class):
    env = Bandit()
    agent = agent_class(seed=0).prepare(env, steps=4000)
    for episode in range(4000):
        observation = env.reset(seed=episode)[0]
        action = agent.act(observation, explore=True)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, next_observation, terminated, truncated)
    assert agent.act([0, 1, 2]).tolist() == [0, 1, 2]
    assert agent.steps == 4000


def create_table_agent(**options):
    return rachel.QLearning(**options).prepare(gymnasium.make("FrozenLake-v1"))


def test_q_learning_update():
    agent = create_table_agent(learning_rate=0.25, gamma=0.5, curiosity=4)
    agent.observe(0, 1, 10.0, 4, False)
    assert agent.q_values(0).tolist() == [4, 0.75 * 4 + 0.25 * (10 + 0.5 * 4), 4, 4]


def test_expected_sarsa_target():
    agent = create_table_agent(learning_rate=1, gamma=1, epsilon=0.2, expected=True)
    agent.observe(4, 0, 8.0, 5, True)
    agent.observe(0, 1, 0.0, 4, False)
    assert agent.q_values(0)[1] == pytest.approx(0.8 * 8 + 0.2 * 8 / 4)


def test_first_reward_initializes_q_values():
    agent = create_table_agent(learning_rate=1, curiosity="first")
    agent.observe(0, 1, 7.0, 5, True)
    agent.observe(1, 1, 3.0, 5, True)
    assert agent.q_values([1, 9]).tolist() == [[7, 3, 7, 7], [7] * 4]


@pytest.mark.parametrize(("carry_back", "expected"), [(True, 2.5), (False, 0)])
def test_backward_replay_updates_earlier_steps(carry_back, expected):
    agent = create_table_agent(learning_rate=1, gamma=0.5, carry_back=carry_back)
    for state, reward in (0, 0.0), (1, 0.0), (2, 10.0):
        agent.observe(state, 2, reward, state + 1, reward > 0)
    assert agent.q_values(0)[2] == expected


@pytest.mark.parametrize("agent_class", [rachel.QLearning, rachel.NeuralQ])
def test_expected_sarsa_learns_epsilon_greedy_values(agent_class):
    """Action 1 ends the episode with reward 10. At epsilon 0.5 it has probability 0.625, so it takes 1.6 steps."""
    world = GridWorld(map="SG", goal_reward=10, to_win=10, move_punish=1)
    agent = agent_class(gamma=1, epsilon=0.5, expected=True, seed=0).learn(world, 100_000)
    assert agent.q_values(0)[0] == pytest.approx(-1 + 10 - 1.6, abs=0.05)
    assert np.mean(agent.act([0] * 4000, explore=True) == 1) == pytest.approx(0.625, abs=0.03)


def test_exploration_breaks_ties_at_random():
    assert set(create_table_agent(epsilon=0).act([0] * 100, explore=True)) == {0, 1, 2, 3}


def test_dyna_q_plans_on_stochastic_transitions():
    agent = rachel.DynaQ(seed=0).learn("FrozenLake-v1", 60_000)
    assert agent.q_values(0).max() == pytest.approx(0.542026, abs=0.04)
    assert rachel.DynaQ(gamma=0.5).learn(Corridor(), 2).q_values(0)[0] == pytest.approx(1, abs=1e-4)


def test_inference_is_thread_safe(cards_agent):
    hands = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(4, size=(8, 3000, 4))].reshape(8, 3000, 16)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(cards_agent.q_values, hands))
    np.testing.assert_array_equal(actual, [cards_agent.q_values(batch) for batch in hands])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_training_works_after_fork(cards_agent):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    expected, X = (
        to_bytes(rachel.NeuralQ(seed=5).learn("cards", 3000)),
        np.random.default_rng(0).normal(size=(40_000, 30)),
    )
    rachel.Ridge().fit(X, X[:, 0])

    def train_in_child():
        assert to_bytes(rachel.NeuralQ(seed=5).learn("cards", 3000)) == expected
        assert rachel.Ridge().fit(X, X[:, 0]).coef_[0] > 0.99

    child = multiprocessing.get_context("fork").Process(target=train_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_tensorboard_callback_logs_running_length(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    agent = rachel.NeuralQ(seed=0).learn("cards", 5000, callback=rachel.TensorBoard(tmp_path))
    content, events = b"".join(file.read_bytes() for file in sorted(tmp_path.iterdir())), []
    while content:
        length = int.from_bytes(content[:8], "little")
        events.append(Event.FromString(content[12 : 12 + length]))
        content = content[16 + length :]
    logged = {
        event.step: value.simple_value for event in events for value in event.summary.value if "length" in value.tag
    }
    assert logged[agent.steps] == pytest.approx(agent.history[-1]["running_length"])


@pytest.mark.parametrize("agent_class", [rachel.NeuralQ, rachel.PPO, rachel.QLearning, rachel.DynaQ])
def test_compilation_does_not_change_parameters(agent_class):
    compiled, python = (agent_class(seed=0).learn(game, 10_000) for game in (Cards(3), PythonCards(3)))
    np.testing.assert_equal(python.get_parameters(), compiled.get_parameters())
    compiled, python = (agent_class().create_trainer(game, None, seconds=1) for game in (Cards(3), PythonCards(3)))
    compiled.advance(0)
    python.advance(0)
    assert len(python.batch) == len(compiled.batch)
