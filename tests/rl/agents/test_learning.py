"""Learning with default options, on one seed each. benchmarks/learning.py runs these and more on ten."""

import numpy as np
import pytest
from helpers import compute_blackjack_value, count_lost_positions

import rachel
from benchmarks.new_games import KeyAndDoor
from rachel.games import Cards

pytestmark = pytest.mark.slow


def compute_length_gap_percent(agent, hand_size):
    solution = rachel.solve(Cards(hand_size))
    return 100 * (solution.grade(agent).length / solution.length - 1)


@pytest.mark.parametrize("hand_size", [3, 4, 5, 7])
def test_neural_q_learns_cards_optimally(hand_size):
    assert compute_length_gap_percent(rachel.NeuralQ(seed=11).learn(Cards(hand_size)), hand_size) < 1


def test_network_without_slots_learns_cards():
    agent = rachel.NeuralQ(hidden=(50, 50), slots=False, seed=11).learn(Cards(4))
    assert agent.weights.size == 17 * 50 + 51 * 50 + 51 * 5
    assert compute_length_gap_percent(agent, 4) < 1


def test_paper_preset_learns_three_cards():
    history = rachel.NeuralQ.preset("paper", seed=0).learn(Cards(3), 300_000).history
    assert history[1]["mean_length"] > 15
    assert history[-1]["running_length"] < 10


def test_slots_generalize_to_other_hand_sizes():
    agent = rachel.NeuralQ(seed=0).learn(Cards(8), 300_000)
    assert "curriculum" in agent.notes[0]
    assert rachel.evaluate(agent, Cards(40), 2000).mean_length < 1.1 * Cards(40).optimum().length
    assert agent.act(np.eye(4)[[0] * 60 + [2] + [0] * 39].ravel()) == 60


def test_learning_never_reads_the_solver():
    class CardsWithoutSolver(Cards):
        optimum = get_solver_variant = None

    assert rachel.NeuralQ(seed=0).learn(CardsWithoutSolver(3)).steps > 0


@pytest.mark.parametrize(("agent_class", "steps"), [(rachel.QLearning, None), (rachel.NeuralQ, 1_000_000)])
def test_self_play_solves_tic_tac_toe(agent_class, steps):
    assert count_lost_positions(agent_class(seed=11).learn("tictactoe", steps)) == 0


@pytest.mark.parametrize(
    ("agent_class", "env", "steps", "threshold"),
    [
        (rachel.PPO, "CartPole-v1", 40_000, 475),
        (rachel.PPO, "Pendulum-v1", 120_000, -220),
        (rachel.NeuralQ, "Acrobot-v1", 50_000, -110),
    ],
)
def test_gymnasium_thresholds(agent_class, env, steps, threshold):
    assert rachel.evaluate(agent_class(seed=11).learn(env, steps), env, 30).mean_return >= threshold


@pytest.mark.parametrize(
    ("agent_class", "env", "steps"),
    [
        (rachel.QLearning, "FrozenLake-v1", 200_000),
        (rachel.QLearning, "CliffWalking-v1", 30_000),
        (rachel.QLearning, "Taxi-v4", 80_000),
        (rachel.DynaQ, "Taxi-v4", 6000),
    ],
)
def test_tabular_agents_reach_optimal_value(agent_class, env, steps):
    solution = rachel.solve(env)
    assert solution.grade(agent_class(seed=11).learn(env, steps)).value == pytest.approx(solution.value, rel=0.02)


def test_q_learning_learns_blackjack():
    assert compute_blackjack_value() == pytest.approx(-0.043113, abs=1e-6)
    assert compute_blackjack_value(rachel.QLearning(seed=11).learn("Blackjack-v1", 150_000).act) > -0.043113 - 0.01


class ConsecutiveTurns(rachel.Game):
    """Three players. Player 0 acts twice and is rewarded for matching its hidden card; player 2 for action 1."""

    players, actions = 3, 2

    def start(self, chance):
        return 0, chance.integer(2), 0

    def turn(self, state):
        return (0, 0, 1, 2)[state[0]]

    def observe(self, state):
        return state[0], state[1] if state[0] < 2 else -1

    def move(self, state, action, chance):
        step, card, guess = state
        if step < 3:
            return (step + 1, card, action if step < 2 else guess), (0.0, 0.0, 0.0), False
        return state, (1.0 * (guess == card), 0.0, 1.0 * action), True


@pytest.mark.parametrize("agent_class", [rachel.QLearning, rachel.NeuralQ, rachel.PPO])
def test_three_players_with_consecutive_turns(agent_class):
    agent = agent_class(seed=1).learn(ConsecutiveTurns(), 60_000)

    def select_greedy_action(observation):  # the card is hidden from player 2, so PPO's `act` samples
        return agent.get_action_probabilities(observation).argmax()

    returns = rachel.evaluate(select_greedy_action, ConsecutiveTurns(), 100).returns.reshape(3, 100)
    assert returns.mean(axis=1).tolist() == [1, 0, 1]


@pytest.mark.filterwarnings("ignore")
def test_q_learning_learns_pettingzoo_env():
    from pettingzoo.classic.tictactoe import tictactoe

    agent = rachel.QLearning(seed=0).learn(tictactoe.raw_env, 30_000)
    first, second = rachel.evaluate(agent, tictactoe.env(), 100).seats
    assert first.wins.mean > 0.8
    assert second.wins.mean > 0.5


def test_notes_report_no_gain_over_random():
    class RandomReward(rachel.Game):
        actions = 2

        def start(self, chance):
            return 0

        def move(self, state, action, chance):
            return 0, chance.integer(2), True

    assert "learned nothing" in rachel.DynaQ(seed=0, envs=32).learn(RandomReward()).notes[-1]


class SingleBid(rachel.Game):
    """Each of three players acts once, and its reward is its action."""

    players, actions = 3, 2

    def start(self, chance):
        return 0

    def turn(self, state):
        return state

    def move(self, state, action, chance):
        return (state + 1) % 3, [1.0 * action * (player == state) for player in range(3)], state == 2


def test_random_opening_is_shorter_than_game():
    agent = rachel.QLearning(seed=0).learn(SingleBid())
    assert agent.steps < 10_000_000
    assert rachel.evaluate(agent, SingleBid(), 300, opponent=agent).mean_return > 0.8


def test_ppo_finds_sparse_reward():
    game = KeyAndDoor()
    assert rachel.solve(game).grade(rachel.PPO(seed=0).learn(game, 900_000)).value == pytest.approx(1)
