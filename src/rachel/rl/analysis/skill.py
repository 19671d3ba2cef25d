"""Matches between players of different strengths."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rachel.core.jit import Array
from rachel.rl.analysis.players import StrongPlayer
from rachel.rl.analysis.policies import EpsilonPolicy, RotatingPolicy
from rachel.rl.analysis.results import LadderLevel, MatchResult
from rachel.rl.analysis.sampling import Games, Sample, Sampler, merge_samples
from rachel.rl.analysis.statistics import CONCLUSION_ALPHA, estimate_mean, estimate_rate, is_greater
from rachel.rl.envs.policies import Policy, RandomPolicy

_EPSILONS = 0.5, 0.2  # the probability of a random action, for the levels between random play and strong play
_MAX_MATCH_GAMES = 12_000


def play_match(sampler: Sampler, policies: Sequence[Policy], opponents: Sequence[Policy], seconds: float) -> Sample:
    """Play each policy against the opponent with the same index. In game k it has seat k % players."""
    pairs = list(map(RotatingPolicy, policies, opponents, strict=True))
    return merge_samples(sampler.sample_each(pairs, seconds, _MAX_MATCH_GAMES))


def select_rotating_seat(values: Array) -> Array:
    """Return values[k, k % players] for each game k."""
    indices = np.arange(len(values))
    return values[indices, indices % values.shape[1]]


def summarize_match(opponent: str, games: Games, baseline: Games | None = None) -> MatchResult:
    """With several players it is compared with its opponents in the same games, and alone with `baseline`."""
    returns, player_count = select_rotating_seat(games.returns), games.returns.shape[1]
    wins = select_rotating_seat(games.winners)
    win_rate, loss_rate = (estimate_rate([mask]) for mask in (wins, games.winners.any(axis=1) & ~wins))
    if baseline is None:
        is_stronger = is_greater(returns - games.returns.mean(axis=1), np.zeros(2), CONCLUSION_ALPHA)
    else:
        is_stronger = is_greater(returns, baseline.returns.mean(axis=1), CONCLUSION_ALPHA)
    if player_count == 1:
        return MatchResult(opponent, len(returns), None, None, estimate_mean([returns]), is_stronger)
    return MatchResult(opponent, len(returns), win_rate, loss_rate, estimate_mean([returns]), is_stronger)


def play_ladder(sampler: Sampler, player: StrongPlayer, seconds: float) -> list[LadderLevel]:
    """Return the levels above random play. Each is the strong player with fewer random actions than the last."""
    random: list[Policy] = [RandomPolicy()] * len(player.policies)
    levels = {"random": random}
    for epsilon in _EPSILONS:
        levels[f"strong, {epsilon:.0%} random"] = [EpsilonPolicy(policy, epsilon) for policy in player.policies]
    levels["strong"] = player.policies
    seconds, ladder = seconds / (2 * len(levels) - 2), []
    baseline = play_match(sampler, random[:1], random[:1], seconds / 2).games
    ladder.append(LadderLevel("random", summarize_match("random", baseline, baseline), None))
    for previous, name in pairwise(levels):
        games = play_match(sampler, levels[name], random, seconds).games
        against_random = against_previous = summarize_match("random", games, baseline)
        if games.returns.shape[1] == 1:
            ladder.append(LadderLevel(name, against_random, None))
            continue
        if previous != "random":
            games = play_match(sampler, levels[name], levels[previous], seconds).games
            against_previous = summarize_match(previous, games)
        ladder.append(LadderLevel(name, against_random, against_previous))
    return ladder
