"""Built-in functions, and those of `math` and `itertools`. Iterators are evaluated at once, as lists."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rachel.rl.compiler.operations.primitives import (
    add_compensation,
    apply_key,
    as_counter,
    as_deque,
    as_frozen_set,
    as_set,
    choose_by_length,
    get_default,
    get_pairs,
    get_rounding_error,
)
from rachel.rl.compiler.operations.sequences import iterate_unordered
from rachel.rl.compiler.prelude import replaces
from rachel.rl.compiler.prelude.containers import build_dict


@replaces(deque)
def create_deque(iterable: Iterable[Any] = (), maxlen: int | None = None) -> deque[Any]:
    items = list(iterable)
    if maxlen is None:
        return as_deque(items, -1)
    assert maxlen >= 0
    return as_deque(items[max(len(items) - maxlen, 0) :], maxlen)


@replaces(frozenset)
def create_frozen_set(iterable: Iterable[Any] = ()) -> frozenset[Any]:
    return as_frozen_set(set(iterable))


@replaces(set)
def create_set(iterable: Iterable[Any] = ()) -> set[Any]:
    items = []
    for item in iterate_unordered(iterable):
        if item not in items:
            items.append(item)
    return as_set(items)


@replaces(dict)
def create_dict_from(pairs: Iterable[Any] = ()) -> dict[Any, Any]:
    items = get_pairs(pairs)
    return build_dict([key for key, _ in items], [value for _, value in items])


@replaces(Counter)
def count_items(iterable: Iterable[Any] = ()) -> Counter[Any]:
    counts = as_counter(list(iterable)[:0], [0][:0])
    for item in iterable:
        counts[item] += 1
    return counts


@replaces(sorted)
def sort_items(iterable: Iterable[Any], *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterate_unordered(iterable, key))
    items.sort(key=key, reverse=reverse)
    return items


@replaces(min)
def find_minimum(*arguments: Any, key: Any = None, default: Any = ...) -> object:
    items = iterate_unordered(choose_by_length(arguments), key)
    if not len(items):
        return get_default(default)
    best = items[0]
    for item in items:
        if apply_key(key, item) < apply_key(key, best):
            best = item
    return best


@replaces(max)
def find_maximum(*arguments: Any, key: Any = None, default: Any = ...) -> object:
    items = iterate_unordered(choose_by_length(arguments), key)
    if not len(items):
        return get_default(default)
    best = items[0]
    for item in items:
        if apply_key(key, item) > apply_key(key, best):
            best = item
    return best


@replaces(sum)
def add_items(iterable: Iterable[Any], start: Any = 0) -> object:
    """CPython adds floats with Neumaier's compensation."""
    total, compensation = start, 0.0
    for item in iterable:
        result = total + item
        compensation += get_rounding_error(total, item, result)
        total = result
    return add_compensation(total, compensation)


@replaces(any)
def is_any_true(iterable: Iterable[Any]) -> bool:
    return any(item for item in iterate_unordered(iterable))


@replaces(all)
def are_all_true(iterable: Iterable[Any]) -> bool:
    return all(item for item in iterate_unordered(iterable))


@replaces(divmod)
def divide_with_remainder(dividend: float, divisor: float) -> tuple[float, float]:
    return dividend // divisor, dividend % divisor


@replaces(pow)
def raise_to_power(base: float, exponent: float) -> float:
    return base**exponent


@replaces(math.pow)
def raise_float_to_power(base: float, exponent: float) -> float:
    return float(base) ** exponent


@replaces(math.prod)
def multiply_items(iterable: Iterable[float], *, start: float = 1) -> float:
    for item in iterable:
        start = start * item
    return start


@replaces(math.gcd)
def compute_gcd(first: int, second: int) -> int:
    while second:
        first, second = second, first % second
    return abs(int(first))


@replaces(map)
def map_items(function: Callable[[Any], Any], iterable: Iterable[Any]) -> list[Any]:
    return [function(item) for item in iterable]


@replaces(filter)
def filter_items(function: Callable[[Any], Any] | None, iterable: Iterable[Any]) -> list[Any]:
    return [item for item in iterable if apply_key(function, item)]


def transpose_rows(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Return `zip(*rows)`."""
    return [tuple(row[index] for row in rows) for index in range(min((len(row) for row in rows), default=0))]


@replaces(itertools.chain)
def chain_items(*iterables: Iterable[Any]) -> list[Any]:
    return [item for iterable in iterables for item in iterable]


@replaces(itertools.pairwise)
def pair_items(iterable: Iterable[Any]) -> list[Any]:
    items = list(iterable)
    return list(zip(items, items[1:]))  # noqa: B905, RUF007


@replaces(itertools.product)
def multiply_iterables(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    return [(left, right) for left in first for right in second]


@replaces(itertools.combinations)
def list_combinations(iterable: Iterable[Any], r: int) -> list[Any]:
    items, selections = list(iterable), [[-1]]
    assert r >= 0
    for _ in range(r):
        selections = [[*each, index] for each in selections for index in range(each[-1] + 1, len(items))]
    return [tuple(items[index] for index in each[1:]) for each in selections]
