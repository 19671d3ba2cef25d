"""Action names that reveal nothing that the acting player cannot observe.

`name_action` receives the whole state. So each part of the state is replaced in turn by that part of other states,
and a name is withheld if it changes while the player's observation does not.
"""

import dataclasses
import enum
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from itertools import islice
from typing import Any

import numpy as np

from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.sampling import iter_sample_states
from rachel.rl.compiler.runner import to_hashable

_SAMPLE_COUNT, _SAMPLE_STRIDE = 12, 7  # of initial states, and again of later states
_MAX_VARIANTS = 500  # for each sample
_MAX_DEPTH = 8


class _UnreadableState:
    """Any use of it raises TypeError or AttributeError. None would not do: it can be compared and formatted."""

    __eq__ = __hash__ = __bool__ = __repr__ = None  # type: ignore[assignment]


def sample_states(game: Game) -> list[Any]:
    states = islice(iter_sample_states(game), 0, _SAMPLE_COUNT * _SAMPLE_STRIDE, _SAMPLE_STRIDE)
    return [*map(deepcopy, states), *(deepcopy(game.start(Chance(seed))) for seed in range(_SAMPLE_COUNT))]


def get_observable_names(game: Game, state: Any, actions: Sequence[int], samples: Sequence[Any]) -> dict[int, str]:
    """Return the name of each of `actions`, or its default name if the game's own depends on hidden state."""
    player, names = game.turn(state), {action: str(game.name_action(state, action)) for action in actions}
    unverified = set(actions)
    for action in actions:
        with suppress(Exception):  # a name that needs no state cannot reveal it
            if game.name_action(_UnreadableState(), action) == names[action]:
                unverified.remove(action)
    observation = to_hashable(game._observe_as(state, player))
    for sample in samples:
        for variant in islice(_iter_variants(state, sample, _MAX_DEPTH), _MAX_VARIANTS if unverified else 0):
            with suppress(Exception):  # a variant need not be a valid state
                changed = {action for action in unverified if str(game.name_action(variant, action)) != names[action]}
                is_same_turn = changed and game.turn(variant) == player
                if is_same_turn and to_hashable(game._observe_as(variant, player)) == observation:
                    names |= {action: Game.name_action(game, None, action) for action in changed}
                    unverified -= changed
    return names


def _iter_variants(value: Any, sample: Any, depth: int) -> Iterator[Any]:
    """Yield `sample`, and then copies of `value` in which one part, at any depth, comes from `sample`."""
    yield sample
    sample_children = _get_children(sample) if depth else {}
    for key, child in _get_children(value).items() if sample_children else ():
        replacement = sample_children.get(key, next(iter(sample_children.values())))
        for variant in _iter_variants(child, replacement, depth - 1):
            try:
                parent = _replace_child(value, key, variant)
            except TypeError, ValueError, AttributeError:  # an immutable container, or a part of another shape
                continue
            yield parent


def _get_children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, enum.Enum | type) or (isinstance(value, str) and len(value) < 2):
        return {}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, str | list | tuple | deque | set | frozenset) or (
        isinstance(value, np.ndarray) and value.ndim
    ):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: getattr(value, name) for name in getattr(value, "__dict__", None) or getattr(value, "__slots__", ())}


def _replace_child(value: Any, key: Any, child: Any) -> Any:
    if isinstance(value, str):
        return value[:key] + child + value[key + 1 :]
    if isinstance(value, tuple | set | frozenset):
        items = [child if index == key else item for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    result = copy(value)
    if isinstance(value, Mapping | list | deque | np.ndarray):
        result[key] = child
    else:
        object.__setattr__(result, key, child)  # also for a frozen dataclass
    return result
