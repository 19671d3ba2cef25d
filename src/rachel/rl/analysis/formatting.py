"""Measurements as text. Each shows its interval, or says that it is exact."""

import math

from rachel.core.statistics import Estimate
from rachel.rl.analysis.statistics import Measurement

_ORDINALS = "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"


def format_rate(rate: Measurement | None) -> str:
    if rate is None:
        return ""
    if rate.exact:
        return f"{format_percent(rate)} exact"
    if rate.mean in (0, 1):
        digits = _count_decimals(100 * rate.margin, 3)
        bound = math.ceil(100 * rate.margin * 10**digits) / 10**digits
        return f"< {bound:.{digits}f}%" if rate.mean == 0 else f"> {100 - bound:.{digits}f}%"
    digits = _count_decimals(100 * rate.margin, 3)
    return f"{rate.mean:.{digits}%} ± {max(100 * rate.margin, 10**-digits):.{digits}f}"


def format_percent(rate: Measurement) -> str:
    """Return the rate without its interval, to the precision that the interval supports."""
    if rate.exact:
        return f"{100 * rate.mean:.4g}%"
    distance = min(rate.mean, 1 - rate.mean)  # a rate near 0 or 1 must not be rounded to it
    digits = max(_count_decimals(100 * rate.margin, 1) if rate.margin < 0.01 else 0, _count_decimals(100 * distance, 4))
    return f"{rate.mean:.{digits if distance else 0}%}"


def format_value(value: Measurement) -> str:
    if value.exact:
        return f"{value.mean:,.4g} exact" if abs(value.mean) < 1000 else f"{value.mean:,.0f} exact"
    text = str(Estimate(*value[:3]))
    return text if "±" in text else f"{text} ± {0 if math.isfinite(value.margin) else '∞'}"


def format_quantile(value: Measurement) -> str:
    return f"{value.mean:,.0f} ± {value.margin:,.0f}"


def format_seat(index: int) -> str:
    return f"the {_ORDINALS[index]} seat" if index < len(_ORDINALS) else f"seat {index + 1}"


def _count_decimals(value: float, maximum: int) -> int:
    """Return the decimals that show the first significant digit of `value`."""
    return min(max(-math.floor(math.log10(value)), 0), maximum) if value > 0 else 0
