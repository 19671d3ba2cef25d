"""What `rachel.analyze_game` returns. Intervals are 95%."""

from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum
from typing import Any

from rachel.rl.analysis.statistics import Measurement


@dataclass(frozen=True)
class SeatResult:
    win_rate: Measurement | None  # None for one player
    mean_return: Measurement
    advantage: int  # 1 if its return is shown to exceed the mean of all seats, -1 if it is below, and otherwise 0


@dataclass(frozen=True)
class PlayResult:
    """Games in which one kind of player takes every seat."""

    games: int
    seats: list[SeatResult]
    draw_rate: Measurement | None
    truncated_rate: Measurement  # reached the game's own `max_steps` or `cut_off`
    unfinished_rate: Measurement  # still in progress after `GameAnalysis.max_steps`
    mean_length: Measurement
    median_length: Measurement
    short_length: Measurement  # the 5th percentile
    long_length: Measurement  # the 95th percentile
    mean_choices: Measurement  # the steps with several legal actions
    length_counts: list[tuple[int, int]] = field(repr=False)  # (length, games)
    is_win_or_lose: bool = field(repr=False)  # whether a seat's return depends only on whether it wins, draws or loses

    @property
    def balanced(self) -> bool:
        return not any(seat.advantage for seat in self.seats)


@dataclass(frozen=True)
class MatchResult:
    """A player takes each seat in turn, and copies of its opponent take the others."""

    opponent: str
    games: int
    win_rate: Measurement | None
    loss_rate: Measurement | None
    mean_return: Measurement
    is_stronger: bool  # its return is shown to exceed that of the opponent in the same seats


@dataclass(frozen=True)
class LadderLevel:
    player: str
    against_random: MatchResult
    against_previous: MatchResult | None  # the level below. None for random play, and for one player


class ActionVerdict(StrEnum):
    NEVER_LEGAL = "never legal"
    NEVER_WORTH_PLAYING = "never worth playing"
    NEARLY_ALWAYS_BEST = "nearly always best"


@dataclass(frozen=True)
class ActionResult:
    """A `chosen_rate` counts the decisions in which the action is legal and not forced. It is None without any."""

    action: int
    name: str
    legal_rate: Measurement  # of the steps of strong play
    chosen_rate: Measurement | None
    random_legal_rate: Measurement
    random_chosen_rate: Measurement | None
    verdict: ActionVerdict | None = None
    verdict_exact: bool = False  # whether it covers every reachable state


@dataclass(frozen=True)
class GameAnalysis:
    """`seats` and `balanced` describe strong play. Printing it gives the conclusions."""

    env: str
    method: str  # of the strong player: exact, cfr, search, trained or agent
    strong_player: str  # a description
    strong: PlayResult
    random: PlayResult
    ladder: list[LadderLevel]  # from random play to strong play
    search_player: str | None  # a search that was matched against trained agents, as a check of their strength
    search_match: MatchResult | None
    actions: list[ActionResult]
    max_steps: int
    step_name: str
    seconds: float
    conclusions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # limits of this analysis, and the game's own warnings

    @property
    def seats(self) -> list[SeatResult]:
        return self.strong.seats

    @property
    def balanced(self) -> bool:
        """False if a seat is shown to have an advantage or a disadvantage."""
        return self.strong.balanced

    def as_dict(self) -> dict[str, Any]:
        """A measurement NAME becomes the keys NAME, NAME_interval and NAME_exact."""
        result = _to_json_value(self)
        result["random"]["balanced"] = self.random.balanced
        return {"env": self.env, "balanced": self.balanced, "seats": result["strong"]["seats"]} | result

    def __repr__(self) -> str:
        return "\n".join(self.conclusions + self.notes)


def _to_json_value(value: object) -> Any:
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    if not is_dataclass(value):
        return value
    result: dict[str, object] = {}
    for name in (each.name for each in fields(value)):
        if isinstance(item := getattr(value, name), Measurement):
            result |= {name: item.mean, f"{name}_interval": [item.low, item.high], f"{name}_exact": item.exact}
        else:
            result[name] = _to_json_value(item)
    return result
