"""95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

_Z_95 = 1.959963984540054


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        margin = max(self.high - self.mean, self.mean - self.low)
        if not margin > 1e-9 * abs(self.mean) or not math.isfinite(margin):
            return f"{self.mean:,.6g}"
        digits = max(1 - math.floor(math.log10(margin)), 0)
        return f"{self.mean:,.{digits}f} ± {margin:,.{digits}f}"


def compute_mean_interval(values: Sequence[float] | NDArray[np.number]) -> Estimate:
    """Return Student's t interval for the mean of independent values. It is unbounded for a single value."""
    count, mean = len(values), float(np.mean(values))
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1)) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(mean, mean - margin, mean + margin)


def compute_wilson_interval(successes: float, count: int) -> Estimate:
    """Return the Wilson score interval for the proportion `successes / count`."""
    proportion, correction = successes / count, _Z_95**2 / count
    center = (proportion + correction / 2) / (1 + correction)
    margin = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    return Estimate(proportion, max(min(center - margin, proportion), 0.0), min(max(center + margin, proportion), 1.0))
