"""AlphaZero's strength and the speed of search, against OpenSpiel's C++ MCTS with 10,000 simulations.

    python -m benchmarks.search [connect4 list-connect4 kalah pig speed] [--seconds 120] [--positions N] [--games N]

Time per move is process CPU time. On a busy machine, `--steps` gives a reproducible training budget.
"""

import argparse
import csv
import itertools
import time
from dataclasses import dataclass, field

import numba
import numpy as np
import pyspiel
from threadpoolctl import threadpool_limits

import rachel
from benchmarks.harness import ROOT
from rachel.core.statistics import compute_mean_interval
from rachel.games.chance import Chance
from rachel.rl.envs.factory import resolve_env

SHARED = ROOT.parent / "shared"
POSITION_SETS = "opening_medium", "middle_medium", "opening_hard"


@dataclass
class Board:
    cells: list[int] = field(default_factory=lambda: [0] * 42)  # row by row from the bottom
    player: int = 0


class ListConnectFour(rachel.Game):
    """Connect Four as a user might write it: a list as the board, and the state as the observation."""

    players = 2
    actions = 7

    def start(self, chance):
        return Board()

    def turn(self, state):
        return state.player

    def legal(self, state, action):
        return state.cells[35 + action] == 0

    def move(self, state, action, chance):
        cells, piece = state.cells, state.player + 1
        row = next(row for row in range(6) if cells[7 * row + action] == 0)
        cells[7 * row + action] = piece
        for row_step, column_step in (0, 1), (1, 0), (1, 1), (1, -1):
            length = 1
            for sign in 1, -1:
                r, c = row + sign * row_step, action + sign * column_step
                while 0 <= r < 6 and 0 <= c < 7 and cells[7 * r + c] == piece:
                    r, c, length = r + sign * row_step, c + sign * column_step, length + 1
            if length >= 4:
                return state, (1, -1) if piece == 1 else (-1, 1), True
        state.player = 1 - state.player
        return state, (0, 0), all(cells[35:])


def load_shared_game(name):
    return resolve_env(f"{SHARED / 'games' / name.lower()}.py:{name}").game


def create_peer(name, seed):
    game = pyspiel.load_game(name)
    return game, pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, seed), 2, 10_000, 1000, True, seed, False)


def train_agent(game, options):
    rachel.AlphaZero(seed=0).learn(game, 100).search_action(game, game.start(Chance()), 10)  # compiles
    agent, start_time = rachel.AlphaZero(seed=options.seed), time.process_time()
    agent.learn(game, options.steps, seconds=None if options.steps else options.seconds)
    print(f"  trained for {agent.steps:,} steps, in {time.process_time() - start_time:.0f} s of CPU time", flush=True)
    agent.search_action(game, game.start(Chance()))
    return agent


def measure_error_rates(agent, game, rows=slice(None), simulations=None):
    """Print the percentage of moves that give away a win or a draw, in each set of solved positions."""
    (peer_game, bot), rates, times, peer_times = create_peer("connect_four", 0), [], [], []
    for name in POSITION_SETS:
        with (SHARED / "data" / "connect4" / f"{name}.csv").open() as file:
            positions, errors = list(csv.reader(file))[1:][rows], []
        for moves, *scores in positions:
            state, start_time = game.start(Chance()), time.process_time()
            for column in moves:
                state = game.move(state, int(column) - 1, Chance())[0]
            action = agent.search_action(game, state, simulations)
            times.append(time.process_time() - start_time)
            if len(times) % 30 == 0:
                peer_state, start_time = peer_game.new_initial_state(), time.process_time()
                for column in moves:
                    peer_state.apply_action(int(column) - 1)
                bot.step(peer_state)
                peer_times.append(time.process_time() - start_time)
            errors.append(np.sign(int(scores[action])) < np.sign(max(int(score) for score in scores if score)))
        rates.append(100 * np.mean(errors))
    details = ", ".join(f"{name} {rate:.1f}%" for name, rate in zip(POSITION_SETS, rates, strict=True))
    print(f"  errors in {len(times)} positions: {np.mean(rates):.1f}% ({details})")
    print(
        f"  {1e3 * np.mean(times):.0f} ms a move, against {1e3 * np.mean(peer_times):.0f} ms in every 30th", flush=True
    )


def play_match(agent, game, peer_name, game_count, seed):
    """Each pair of games has the same two random opening moves, with the seats swapped."""
    (peer_game, bot), scores, times = create_peer(peer_name, seed), [], ([], [])
    for index in range(game_count):
        rng, seat = np.random.default_rng([seed, index // 2]), index % 2
        state, peer_state = game.start(Chance()), peer_game.new_initial_state()
        for step in itertools.count():
            player, start_time = game.turn(state), time.process_time()
            offset = 1 + 7 * player if peer_name == "mancala" else 0  # OpenSpiel numbers all the pits
            legal_actions = [action for action in range(game.actions) if game.legal(state, action)]
            assert [action + offset for action in legal_actions] == sorted(peer_state.legal_actions())
            if step < 2:
                action = int(rng.choice(legal_actions))
            else:
                action = agent.search_action(game, state) if player == seat else bot.step(peer_state) - offset
                times[0 if player == seat else 1].append(time.process_time() - start_time)
            state, _, terminated = game.move(state, action, Chance())
            peer_state.apply_action(action + offset)
            if terminated:
                break
        scores.append(50 + 50 * peer_state.returns()[seat])
    own_time, peer_time = (1e3 * np.mean(each) for each in times)
    score = compute_mean_interval(np.array(scores))
    print(f"  score in {game_count} games: {score}%, at {own_time:.0f} ms a move against {peer_time:.0f} ms")


@numba.njit
def solve_pig(goal):
    """Return the win probabilities [own score, opponent's score, turn total, (roll, hold)], by value iteration."""
    q_values, values = np.zeros((goal, goal, goal, 2)), np.ones((goal, goal, goal + 6))
    for score_sum in range(2 * goal - 2, -1, -1):
        for _ in range(60):
            for own in range(max(score_sum - goal + 1, 0), min(score_sum + 1, goal)):
                other = score_sum - own
                for total in range(goal - own - 1, -1, -1):
                    roll = (1 - values[other, own, 0] + values[own, other, total + 2 : total + 7].sum()) / 6
                    hold = 1 - values[other, own + total, 0] if total else 0.0
                    q_values[own, other, total], values[own, other, total] = (roll, hold), max(roll, hold)
    return q_values


def measure_pig_win_rate(agent, game, game_count, seed, simulations=None):
    """Against optimal play, the win rate over both seats is 50% minus the expected sum of the moves' exact regrets."""
    q_values, chance, regrets = solve_pig(game.goal), Chance(seed), np.zeros(game_count)
    times = []
    assert abs(q_values[0, 0, 0].max() - 0.5305927) < 1e-6
    for index in range(game_count):
        state, terminated = game.start(chance), False
        while not terminated:
            values = q_values[state.scores[state.player], state.scores[1 - state.player], state.turn_total]
            action = int(values.argmax())
            if state.player == index % 2 and state.turn_total:
                start_time = time.process_time()
                action = agent.search_action(game, state, simulations)
                times.append(time.process_time() - start_time)
                regrets[index] += values.max() - values[action]
            state, _, terminated = game.move(state, action, chance)
    print(f"  wins against optimal play, from {game_count} games: {compute_mean_interval(50 - 100 * regrets)}%")
    print(f"  {1e3 * np.mean(times):.0f} ms a move")


def measure_self_play_step(game):
    """Return the seconds per step, without the run's setup and the first steps, in which the network does not train."""
    points = []
    agent = rachel.AlphaZero(seed=0, envs=768)
    agent.learn(game, 40_000, keep_best=False, callback=lambda now: points.append((now.steps, now.seconds)))
    steps, seconds = np.subtract(points[-1], points[len(points) // 4])
    return seconds / steps


def measure_speed():
    game, policy, (peer_game, bot) = (
        rachel.games.ConnectFour(),
        rachel.MCTS(10_000, seed=0),
        create_peer("connect_four", 0),
    )
    state, peer_state, times = game.start(Chance()), peer_game.new_initial_state(), ([], [])
    for _ in range(10):
        for index, search in enumerate([lambda: policy.search_action(game, state), lambda: bot.step(peer_state)]):
            start_time = time.process_time()
            search()
            times[index].append(time.process_time() - start_time)
    rate, peer_rate = (10_000 / min(each) for each in times)
    print(f"  MCTS: {rate:,.0f} simulations a second against {peer_rate:,.0f} ({rate / peer_rate:.1f}×)")
    wall_times = {1: [], 2: []}
    for thread_count in (1, 2) * 3:
        with threadpool_limits(thread_count):
            wall_times[thread_count].append(measure_self_play_step(game))
    print(f"  self-play on two cores: {min(wall_times[1]) / min(wall_times[2]):.2f}× as fast as on one")


def main():
    names = ["connect4", "list-connect4", "kalah", "pig", "speed"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=names)
    parser.add_argument("--seconds", type=float, default=120, help="the training budget")
    parser.add_argument("--steps", type=int, help="the training budget, instead of --seconds")
    parser.add_argument("--positions", type=int, default=1000, help="from each of the three sets")
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.names or names:
        print(name, flush=True)
        if name == "speed":
            measure_speed()
        elif name == "pig":
            game = load_shared_game("Pig")
            measure_pig_win_rate(train_agent(game, options), game, options.games // 5, options.seed)
        elif name == "kalah":
            game = load_shared_game("Kalah")
            play_match(train_agent(game, options), game, "mancala", options.games, options.seed)
        else:
            game = rachel.games.ConnectFour() if name == "connect4" else ListConnectFour()
            agent = train_agent(game, options)
            measure_error_rates(agent, game, slice(options.positions))
            if name == "connect4":
                play_match(agent, game, "connect_four", options.games, options.seed)


if __name__ == "__main__":
    main()
