import math
from typing import NamedTuple

import numpy as np
import pytest

from rachel.core.jit import kernel


class Inner(NamedTuple):
    flag: bool
    values: np.ndarray


class Outer(NamedTuple):
    scale: float
    inner: Inner
    alias: np.ndarray


@kernel
def add_first(inner, target):
    for index in range(target.size):
        target[index] += inner.values[0] if inner.flag else 0


@kernel
def scale_and_add(outer):
    add_first(outer.inner, outer.alias)
    add_first(Inner(False, outer.alias), outer.alias)
    return outer.scale * outer.inner.values[-1]


@kernel
def clip(value, low, high):
    return min(max(value, low), high)


@pytest.fixture(autouse=True)
def disable_cache(monkeypatch):
    """A cache key covers only Rachel's own sources."""
    monkeypatch.setattr("rachel.core.jit.load_compiled", lambda key: None)


def test_fields_of_nested_tuples_may_alias():
    values, expected = np.arange(1.0, 40), np.arange(1.0, 40)
    result = scale_and_add.py_func(Outer(0.5, Inner(True, expected), expected))
    assert scale_and_add(Outer(0.5, Inner(True, values), values)) == result == 20.5
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("arguments", [(5, 0, 3), (-1, 0.5, 3), (math.nan, 0.0, 1.0), (0.5, math.nan, 1.0)])
def test_min_and_max_match_python(arguments):
    np.testing.assert_equal(clip(*arguments), clip.py_func(*arguments))
