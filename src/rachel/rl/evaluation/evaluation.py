"""`rachel.evaluate`: how well a policy plays, with confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rachel.core.jit import Array
from rachel.core.random import derive_seed
from rachel.core.statistics import Estimate, compute_mean_interval, compute_wilson_interval
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.rl.agents.base import Agent
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.policies import (
    JointPolicy,
    Policy,
    PolicyLike,
    TrainedPolicy,
    as_policy,
    get_default_opening_length,
)
from rachel.rl.envs.rollout import EpisodeResults, play_episodes
from rachel.rl.evaluation.opponents import OpponentLike, create_lineups, get_policy_names, resolve_policy
from rachel.rl.game_tree.information import has_hidden_information
from rachel.rl.search.mcts import SearchPolicy

MAX_EPISODES = 10_000_000
_LOOKAHEAD_EPISODES = 500
_PILOT_EPISODES, _SEARCH_PILOT_EPISODES = 8, 2  # estimate the episode length


@dataclass(frozen=True)
class PlayerResult:
    """A policy's return in one seat, and its fractions of wins, draws and losses. A win is the sole highest return."""

    games: int
    returns: Estimate
    wins: Estimate
    draws: Estimate
    losses: Estimate

    def as_dict(self) -> dict[str, object]:
        result = {"games": self.games, "mean_return": self.returns.mean, "return_interval": self.returns[1:]}
        for name, fraction in ("wins", self.wins), ("draws", self.draws), ("losses", self.losses):
            result |= {name: fraction.mean, f"{name}_interval": fraction[1:]}
        return result


@dataclass(frozen=True)
class Evaluation:
    """Intervals are 95%. With several players, the episodes are those of every seat in turn."""

    returns: Array = field(repr=False)
    lengths: Array = field(repr=False)
    capped: int  # episodes that `max_steps` truncated. Their partial returns are included
    seed: int
    seats: list[PlayerResult]

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean())

    @property
    def return_interval(self) -> tuple[float, float]:
        return compute_mean_interval(self.returns)[1:]

    @property
    def length_interval(self) -> tuple[float, float]:
        return compute_mean_interval(self.lengths)[1:]

    def gain_over(self, other: Evaluation) -> Estimate:
        """Return the mean difference in return, paired by episode. With several players, seats are averaged."""
        if self.seed != other.seed or (self.seats and self.episodes != other.episodes):
            raise RachelError("To compare two policies, evaluate both with the same seed and episodes.")
        count = min(self.episodes, other.episodes)
        differences = self.returns[:count] - other.returns[:count]
        # Episode k has the same seed in every seat, so the seats' differences are not independent.
        return compute_mean_interval(differences.reshape(len(self.seats) or 1, -1).mean(axis=0))

    def as_dict(self) -> dict[str, Any]:
        names = "episodes", "mean_return", "return_interval", "mean_length", "length_interval", "capped"
        seats = {"seats": [seat.as_dict() for seat in self.seats]} if self.seats else {}
        return {name: getattr(self, name) for name in names} | seats

    def __repr__(self) -> str:
        capped = f", {self.capped:,} of them capped" if self.capped else ""
        returns, lengths = compute_mean_interval(self.returns), compute_mean_interval(self.lengths)
        lines = [f"return {returns} and length {lengths}, over {self.episodes:,} episodes{capped}"]
        lines += [
            f"seat {number}: {seat.wins.mean:.1%} won, {seat.draws.mean:.1%} drawn, {seat.losses.mean:.1%} lost, "
            f"return {seat.returns}"
            for number, seat in enumerate(self.seats, 1)
        ]
        return "\n".join(lines)


def evaluate(
    agent: PolicyLike,
    env: object,
    episodes: int | None = None,
    *,
    seed: int = 0,
    max_steps: int = 10_000,
    explore: bool = False,
    opponent: OpponentLike | None = None,
    opening: int | None = None,
) -> Evaluation:
    """Play an agent, a solution, a function of the observation (and the mask), or a named policy.

    The names are "random", "exact", "lookahead", "lookahead:DEPTH", "mcts" and "mcts:SIMULATIONS". An AlphaZero agent
    searches, unless `explore` is set.

    Episode k's random draws depend only on `seed` and k, so two policies get the same ones. With several
    players it plays `episodes` games in each seat against `opponent`: a policy, or a list with one
    for each seat or for each other seat. The first `opening` moves of each game are then random. That is 0 by
    default, but up to one for each player against another agent, since two fixed policies may repeat one game.
    With hidden information it is 0, "exact" plays an equilibrium, and searches are refused.
    """
    env_factory = resolve_env(env)
    policy = agent if explore and isinstance(agent, Agent) else resolve_policy(agent, env_factory)
    validate_int("seed", seed, 0)
    validate_int("max_steps", max_steps)
    if episodes is not None:
        validate_int("episodes", episodes, 1, MAX_EPISODES)
    elif (names := get_policy_names(agent, opponent)) and not isinstance(policy, SearchPolicy):
        episodes = _LOOKAHEAD_EPISODES if "lookahead" in names and "mcts" not in names else None
    if isinstance(policy, TrainedPolicy):
        env_factory.adopt_encoding(policy.spaces)
    arguments = policy, env_factory, episodes, seed, max_steps, explore, opponent, opening
    return env_factory.run_with_widening(lambda: _evaluate_policy(*arguments))


def _evaluate_policy(
    policy: Policy,
    env_factory: EnvFactory,
    episodes: int | None,
    seed: int,
    max_steps: int,
    explore: bool,
    opponent: OpponentLike | None,
    opening: int | None,
) -> Evaluation:
    players = env_factory.spaces.players
    if players == 1 and opponent is not None:
        raise RachelError(f"{env_factory.name} has one player, so there is no seat for an opponent.")
    joint_policies, lineups = [policy], [[policy]]
    if players > 1:
        is_named = opponent is None or isinstance(opponent, str)
        if opening is None and not is_named and not has_hidden_information(env_factory):
            pilot = play_episodes(as_policy("random"), env_factory, _PILOT_EPISODES, seed, max_steps)
            opening = get_default_opening_length(players, pilot.lengths.mean())
        opening = 0 if opening is None else opening
        validate_int("opening", opening, 0)
        lineups = create_lineups(policy, opponent, env_factory)
        joint_policies = [JointPolicy(lineup, opening) for lineup in lineups]

    def run_episodes(joint_policy: Policy, count: int, *seed_keys: int) -> EpisodeResults:
        return play_episodes(
            joint_policy,
            env_factory,
            count,
            derive_seed(seed, *seed_keys),
            max_steps,
            explore=explore,
            is_parallel=True,
        )

    if episodes is None:
        episodes = _get_default_episodes(
            lineups, env_factory.compiled, lambda count: run_episodes(joint_policies[0], count, 1).lengths.mean()
        )
    results = [run_episodes(joint_policy, episodes) for joint_policy in joint_policies]
    return Evaluation(
        returns=np.concatenate([result.returns[:, seat] for seat, result in enumerate(results)]),
        lengths=np.concatenate([result.lengths for result in results]),
        capped=sum(int(result.capped.sum()) for result in results),
        seed=seed,
        seats=[_summarize_player(result.returns, seat) for seat, result in enumerate(results) if players > 1],
    )


def _get_default_episodes(lineups: list[list[Policy]], compiled: bool, measure_length: Callable[[int], float]) -> int:
    """Return the episodes for each seat. `measure_length(count)` is the mean length of `count` pilot episodes."""
    seats = [policy for lineup in lineups for policy in lineup]
    if simulations := np.mean([policy.simulations if isinstance(policy, SearchPolicy) else 0 for policy in seats]):
        cost = simulations * measure_length(_SEARCH_PILOT_EPISODES) * len(lineups)
        return int(float(f"{np.clip((1_000_000 if compiled else 20_000) / cost, 10, 2000):.1g}"))
    step_budget, max_episodes = (400_000, 50_000) if compiled else (30_000, 2_000)
    length = measure_length(_PILOT_EPISODES) * len(lineups)
    min_episodes = 100 if length < 2000 else 20  # episodes this long are mostly truncated ones
    return int(float(f"{np.clip(step_budget / length, min_episodes, max_episodes):.1g}"))


def _summarize_player(returns: Array, player_index: int) -> PlayerResult:
    margins = returns[:, player_index] - np.delete(returns, player_index, axis=1).max(axis=1)
    counts = map(np.count_nonzero, (margins > 0, margins == 0, margins < 0))
    fractions = (compute_wilson_interval(int(count), len(margins)) for count in counts)
    return PlayerResult(len(margins), compute_mean_interval(returns[:, player_index]), *fractions)
