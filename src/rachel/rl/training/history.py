"""The learning curve, and the progress report that a callback receives."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rachel.core.jit import Array
from rachel.core.serialization.model_file import validate_array
from rachel.rl.training.interfaces import Trainable

_MAX_POINTS = 1000


@dataclass(frozen=True)
class Progress:
    """A callback's argument. The averages are over training episodes, and are NaN until the first one ends."""

    agent: Trainable
    steps: int  # over all runs of the agent
    seconds: float  # in this run
    fraction: float  # of the budget, or of the current round if the budget is automatic
    stage: str  # "", "easier game N" or "round N"
    episodes: int
    running_return: float  # exponential moving average with rate 0.01
    running_length: float


type Callback = Callable[[Progress], bool | None]


class History:
    """Up to 1,000 rows of [steps, *EpisodeStatistics.totals]. Totals are cumulative, so thinning loses no episode."""

    def __init__(self, rows: Array | None = None) -> None:
        rows = np.zeros((0, 7)) if rows is None else validate_array(rows, "history", (None, 7), np.float64)
        counts = rows[:, [0, 1, 3, 6]]
        if not ((counts >= 0) & (counts < 2.0**63)).all():
            raise ValueError("the history has a count that is negative, too large or NaN")
        self.rows: list[list[float]] = rows.tolist()

    def add(self, steps: int, totals: Array) -> None:
        is_duplicate = self.rows and self.rows[-1][0] == steps
        if is_duplicate or (len(self.rows) > 1 and self.rows[-1][0] - self.rows[-2][0] < steps / _MAX_POINTS):
            self.rows.pop()
        self.rows.append([steps, *totals.tolist()])
        if len(self.rows) > _MAX_POINTS:
            self.rows = self.rows[::-2][::-1]

    def get_totals(self) -> list[float]:
        return self.rows[-1][1:] if self.rows else [0.0] * 6

    def to_array(self) -> Array:
        return np.array(self.rows, np.float64).reshape(-1, 7)

    def to_points(self) -> list[dict[str, float]]:
        """`mean_return`, `mean_length` and `reward_per_step` cover the steps since the previous point."""
        return [_create_point(previous, row) for previous, row in pairwise([[0.0] * 7, *self.rows])]


def _create_point(previous: list[float], row: list[float]) -> dict[str, float]:
    steps, episodes, returns, lengths, rewards = (row[i] - previous[i] for i in range(5))
    return {
        "steps": int(row[0]),
        "episodes": int(row[1]),
        "mean_return": returns / episodes if episodes else np.nan,
        "mean_length": lengths / episodes if episodes else np.nan,
        "reward_per_step": rewards / steps if steps else np.nan,
        "running_return": row[5] if row[1] else np.nan,
        "running_length": row[6] if row[1] else np.nan,
    }
