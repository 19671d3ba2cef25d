"""Plain sentences about an analysis. Each rests on an exact figure, a significance test or an observed event."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from rachel.rl.analysis.formatting import format_percent, format_seat, format_value
from rachel.rl.analysis.results import ActionVerdict, GameAnalysis, PlayResult
from rachel.rl.analysis.statistics import Measurement

_FREQUENT_DRAW_RATE = 0.2
_IMPRECISE_MARGIN = 0.02  # of a seat's win rate
_SLIGHT_SKILL = 0.2  # the gain in wins, as a fraction of the games that a random player does not win
_MAX_NAMED_ACTIONS = 6
_PLAY_NAMES = {"exact": "perfect play", "cfr": "equilibrium play", "agent": "this agent in every seat"}


def format_conclusions(analysis: GameAnalysis) -> list[str]:
    strong, random = analysis.strong, analysis.random
    play_name = _PLAY_NAMES.get(analysis.method, "strong play")
    conclusions = []
    if len(strong.seats) > 1:
        conclusions.append(f"With {play_name}, {_describe_balance(strong)}.")
        if not random.balanced:
            conclusions.append(f"With random play, {_describe_balance(random)}.")
        draw_rate = strong.draw_rate
        if draw_rate and draw_rate.low > _FREQUENT_DRAW_RATE and not _is_forced_draw(strong):
            conclusions.append(f"With {play_name}, {_format_games(draw_rate, strong.games)} are draws.")
    conclusions.append(_describe_skill(analysis))
    for name, result in (play_name, strong), ("random play", random):
        if result.unfinished_rate.mean:
            limit = f"{analysis.max_steps:,} {analysis.step_name}s"
            conclusions.append(
                f"With {name}, {_format_games(result.unfinished_rate, result.games)} go on past {limit}."
            )
        if 0 < result.truncated_rate.mean < 1:
            conclusions.append(f"With {name}, {format_percent(result.truncated_rate)} of games are cut off by a limit.")
    return conclusions + list(_describe_actions(analysis))


def format_limitations(analysis: GameAnalysis, opening: int) -> list[str]:
    notes, is_approximate = [], analysis.method not in ("exact", "cfr")
    if opening:
        notes.append(
            f"The strong player repeats a few games, so its self-play begins with {opening} random "
            f"{analysis.step_name}{'s' if opening > 1 else ''}, and equal games count once in the intervals."
        )
    if is_approximate and not analysis.ladder[-1].against_random.is_stronger:
        notes.append("The strong player may be weak, or the choices may matter little. Raise --seconds to find out.")
    margins = [seat.win_rate.margin for seat in analysis.seats if seat.win_rate]
    if is_approximate and analysis.balanced and max(margins, default=0) > _IMPRECISE_MARGIN:
        notes.append("The seats' intervals are wide, so an advantage may have been missed. Raise --seconds.")
    return notes


def _format_games(rate: Measurement, game_count: int) -> str:
    return f"all {game_count:,} games" if rate.mean == 1 and not rate.exact else f"{format_percent(rate)} of games"


def _is_forced_draw(result: PlayResult) -> bool:
    return result.draw_rate is not None and result.draw_rate.exact and result.draw_rate.mean == 1


def _describe_balance(result: PlayResult) -> str:
    seats = result.seats
    if _is_forced_draw(result):
        return "the game is a draw"
    if result.balanced and result.is_win_or_lose and (rate := seats[0].win_rate) and rate.exact:
        return f"the seats are balanced: the first seat wins {format_percent(rate)} of games"
    if result.balanced and seats[0].mean_return.exact:
        return f"the seats are balanced: the first seat's return is {seats[0].mean_return.mean:.4g}"
    if result.balanced:
        return "no seat is shown to have an advantage"
    returns = [seat.mean_return.mean for seat in seats]
    extremes = [0] if len(seats) == 2 else [int(np.argmax(returns)), int(np.argmin(returns))]
    indices = [index for index in extremes if seats[index].advantage]
    indices = indices or [next(index for index, seat in enumerate(seats) if seat.advantage)]
    rates = [seat.win_rate for seat in seats if seat.win_rate]
    if result.is_win_or_lose and len(seats) == 2 and rates[0].mean + rates[1].mean < 0.99:
        return f"the first seat wins {format_percent(rates[0])} of games, and the second {format_percent(rates[1])}"
    if result.is_win_or_lose:
        parts = [f"{format_seat(indices[0])} wins {format_percent(rates[indices[0]])} of games"]
        parts += [f"{format_seat(index)} {format_percent(rates[index])}" for index in indices[1:]]
        return f"{' and '.join(parts)}, where {100 * np.mean([rate.mean for rate in rates]):.3g}% is fair"
    parts = [f"{format_seat(index)}'s return is {_format_return(result, index)}" for index in indices]
    fair_return = round(float(np.mean(returns)), 10) + 0.0
    return f"{' and '.join(parts)}, where {fair_return:.4g} is fair"


def _format_return(result: PlayResult, seat: int) -> str:
    return format_value(result.seats[seat].mean_return).removesuffix(" exact")


def _describe_skill(analysis: GameAnalysis) -> str:
    match, subject = analysis.ladder[-1].against_random, "The agent" if analysis.method == "agent" else "Strong play"
    if match.win_rate is None or match.loss_rate is None:
        strong, random = (_format_return(result, 0) for result in (analysis.strong, analysis.random))
        return f"{subject} gets a return of {strong}, and random play {random}."
    if not match.is_stronger:
        return f"{subject} is not shown to beat random play."
    if not analysis.random.is_win_or_lose:
        baseline = round(float(np.mean([seat.mean_return.mean for seat in analysis.random.seats])), 10) + 0.0
        return (
            f"Skill pays: {subject.lower()} gets a return of {format_value(match.mean_return)} against random play, "
            f"which gets {baseline:.3g} against itself."
        )
    baseline = float(np.mean([seat.win_rate.mean for seat in analysis.random.seats if seat.win_rate]))
    is_slight = match.win_rate.high - baseline < _SLIGHT_SKILL * (1 - baseline)
    has_draws = match.win_rate.mean + match.loss_rate.mean < 0.99
    losses = f" and loses {format_percent(match.loss_rate)}" if has_draws else ""
    return (
        f"Skill pays{' only a little' if is_slight else ''}: against random play, {subject.lower()} wins "
        f"{_format_games(match.win_rate, match.games)}{losses}, where a random player wins {baseline:.0%}."
    )


def _describe_actions(analysis: GameAnalysis) -> Iterator[str]:
    for verdict, is_exact in product(ActionVerdict, (True, False)):
        actions = [each for each in analysis.actions if (each.verdict, each.verdict_exact) == (verdict, is_exact)]
        if not actions:
            continue
        names = [f'"{action.name}"' for action in actions[:_MAX_NAMED_ACTIONS]]
        names += [f"{len(actions) - len(names):,} more"] if len(actions) > len(names) else []
        subject = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
        if verdict is ActionVerdict.NEVER_LEGAL and not is_exact:
            game_count = analysis.strong.games + analysis.random.games
            yield f"{subject} {'were' if len(names) > 1 else 'was'} never legal in {game_count:,} games."
        else:
            suffix = " when legal" if verdict is ActionVerdict.NEARLY_ALWAYS_BEST else ""
            suffix += (
                ""
                if is_exact
                else f", as far as {'the agent' if analysis.method == 'agent' else 'strong play'} can tell"
            )
            yield f"{subject} {'are' if len(names) > 1 else 'is'} {verdict}{suffix}."
