"""Validation of parameters, and construction of objects from named options."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any

from rachel.errors import RachelError


def get_option_names(factory: Callable[..., Any]) -> list[str]:
    named_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, option in inspect.signature(factory).parameters.items() if option.kind in named_kinds]


def get_options(instance: object) -> dict[str, Any]:
    """Return the options of an object that stores each constructor argument under the parameter's name."""
    return {name: getattr(instance, name) for name in get_option_names(type(instance))}


def construct_from_options[T](factory: Callable[..., T], options: Mapping[str, Any]) -> T:
    signature, valid_names = inspect.signature(factory), get_option_names(factory)
    accepts_kwargs = any(option.kind is option.VAR_KEYWORD for option in signature.parameters.values())
    for name in options:
        if name not in valid_names and not accepts_kwargs:
            raise RachelError(f"{factory.__name__} has no option {name!r}. {format_suggestion(name, valid_names)}")
    try:
        signature.bind(**options)
    except TypeError as error:
        raise RachelError(f"{factory.__name__}: {error}.") from None
    return factory(**options)


def format_suggestion(word: str, valid_names: Iterable[str]) -> str:
    """Return the end of an error message about the unknown name `word`: the closest valid name, or a list of them."""
    by_lower_case = {name.lower(): name for name in valid_names}
    if matches := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    names = list(by_lower_case.values())
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise RachelError(
            f"The package {module} is not installed. In Rachel's source directory, run: pip install '.[{extra}]'"
        ) from error


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise RachelError(f"Unknown {name} {value!r}. {format_suggestion(str(value), choices)}")


def validate_bool(name: str, value: object) -> None:
    if value not in (True, False):
        raise RachelError(f"{name} must be true or false, not {value!r}.")


def validate_int(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    """Require an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise RachelError(f"{name} must be an integer {limits}, not {value!r}.")


def validate_float(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, exclusive_minimum: bool = False
) -> None:
    """Require a finite number in [low, high], or in (low, high] with `exclusive_minimum`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not math.isfinite(number) or not low <= number <= high or (exclusive_minimum and number == low):
        limits = [f"{'above' if exclusive_minimum else 'at least'} {low:g}"] if low > -math.inf else []
        limits += [f"at most {high:g}"] if high < math.inf else []
        expected = f"a number that is {' and '.join(limits)}" if limits else "a finite number"
        raise RachelError(f"{name} must be {expected}, not {value!r}.")


def validate_optional_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    if value is not None:
        validate_int(name, value, low, high)


def validate_optional_float(
    name: str, value: object, low: float, high: float = math.inf, *, exclusive_minimum: bool = False
) -> None:
    if value is not None:
        validate_float(name, value, low, high, exclusive_minimum=exclusive_minimum)
