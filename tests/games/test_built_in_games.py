import math
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rachel
from rachel.games import Cards, Chance, ConnectFour, GridWorld, TicTacToe
from rachel.rl.compiler.checks import check_rules
from rachel.rl.envs.factory import resolve_env


@pytest.mark.parametrize("name", ["Cards", "GridWorld", "TicTacToe", "ConnectFour"])
def test_game_passes_checks_and_compiles(name):
    game = gymnasium.make(f"rachel/{name}-v0").unwrapped
    check_env(game)
    report = check_rules(resolve_env(game).runner, games=15, seconds=math.inf)
    assert (report.problems, report.compiled, report.games) == ([], True, 15)


def test_import_is_light_and_gymnasium_ids_resolve():
    program = """import sys, rachel, gymnasium
assert not {"numba", "sklearn", "matplotlib"} & set(sys.modules)
assert rachel.games.KuhnPoker().players == 2
print(gymnasium.make("rachel.games:rachel/Cards-v0", hand=5).reset(seed=0)[0].shape)"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "(20,)\n"


@pytest.mark.parametrize(
    ("hand", "turns"), [(2, 4), (3, 4.75), (4, 7.3125), (5, 9.078125), (10, 21.981674), (20, 48.274330)]
)
def test_cards_optimum(hand, turns):
    assert Cards(hand).optimum().length == pytest.approx(turns, abs=1e-6)


@pytest.mark.parametrize(("hand", "turns"), [(2, 4), (3, 20.5), (4, 90)])
def test_cards_random_episode_length(hand, turns):
    low, high = rachel.evaluate("random", Cards(hand), 20_000).length_interval
    assert abs((low + high) / 2 - turns) < high - low


def test_board_observation_starts_with_acting_player():
    game = ConnectFour()
    game.reset(seed=0)
    for column in 3, 3, 0:
        observation = game.step(column)[0]
    assert np.flatnonzero(observation).tolist() == [4 * 7 + 3, 42 + 5 * 7, 42 + 5 * 7 + 3]


@pytest.mark.parametrize(
    ("game", "moves", "rewards"),
    [
        (ConnectFour(), [0, 1, 1, 2, 2, 3, 2, 3, 3, 6, 3], (1, -1)),
        (ConnectFour(), [6, 5, 5, 4, 4, 3, 4, 3, 3, 0, 3], (1, -1)),
        (ConnectFour(4, 5, 3), [0, 1, 0, 2, 4, 3], (-1, 1)),
        (TicTacToe(), [0, 1, 2, 4, 3, 5, 7, 6, 8], (0, 0)),
    ],
)
def test_line_game_terminal_rewards(game, moves, rewards):
    game.reset(seed=0)
    results = [game.step(move) for move in moves]
    assert [result[2] for result in results] == [False] * (len(moves) - 1) + [True]
    assert results[-1][4]["rewards"] == rewards


def test_tic_tac_toe_has_5478_positions():
    game, visited = TicTacToe(), {}
    pending = [(game.start(Chance()), False)]
    while pending:
        (board, pieces), terminated = pending.pop()
        if board.tobytes() not in visited:
            visited[board.tobytes()] = terminated
            free = [] if terminated else np.flatnonzero(board == 0)
            pending += [game.move((board.copy(), pieces), cell, None)[::2] for cell in free]
    assert len(visited) == 5478
    assert rachel.solve(game).states == list(visited.values()).count(False)


def test_grid_world_termination_and_truncation():
    def play(moves, **options):
        world = GridWorld(map="S X\n. G", **options)
        world.reset(seed=0)
        return [world.step(move)[:4] for move in moves][-1]

    assert play([0]) == (0, -1, False, False)
    assert play([1]) == (1, -201, True, False)
    assert play([2, 1]) == (3, 199, True, False)
    assert play([0, 0, 0], to_lose=-3) == (0, -1, False, True)
    assert play([1, 1], trap_punish=60) == (1, -61, False, True)


def test_grid_world_warns_of_unreachable_goal():
    assert "No path" in GridWorld(map="SX./X.G").get_warnings()[0]
    assert GridWorld(map="S../X.G").get_warnings() == []
    assert all(GridWorld(seed=seed).tiles.reshape(6, 9)[:, 5:].max() == 2 for seed in range(20))


@pytest.mark.parametrize(("text", "message"), [("S./G", "Row 2"), ("S?G", "'\\?'"), ("..G", "one start")])
def test_invalid_map_is_refused(text, message):
    with pytest.raises(rachel.RachelError, match=message):
        GridWorld(map=text)
