"""PPO's self-play in games with hidden information: exploitability in Leduc poker, and wins in Crazy Eights.

python benchmarks/self_play.py GAMES_DIRECTORY [--seeds 5] [--only leduc|crazy-eights]

The directory holds leduc.py and crazy_eights.py. The exit status is 1 if a target is missed.
Several runs share the cores, one each. A single run has all of them.
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from joblib import Parallel, cpu_count, delayed

import rachel
from rachel.rl.envs.factory import resolve_env
from rachel.rl.evaluation.best_response import estimate_exploitability

MAX_EXPLOITABILITY, MIN_GAIN_FRACTION, MIN_WIN_RATE = 0.15, 0.8, 0.25
EPISODES_PER_SEAT = 50_000
CARD_COUNT, SUIT_COUNT, RANK_COUNT = 52, 4, 13


class LongestSuitPolicy:
    """Keep eights while another card is playable, and play or name the suit with the most other cards."""

    def bind(self, batch, buffers, seed, explore=False):
        is_eight, rng = np.arange(CARD_COUNT) % RANK_COUNT == 7, np.random.default_rng(seed)

        def select_actions():
            hands = buffers.observations[buffers.active, :CARD_COUNT] * ~is_eight
            suit_lengths = hands.reshape(-1, SUIT_COUNT, RANK_COUNT).sum(axis=2)
            card_scores = np.where(is_eight, 0, suit_lengths.repeat(RANK_COUNT, axis=1))
            scores = np.column_stack([card_scores, np.zeros(len(hands)), suit_lengths])  # cards, draw, named suits
            scores += 0.5 * rng.random(scores.shape)  # breaks ties
            buffers.actions[buffers.active] = np.where(buffers.legal[buffers.active], scores, -1).argmax(axis=1)

        return select_actions


def train_agent(env_factory, seconds, seed):
    rachel.PPO(seed=0).learn(env_factory, 20_000)  # compiles
    return rachel.PPO(seed=seed).learn(env_factory, seconds=seconds)


def measure_leduc(directory, seed):
    """Return the exact exploitability, and the fraction of it that a trained best response finds."""
    env_factory = resolve_env(f"{directory}/leduc.py:Leduc")
    agent = train_agent(env_factory, 60, seed)
    exact, start_time = rachel.compute_exploitability(agent, env_factory), time.perf_counter()
    bound = estimate_exploitability(agent, env_factory, seed=seed)
    print(
        f"Leduc, seed {seed}: exploitability {exact:.3f} after {agent.steps:,} steps; "
        f"trained best response {bound} in {time.perf_counter() - start_time:.0f} s",
        flush=True,
    )
    return exact, bound.mean / exact


def measure_crazy_eights(directory):
    """Return the win rate against three rule players, averaged over the seats."""
    env_factory = resolve_env(f"{directory}/crazy_eights.py:CrazyEights")
    agent = train_agent(env_factory, 120, 0)
    seats = rachel.evaluate(agent, env_factory, EPISODES_PER_SEAT, opponent=LongestSuitPolicy(), opening=0).seats
    win_rate = statistics.mean(seat.wins.mean for seat in seats)
    margin = 1.96 * math.sqrt(win_rate * (1 - win_rate) / (len(seats) * EPISODES_PER_SEAT))
    print(f"Crazy Eights: {win_rate:.2%} ± {margin:.2%} wins after {agent.steps:,} steps", flush=True)
    return win_rate


def run_benchmarks(directory, only, seed_count):
    """Return whether every target is met."""
    jobs = [] if only == "leduc" else [delayed(measure_crazy_eights)(directory)]
    win_rate_count = len(jobs)
    jobs += [] if only == "crazy-eights" else [delayed(measure_leduc)(directory, seed) for seed in range(seed_count)]
    results = Parallel(min(len(jobs), cpu_count()))(jobs)
    is_met = all(win_rate >= MIN_WIN_RATE for win_rate in results[:win_rate_count])
    if leduc_results := results[win_rate_count:]:
        exact, fraction = np.median(leduc_results, axis=0)
        print(f"Leduc, median: exploitability {exact:.3f}, of which the trained best response finds {fraction:.0%}")
        is_met = is_met and exact <= MAX_EXPLOITABILITY and fraction >= MIN_GAIN_FRACTION
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=["leduc", "crazy-eights"])
    arguments = parser.parse_args()
    sys.exit(0 if run_benchmarks(arguments.directory, arguments.only, arguments.seeds) else 1)
