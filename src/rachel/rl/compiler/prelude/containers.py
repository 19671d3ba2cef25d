"""Slices, comparisons and methods of lists, tuples, deques, sets and dicts."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rachel.rl.compiler.operations.primitives import (
    apply_key,
    as_deque,
    as_dict,
    as_set,
    get_max_length,
    get_missing_value,
)
from rachel.rl.compiler.operations.sequences import append_item, create_range, iterate_unordered, remove_items


def call_function(function: Callable[[Any], object], argument: object) -> object:
    return function(argument)


def create_stepped_range(start: int, stop: int, step: int) -> range:
    return create_range(start, step, max(-((start - stop) // step), 0))


def clamp_slice_bound(bound: int | None, default: int, length: int, lowest: int) -> int:
    if bound is None:
        return default
    return max(bound + length, lowest) if bound < 0 else min(bound, length + lowest)


def resolve_slice_bounds(start: int | None, stop: int | None, step: int | None, length: int) -> range:
    if step is None:
        return range(clamp_slice_bound(start, 0, length, 0), clamp_slice_bound(stop, length, length, 0))
    if step > 0:
        return range(clamp_slice_bound(start, 0, length, 0), clamp_slice_bound(stop, length, length, 0), step)
    return range(clamp_slice_bound(start, length - 1, length, -1), clamp_slice_bound(stop, -1, length, -1), step)


def is_in_range(numbers: range, number: int) -> bool:
    offset = number - numbers.start
    return offset % numbers.step == 0 and 0 <= offset // numbers.step < len(numbers)


def select_items[T](items: Sequence[T], indices: range) -> list[T]:
    return [items[index] for index in indices]


def set_slice[T](items: list[T], indices: range, source: Iterable[T]) -> None:
    values = list(source)
    if indices.step == 1:
        tail = items[indices.start + len(indices) :]
        remove_items(items, indices.start, len(items) - indices.start)
        extend_list(items, values)
        extend_list(items, tail)
    else:
        for index, value in zip(indices, values, strict=True):
            items[index] = value


def delete_items(items: list[Any], indices: range) -> None:
    for index in sorted(indices, reverse=True):
        remove_items(items, index, 1)


def find_index[T](items: Sequence[T], value: T) -> int:
    for index, item in enumerate(iterate_unordered(items)):
        if item == value:
            return index
    return -1


def get_index[T](items: Sequence[T], value: T) -> int:
    index = find_index(items, value)
    assert index >= 0
    return index


def contains_item[T](items: Sequence[T], value: T) -> bool:
    return find_index(items, value) >= 0


def find_difference[T](left: Sequence[T], right: Sequence[T]) -> int:
    """Return the first index at which both have an item and the items differ, or -1."""
    for index in range(min(len(left), len(right))):
        if left[index] != right[index]:
            return index
    return -1


def is_equal_at[T](left: Sequence[T], right: Sequence[T], index: int) -> bool:
    return index < 0 and len(left) == len(right)


def is_less_at[T](left: Sequence[T], right: Sequence[T], index: int) -> bool:
    return len(left) < len(right) if index < 0 else left[index] < right[index]


def is_not_greater_at[T](left: Sequence[T], right: Sequence[T], index: int) -> bool:
    return len(left) <= len(right) if index < 0 else left[index] <= right[index]


def is_greater_at[T](left: Sequence[T], right: Sequence[T], index: int) -> bool:
    return is_less_at(right, left, index)


def is_not_less_at[T](left: Sequence[T], right: Sequence[T], index: int) -> bool:
    return is_not_greater_at(right, left, index)


def concatenate_items[T](left: Sequence[T], right: Sequence[T]) -> list[T]:
    result = list(left)
    for item in right:
        result.append(item)
    return result


def repeat_items[T](items: Sequence[T], count: int) -> list[T]:
    return [item for _ in range(count) for item in items]


def extend_list[T](items: list[T], source: Iterable[T]) -> None:
    for item in list(source):
        append_item(items, item)


def extend_deque[T](items: deque[T], source: Iterable[T]) -> None:
    for item in list(source):
        DequeMethods.append(items, item)


class TupleMethods:
    index = get_index

    def count(self, value: object) -> int:
        total = 0
        for item in self:
            if item == value:
                total += 1
        return total


class ListMethods(TupleMethods):
    append, extend = append_item, extend_list

    def pop(self, index: int = -1) -> object:
        item = self[index]
        remove_items(self, int(index + len(self) if index < 0 else index), 1)
        return item

    def remove(self, value: object) -> None:
        remove_items(self, get_index(self, value), 1)

    def insert(self, index: int, value: object) -> None:
        position = clamp_slice_bound(index, 0, len(self), 0)
        self.append(value)
        for target in range(len(self) - 1, position, -1):
            self[target] = self[target - 1]
        self[position] = value

    def clear(self) -> None:
        remove_items(self, 0, len(self))

    def copy(self) -> list[Any]:
        return list(self)

    def reverse(self) -> None:
        for index in range(len(self) // 2):
            self[index], self[-1 - index] = self[-1 - index], self[index]

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        """A stable insertion sort, which is the fastest for the short lists of a game."""
        keys = [apply_key(key, item) for item in self]
        for end in range(1, len(self)):
            item, item_key, index = self[end], keys[end], end
            assert item_key == item_key  # the position of NaN depends on the algorithm
            while index > 0 and (keys[index - 1] < item_key if reverse else item_key < keys[index - 1]):
                self[index], keys[index] = self[index - 1], keys[index - 1]
                index -= 1
            self[index], keys[index] = item, item_key


class DequeMethods(TupleMethods):
    extend = extend_deque
    pop, remove, clear, reverse = ListMethods.pop, ListMethods.remove, ListMethods.clear, ListMethods.reverse

    def append(self, value: object) -> None:
        append_item(self, value)
        if 0 <= get_max_length(self) < len(self):
            remove_items(self, 0, 1)

    def appendleft(self, value: object) -> None:
        items = concatenate_items((value,), self)
        remove_items(self, 0, len(self))
        extend_list(self, items[: get_max_length(self)] if get_max_length(self) >= 0 else items)

    def popleft(self) -> object:
        return ListMethods.pop(self, 0)

    def rotate(self, count: int = 1) -> None:
        for _ in range(-count % len(self) if self else 0):
            append_item(self, ListMethods.pop(self, 0))

    def copy(self) -> deque[Any]:
        return as_deque(list(self), get_max_length(self))


def combine_sets(left: set[Any], right: set[Any], keeps_left: bool, keeps_both: bool, keeps_right: bool) -> list[Any]:
    """Return the items that are only in `left`, in both, or only in `right`, as the flags select."""
    items = [item for item in iterate_unordered(left) if (keeps_both if item in right else keeps_left)]
    return items + [item for item in iterate_unordered(right) if keeps_right and item not in left]


def is_subset(left: set[Any], right: set[Any]) -> bool:
    return all(item in right for item in iterate_unordered(left))


class SetMethods:
    remove, clear = ListMethods.remove, ListMethods.clear

    def add(self, value: object) -> None:
        if value not in self:
            append_item(self, value)

    def copy(self) -> set[Any]:
        return as_set(list(iterate_unordered(self)))

    def discard(self, value: object) -> None:
        if value in self:
            ListMethods.remove(self, value)


def get_dict_item(mapping: Any, key: object) -> object:
    index = find_index(mapping.keys, key)
    return get_missing_value(mapping) if index < 0 else mapping.values[index]


def set_dict_item(mapping: Any, key: object, value: object) -> None:
    index = find_index(mapping.keys, key)
    if index < 0:
        append_item(mapping.keys, key)
        append_item(mapping.values, value)
    else:
        mapping.values[index] = value


def build_dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    result = as_dict(keys[:0], values[:0])
    for key, value in zip(keys, values):  # noqa: B905
        set_dict_item(result, key, value)
    return result


def list_items(mapping: Any) -> list[Any]:
    return list(zip(mapping.keys, mapping.values))  # noqa: B905


class DictMethods:
    def get(self, key: object, default: object = None) -> object:
        index = find_index(self.keys, key)
        return default if index < 0 else self.values[index]

    def keys(self) -> Iterable[Any]:
        return self.keys

    def values(self) -> Iterable[Any]:
        return self.values

    items = list_items

    def setdefault(self, key: object, default: object = None) -> object:
        if key not in self:
            set_dict_item(self, key, default)
        return self[key]

    def pop(self, key: object) -> object:
        index = get_index(self.keys, key)
        remove_items(self.keys, index, 1)
        return self.values.pop(index)

    def copy(self) -> object:
        return copy.copy(self)

    def most_common(self, count: int | None = None) -> list[Any]:
        return sorted(self.items(), key=lambda pair: pair[1], reverse=True)[:count]


class IntegerMethods:
    bit_count = int.bit_count

    def bit_length(self) -> int:
        length = 0
        while abs(self) >> length:
            length += 1
        return length
