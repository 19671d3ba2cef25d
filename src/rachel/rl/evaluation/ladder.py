"""The strength of a policy for a game without an exact grade: its score against MCTS at rising budgets."""

import time
from dataclasses import dataclass

import numpy as np

from rachel.core.random import derive_seed
from rachel.core.statistics import Estimate, compute_wilson_interval
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import JointPolicy, Policy, RandomPolicy, get_default_opening_length
from rachel.rl.envs.rollout import RolloutInterrupted, play_episodes
from rachel.rl.search.mcts import MCTS, SearchPolicy

_SIMULATION_COUNTS = 10, 100, 1000, 10_000
_GAMES_PER_SEAT, _MAX_STEPS = 20, 2000


@dataclass(frozen=True)
class Rung:
    """A win, which is the sole highest return, scores 1. A shared highest return scores 1/2."""

    simulations: int
    games: int
    score: Estimate

    def as_dict(self) -> dict[str, object]:
        score = {"score": self.score.mean, "score_interval": self.score[1:]}
        return {"simulations": self.simulations, "games": self.games} | score


def play_ladder(
    policy: Policy, env_factory: EnvFactory, seed: int = 0, max_games: int | None = None, timeout: float = 30.0
) -> list[Rung]:
    """Play each seat against each budget, until `policy` is significantly weaker or `timeout` seconds would pass."""
    players, games = env_factory.spaces.players, min(max_games or _GAMES_PER_SEAT, _GAMES_PER_SEAT)
    length = play_episodes(RandomPolicy(), env_factory, 8, seed, _MAX_STEPS).lengths.mean()
    opening = get_default_opening_length(players, length)
    own_simulations = policy.simulations if isinstance(policy, SearchPolicy) else 0
    batch = env_factory.create_batch(1, seed)
    MCTS(1).bind(batch, batch.buffers, seed)  # compiles before the timer starts
    deadline, seconds_per_simulation, rungs = time.monotonic() + timeout, 0.0, list[Rung]()
    for simulations in _SIMULATION_COUNTS:
        start_time, round_simulations = time.monotonic(), own_simulations + (players - 1) * simulations
        if start_time + seconds_per_simulation * round_simulations > deadline:
            break
        points = 0.0
        for seat in range(players):
            seats = [policy if index == seat else MCTS(simulations) for index in range(players)]
            arguments = env_factory, games, derive_seed(seed, simulations, seat), _MAX_STEPS
            try:
                results = play_episodes(JointPolicy(seats, opening), *arguments, lambda: time.monotonic() > deadline)
            except RolloutInterrupted:
                return rungs
            margins = results.returns[:, seat] - np.delete(results.returns, seat, axis=1).max(axis=1)
            points += float((np.sign(margins) + 1).sum() / 2)
        rungs.append(Rung(simulations, games * players, compute_wilson_interval(points, games * players)))
        if rungs[-1].score.high < 1 / players:
            break
        seconds_per_simulation = (time.monotonic() - start_time) / round_simulations
    return rungs
