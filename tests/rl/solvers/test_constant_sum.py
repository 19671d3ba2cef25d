import numpy as np
import pytest
from rl.solvers.tabular_game import TabularGame

import rachel
from rachel.errors import UnsolvableError
from rachel.games import TicTacToe


class Pig(rachel.Game):
    """The winner gets 1 and the loser 0. The state is both scores, the turn total and the acting player."""

    compiled, players, actions, goal = False, 2, 2, 10

    def start(self, chance):
        return 0, 0, 0, 0

    def turn(self, state):
        return state[3]

    def move(self, state, action, chance):
        score, other_score, total, player = state
        die = 0 if action else 1 + chance.integer(6)
        if die <= 1:
            return (other_score, score + (0 if die else total), 0, 1 - player), (0, 0), False
        won = score + total + die >= self.goal
        return (score, other_score, total + die, player), (1 - player, player) if won else (0, 0), won


def compute_pig_win_probability(goal):
    wins = np.ones((goal, goal, goal + 6))  # by score, other score and turn total
    for _ in range(40):
        for score, other, total in np.ndindex(goal, goal, goal):
            if score + total < goal:
                roll = (1 - wins[other, score, 0] + wins[score, other, total + 2 : total + 7].sum()) / 6
                wins[score, other, total] = max(roll, 1 - wins[other, score + total, 0] if total else 0)
    return wins[0, 0, 0]


def test_pig_value_is_win_probability():
    assert rachel.solve(Pig()).value == pytest.approx(compute_pig_win_probability(10), abs=1e-9)


class RescoredTicTacToe(TicTacToe):
    compiled = False

    def __init__(self, win, draw, loss, step=0):
        super().__init__()
        self.rewards, self.step_reward = {1: win, 0: draw, -1: loss}, step

    def move(self, state, action, chance):
        state, rewards, terminated = super().move(state, action, chance)
        return state, [self.rewards[reward] if terminated else self.step_reward for reward in rewards], terminated


@pytest.mark.parametrize("rewards", [(1, 0.5, 0), (1, 0, 0), (3, 1, 0), (3, 2, 1, 2)])
def test_lookahead_plays_as_in_zero_sum_game(rewards):
    actual, expected = (
        rachel.evaluate("random", game, 20, opponent="lookahead:2")
        for game in (RescoredTicTacToe(*rewards), RescoredTicTacToe(1, 0, -1))
    )
    assert actual.lengths.tolist() == expected.lengths.tolist()


@pytest.mark.parametrize(("draw", "step"), [(0, 0), (0.5, 0), (0.5, -0.25)])
def test_solution_prefers_draw_to_loss(draw, step):
    transitions = [
        [[(1, (step, step))], [(2, (step, step))]],
        [[(None, (0, 1))], [(None, (1, 0))]],
        [[(None, (draw, draw))]],
    ]
    solution = rachel.solve(TabularGame(transitions, [0, 1, 1]))
    assert (solution.value, solution.act(0)) == (step + draw, 1)
    assert solution.get_policy_table()[2].tolist() == [step + draw, 1, draw]


def test_only_returns_are_constant_sum():
    """The players share 5 points. Taking 2 first lets the opponent take 3, and taking 1 leaves it only 1."""
    transitions = [[[(1, (2, 0))], [(2, (1, 0))]], [[(None, (0, 3))]], [[(3, (0, 1))]], [[(None, (3, 0))]]]
    game = TabularGame(transitions, [0, 1, 1, 0])
    assert rachel.solve(game).value == 4
    for opponent in "exact", "lookahead:2":
        assert rachel.evaluate("random", game, 10, opponent=opponent).seats[1].returns.mean == 1


def test_general_sum_game_is_not_treated_as_zero_sum():
    game = TabularGame([[[(None, (3, 3))], [(None, (2, 0))]]], [0])
    with pytest.raises(UnsolvableError, match="constant-sum"):
        rachel.solve(game)
    assert rachel.evaluate("random", game, 10, opponent="lookahead").seats[1].returns.mean == 3


def test_lookahead_blocks_with_three_players():
    transitions = [
        [[(1, (0, 0, 0))], [(2, (0, 0, 0))]],
        [[(None, (0, 1, 0))]],
        [[(3, (0, 0, 0))]],
        [[(None, (1, 0, 0))]],
    ]
    game = TabularGame(transitions, [0, 1, 1, 2], players=3)
    assert rachel.evaluate("random", game, 20, opponent="lookahead:2").seats[1].wins.mean == 0
