"""Each seat's results and the games' lengths, when one kind of player takes every seat."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from rachel.core.jit import Array
from rachel.rl.analysis.players import StrongPlayer
from rachel.rl.analysis.results import PlayResult, SeatResult
from rachel.rl.analysis.sampling import Games, Sample, find_distinct_rows, merge_samples
from rachel.rl.analysis.statistics import (
    Measurement,
    estimate_mean,
    estimate_rate,
    find_seat_advantages,
    get_min_advantage,
)


def summarize_play(samples: Sequence[Sample], alpha: float, has_repeats: bool = False) -> PlayResult:
    """`samples` has one entry for each independently trained player. With `has_repeats`, equal games count once."""
    groups, games = [sample.games for sample in samples], merge_samples(samples).games
    max_count = sum(group.count_distinct() for group in groups) if has_repeats else math.inf
    player_count = games.returns.shape[1]

    def get_rate(get_mask: Callable[[Games], Array]) -> Measurement:
        return estimate_rate(list(map(get_mask, groups)), max_count=max_count)

    def get_mean(get_values: Callable[[Games], Array]) -> Measurement:
        return estimate_mean(list(map(get_values, groups)), max_count=max_count)

    def summarize_seat(seat: int, advantage: int) -> SeatResult:
        win_rate = get_rate(lambda group: group.winners[:, seat]) if player_count > 1 else None
        return SeatResult(win_rate, get_mean(lambda group: group.returns[:, seat]), advantage)

    advantages = find_seat_advantages([group.returns for group in groups], alpha, max_count)
    lengths, counts = np.unique(games.lengths, return_counts=True)
    winners, losers = games.winners, ~games.winners & ~(games.draws | games.unfinished)[:, None]
    return PlayResult(
        games=len(games.lengths),
        seats=list(map(summarize_seat, range(player_count), advantages, strict=True)),
        draw_rate=get_rate(lambda group: group.draws) if player_count > 1 else None,
        truncated_rate=get_rate(lambda group: group.truncated),
        unfinished_rate=get_rate(lambda group: group.unfinished),
        mean_length=get_mean(lambda group: group.lengths),
        median_length=_estimate_quantile(games.lengths, 0.5, max_count),
        short_length=_estimate_quantile(games.lengths, 0.05, max_count),
        long_length=_estimate_quantile(games.lengths, 0.95, max_count),
        mean_choices=get_mean(lambda group: group.choices),
        length_counts=list(zip(lengths.tolist(), counts.tolist(), strict=True)),
        is_win_or_lose=player_count > 1 and all(_is_constant(games.returns[mask]) for mask in (winners, losers)),
    )


def apply_computed_returns(result: PlayResult, games: Games, player: StrongPlayer) -> PlayResult:
    """Replace the sampled figures that a solution or an equilibrium determines."""
    is_cut_short = (games.truncated | games.unfinished).any()
    if player.returns is None or (player.exact and is_cut_short):  # the solver ignores time limits
        return result
    fair_return, threshold = np.mean([each.mean for each in player.returns]), get_min_advantage(games.returns)
    seats = [
        replace(seat, mean_return=returns, advantage=int(np.sign(gap)) if abs(gap) > returns.margin + threshold else 0)
        for seat, returns in zip(result.seats, player.returns, strict=True)
        for gap in [returns.mean - fair_return]
    ]
    if player.exact is None or len(seats) == 1:
        return replace(result, seats=seats)
    outcomes = find_distinct_rows(games.returns)
    if (probabilities := player.exact.compute_outcome_probabilities(outcomes)) is None:
        return replace(result, seats=seats)
    margins = outcomes[:, 0] - outcomes[:, 1]
    first, second, draws = (
        Measurement.from_exact(float(probabilities[mask].sum())) for mask in (margins > 0, margins < 0, margins == 0)
    )
    return replace(
        result, seats=[replace(seats[0], win_rate=first), replace(seats[1], win_rate=second)], draw_rate=draws
    )


def _is_constant(values: Array) -> bool:
    return bool((values == values[:1]).all())


def _estimate_quantile(values: Array, level: float, max_count: float) -> Measurement:
    """The interval is that of the order statistics, by the normal approximation to the binomial distribution."""
    margin = ndtri(0.975) * math.sqrt(level * (1 - level) / min(len(values), max_count))
    levels = np.clip([level, level - margin, level + margin], 0, 1)
    return Measurement(*np.quantile(values, levels, method="inverted_cdf").astype(float).tolist())
