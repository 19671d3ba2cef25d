"""Parse the NAME=VALUE arguments of `--set`, `--param` and `--kind`."""

import ast
import re
from typing import Any

from rachel.errors import RachelError

_KEYWORDS = {"true": True, "false": False, "none": None}


def parse_value(text: str) -> Any:
    """Parse a number, true, false, none or a tuple such as 50,50. Return any other text unchanged."""
    if text.strip().lower() in _KEYWORDS:
        return _KEYWORDS[text.strip().lower()]
    try:
        value = ast.literal_eval(text.strip())
    except ValueError, SyntaxError:
        return text
    return text if value is Ellipsis else value


def parse_pairs(arguments: list[str] | None, option: str) -> dict[str, str]:
    pairs = {}
    for argument in arguments or []:
        name, separator, text = argument.rpartition("=") if option == "--kind" else argument.partition("=")
        if not separator or not name.strip():
            raise RachelError(f"{option} takes NAME=VALUE, not {argument!r}.")
        pairs[name.strip() if option == "--kind" else name.strip().replace("-", "_")] = text
    return pairs


def parse_settings(arguments: list[str] | None, option: str) -> dict[str, Any]:
    return {name: parse_value(text) for name, text in parse_pairs(arguments, option).items()}


def parse_alternatives(arguments: list[str] | None, option: str) -> dict[str, object]:
    """Parse a sweep's axes: comma-separated values, with tuples in brackets, or a range LOW..HIGH."""
    return {
        name: _parse_range(*match.groups())
        if (match := re.fullmatch(r"(-?\d[\d.e-]*?)\.\.(-?\d[\d.e-]*)", text))
        else [parse_value(part) for part in re.findall(r"(?:\([^)]*\)|\[[^\]]*\]|[^,])+", text)]
        for name, text in parse_pairs(arguments, option).items()
    }


def _parse_range(low_text: str, high_text: str) -> object:
    """Return a SciPy distribution: log-uniform for positive floats that span a factor of 10, and otherwise uniform."""
    from scipy import stats

    low, high = parse_value(low_text), parse_value(high_text)
    if isinstance(low, str) or isinstance(high, str) or not low < high:
        raise RachelError(f"{low_text}..{high_text} is not a range. Write it as LOW..HIGH.")
    if isinstance(low, int) and isinstance(high, int):
        return stats.randint(low, high + 1)
    return stats.loguniform(low, high) if 0 < 10 * low <= high else stats.uniform(low, high - low)
