"""An analysis, or several variants side by side, as a summary and as figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rachel.reports.summary import Summary
from rachel.rl.analysis.formatting import format_quantile, format_rate, format_value
from rachel.rl.analysis.results import ActionResult, GameAnalysis, MatchResult, PlayResult
from rachel.rl.analysis.statistics import Measurement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INTERVAL_NOTE = "Each ± is a 95% interval. A win is the sole highest return."


def summarize_analysis(analysis: GameAnalysis, max_actions: int) -> Summary:
    summary, plays = Summary(), (analysis.strong, analysis.random)
    summary.add_text(analysis.conclusions[0], style="headline")
    summary.add_text(*analysis.conclusions[1:])
    summary.add_text(*analysis.notes, style="warning")
    columns = [
        (f"{measure}, {name}", cells)
        for name, result in zip(("strong", "random"), plays, strict=True)
        for measure, cells in (
            ("wins", [format_rate(seat.win_rate) for seat in result.seats]),
            ("return", [format_value(seat.mean_return) for seat in result.seats]),
        )
    ]
    _add_columns(summary, [("seat", [str(index + 1) for index in range(len(analysis.seats))]), *columns])
    summary.add_text("Length and endings", style="headline")
    summary.add_table(["game", "strong play", "random play"], _create_game_rows(plays, analysis.step_name))
    summary.add_text("Skill against luck: the strong player, with fewer and fewer random actions", style="headline")
    _add_ladder(summary, analysis)
    summary.add_text("Actions", style="headline")
    _add_actions(summary, analysis.actions, max_actions)
    ignored = "forced moves and ties among all actions" if analysis.method == "exact" else "forced moves"
    summary.add_text(
        f'Strong player: {analysis.strong_player}. "Chosen" counts the decisions in which the action is legal, '
        f"without {ignored}. {_INTERVAL_NOTE} The analysis took {analysis.seconds:.1f} s.",
        style="aside",
    )
    return summary


def summarize_variants(variants: Mapping[str, GameAnalysis]) -> Summary:
    summary, analyses = Summary(), list(variants.values())
    for label, analysis in variants.items():
        summary.add_text(label, style="headline")
        summary.add_text(*analysis.conclusions)
        summary.add_text(*analysis.notes, style="warning")
    seat_count, labels = max(len(analysis.seats) for analysis in analyses), list(variants)
    for name, plays in ("strong", [each.strong for each in analyses]), ("random", [each.random for each in analyses]):
        rows = [["seat advantage", *map(_format_advantage, plays)]] if seat_count > 1 else []
        for seat in range(seat_count):
            results = [play.seats[seat] if seat < len(play.seats) else None for play in plays]
            rows.append([f"seat {seat + 1} wins", *(format_rate(each.win_rate if each else None) for each in results)])
            if not all(play.is_win_or_lose for play in plays):
                cells = (format_value(each.mean_return) if each else "" for each in results)
                rows.append([f"seat {seat + 1} return" if seat_count > 1 else "return", *cells])
        rows += _create_game_rows(plays, analyses[0].step_name)
        if name == "strong":
            rows.append(
                ["wins against random", *(format_rate(each.ladder[-1].against_random.win_rate) for each in analyses)]
            )
        summary.add_table([f"{name} play", *labels], [row for row in rows if any(row[1:])], max_rows=len(rows))
    players = [f"Strong player for {label}: {analysis.strong_player}." for label, analysis in variants.items()]
    summary.add_text(*players, _INTERVAL_NOTE, style="aside")
    return summary


def _format_advantage(play: PlayResult) -> str:
    if not play.balanced:
        return "yes"
    return "none" if play.seats[0].mean_return.exact else "none shown"


def _add_columns(summary: Summary, columns: Sequence[tuple[str, list[str]]], text_columns: int = 1) -> None:
    """Add a table of the columns that are not empty."""
    header, cells = zip(*(column for column in columns if any(column[1])), strict=True)
    summary.add_table(list(header), list(zip(*cells, strict=True)), text_columns, len(cells[0]))


def _create_game_rows(plays: Sequence[PlayResult], step_name: str) -> list[list[str]]:
    formatters: dict[str, Callable[[PlayResult], str]] = {
        "draws": lambda play: format_rate(play.draw_rate),
        "cut off by a limit": lambda play: format_rate(play.truncated_rate),
        "never end": lambda play: format_rate(play.unfinished_rate),
        f"{step_name}s, mean": lambda play: format_value(play.mean_length),
        f"{step_name}s, 5th percentile": lambda play: format_quantile(play.short_length),
        f"{step_name}s, median": lambda play: format_quantile(play.median_length),
        f"{step_name}s, 95th percentile": lambda play: format_quantile(play.long_length),
        "real choices": lambda play: format_value(play.mean_choices),
        "games played": lambda play: f"{play.games:,}",
    }
    if not any(play.truncated_rate.mean for play in plays):
        del formatters["cut off by a limit"]
    rows = [[name, *map(format_cell, plays)] for name, format_cell in formatters.items()]
    return [row for row in rows if any(row[1:])]


def _add_ladder(summary: Summary, analysis: GameAnalysis) -> None:
    """Show wins if they determine the return, with losses if there are draws. Otherwise show returns."""
    rows: list[tuple[str, MatchResult | None, MatchResult | None]] = [
        (level.player, level.against_random, level.against_previous) for level in analysis.ladder
    ]
    if analysis.search_player:
        rows.append((analysis.search_player, None, analysis.search_match))
    formatters: dict[str, Callable[[MatchResult], str]] = {"return": lambda match: format_value(match.mean_return)}
    if analysis.random.is_win_or_lose:
        formatters = {"wins": lambda match: format_rate(match.win_rate)}
        if any(play.draw_rate and play.draw_rate.mean for play in (analysis.strong, analysis.random)):
            formatters["losses"] = lambda match: format_rate(match.loss_rate)
    names, *match_columns = zip(*rows, strict=True)
    columns = [("player", list(names))]
    for opponent, matches in zip(("random", "row above"), match_columns, strict=True):
        for measure, format_cell in formatters.items():
            header = f"{measure} vs\n{opponent}" if len(analysis.seats) > 1 else measure
            columns.append((header, [format_cell(match) if match else "" for match in matches]))
    _add_columns(summary, columns)


def _add_actions(summary: Summary, actions: list[ActionResult], max_count: int) -> None:
    shown = _select_actions(actions, max_count)
    columns = [
        ("action", [action.name for action in shown]),
        ("finding", [f"{action.verdict or ''}{' (exact)' if action.verdict_exact else ''}" for action in shown]),
        ("legal,\nstrong", [format_rate(action.legal_rate) for action in shown]),
        ("chosen,\nstrong", [format_rate(action.chosen_rate) for action in shown]),
        ("chosen,\nrandom", [format_rate(action.random_chosen_rate) for action in shown]),
    ]
    _add_columns(summary, columns, 2 if any(action.verdict for action in shown) else 1)
    if len(shown) < len(actions):
        summary.add_text(
            f"These are the {len(shown)} of {len(actions):,} actions in which strong and random play differ most. "
            "--json lists all.",
            style="aside",
        )


def _select_actions(actions: list[ActionResult], max_count: int) -> list[ActionResult]:
    """Keep those with a verdict, and then those in which strong play differs most from random play."""

    def get_priority(action: ActionResult) -> tuple[bool, float]:
        strong, random = action.chosen_rate, action.random_chosen_rate
        return action.verdict is not None, abs(strong.mean - random.mean) - strong.margin if strong and random else -1

    return sorted(sorted(actions, key=get_priority, reverse=True)[:max_count], key=lambda action: action.action)


def create_figures(analysis: GameAnalysis) -> Iterator[Figure]:
    from rachel.reports import plots

    plays = {"strong play": analysis.strong, "random play": analysis.random}
    yield from _plot_plays(plays, analysis.step_name)
    matches = [level.against_random for level in analysis.ladder]
    shows_wins = analysis.random.is_win_or_lose
    points = [_to_point(match.win_rate, 100) if shows_wins else _to_point(match.mean_return) for match in matches]
    label = "% of games won against random play" if shows_wins else "return"
    yield plots.plot_intervals("Skill against luck", label, [level.player for level in analysis.ladder], {"": points})
    actions = _select_actions(analysis.actions, 20)
    series = {
        "strong play": [_to_point(action.chosen_rate, 100) for action in actions],
        "random play": [_to_point(action.random_chosen_rate, 100) for action in actions],
    }
    suffix = (
        f"\n(the {len(actions)} of {len(analysis.actions):,} that differ most)" if actions != analysis.actions else ""
    )
    yield plots.plot_intervals(f"Actions{suffix}", "% chosen when legal", [action.name for action in actions], series)


def create_variant_figures(variants: Mapping[str, GameAnalysis]) -> Iterator[Figure]:
    step_name = next(iter(variants.values())).step_name
    yield from _plot_plays({label: each.strong for label, each in variants.items()}, step_name, ", strong play")
    yield from _plot_plays({label: each.random for label, each in variants.items()}, step_name, ", random play")


def _plot_plays(plays: Mapping[str, PlayResult], step_name: str, suffix: str = "") -> Iterator[Figure]:
    """Plot each seat's difference from the mean of all seats, which is comparable whatever the rate of draws."""
    from rachel.reports import plots

    seat_count, shows_wins = (
        max(len(play.seats) for play in plays.values()),
        all(play.is_win_or_lose for play in plays.values()),
    )
    series = {}
    for label, play in plays.items():
        points = [_to_point(seat.win_rate, 100) if shows_wins else _to_point(seat.mean_return) for seat in play.seats]
        fair_value = sum(point[0] for point in points) / len(points) if seat_count > 1 else 0
        series[label] = [[value - fair_value for value in point] for point in points]
        series[label] += [_to_point(None)] * (seat_count - len(points))
    seats = [f"seat {index + 1}" for index in range(seat_count)]
    if seat_count > 1:
        label = "win rate minus the fair rate, in points" if shows_wins else "return minus the fair return"
        yield plots.plot_intervals(f"Seat advantage{suffix}", label, seats, series, ("fair", 0))
    else:
        yield plots.plot_intervals(f"Return{suffix}", "return", [""], series)
    lengths = {label: play.length_counts for label, play in plays.items()}
    yield plots.plot_distributions(f"Game length{suffix}", f"{step_name}s", lengths)


def _to_point(value: Measurement | None, scale: float = 1) -> list[float]:
    return [scale * bound for bound in value[:3]] if value else [float("nan")] * 3
