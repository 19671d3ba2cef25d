"""A table of action probabilities with one row for each view of a game."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from rachel.core.jit import Array
from rachel.core.serialization.model_file import validate_array
from rachel.errors import RachelError
from rachel.games.observations import format_observation
from rachel.rl.envs.policies import sample_actions
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.indexers import RowIndexer
from rachel.rl.game_tree.tree import GameTree, Views
from rachel.rl.kernels.hashing import index_rows
from rachel.rl.kernels.step_buffers import StepBuffers

ANY_PLAYER = -1
_SEAT_TOLERANCE = 1e-3  # seats whose probabilities differ by less are interchangeable


class MixedStrategy:
    """`format_observations` returns the text of each view's observation, or nothing if it consists of numbers."""

    def __init__(
        self, spaces: Spaces, views: Views, probabilities: Array, format_observations: Callable[[], list[str]]
    ) -> None:
        self.spaces, self.views, self.probabilities = spaces, views, probabilities
        self._format_observations = format_observations

    @classmethod
    def from_tree(cls, tree: GameTree, policy: Array) -> Self:
        probabilities, get_observation = np.zeros(tree.views.legal.shape), tree.get_observation
        probabilities[tree.views.legal] = policy
        count = len(probabilities) if tree.spaces.observation.has_custom_type else 0
        return cls(
            tree.spaces,
            tree.views,
            probabilities,
            lambda: [format_observation(get_observation(i)) for i in range(count)],
        )

    @cached_property
    def observation_texts(self) -> list[str]:
        return self._format_observations()

    def compute_probabilities(self, rows: Array, legal: Array | None, players: Array) -> Array:
        """Return probabilities (count, actions). A player may be ANY_PLAYER."""
        seats = np.arange(self.spaces.players)
        is_named = (players != ANY_PLAYER).all()
        candidates = [players] if is_named else [np.full(len(rows), seat) for seat in seats]
        indices = np.stack([self._find_views(rows, legal, each) for each in candidates])  # (candidates, count)
        if legal is not None and (is_missing := (indices < 0).all(axis=0)).any():  # the caller has its own mask
            indices[:, is_missing] = [self._find_views(rows[is_missing], None, each[is_missing]) for each in candidates]
        if (is_missing := (indices < 0).all(axis=0)).any():
            seat = f" for player {players[is_missing.argmax()]}" if is_named else ""
            raise RachelError(
                f"The observation {self._decode(rows[is_missing.argmax()])} does not occur in play{seat}."
            )
        probabilities = self.probabilities[indices[(indices >= 0).argmax(axis=0), np.arange(len(rows))]]
        differs = (indices >= 0) & (np.abs(self.probabilities[indices] - probabilities) > _SEAT_TOLERANCE).any(axis=2)
        if differs.any():
            observation = self._decode(rows[differs.any(axis=0).argmax()])
            raise RachelError(
                f"Several seats have the observation {observation}, and play it differently. Pass player."
            )
        if legal is None:
            return probabilities
        probabilities *= legal
        probabilities = np.where(probabilities.any(axis=1, keepdims=True), probabilities, legal)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def select_actions(self, buffers: StepBuffers, rng: np.random.Generator, masked: bool = True) -> Array:
        """Write a sampled action for each active env, and return those envs' probabilities."""
        active = buffers.active
        legal = buffers.legal[active] if masked else None
        probabilities = self.compute_probabilities(buffers.observations[active], legal, buffers.player[active])
        buffers.actions[active] = sample_actions(probabilities, rng)
        return probabilities

    def _decode(self, row: Array) -> object:
        return self.spaces.observation.decode(row)

    @cached_property
    def _masked_index(self) -> tuple[RowIndexer, Array]:
        return _create_index(_create_keys(*self.views))

    @cached_property
    def _unmasked_index(self) -> tuple[RowIndexer, Array]:
        return _create_index(_create_keys(self.views.players, self.views.observations))

    def _find_views(self, rows: Array, legal: Array | None, players: Array) -> Array:
        """Return each row's view, or -1."""
        indexer, views = self._unmasked_index if legal is None else self._masked_index
        keys = _create_keys(players, rows) if legal is None else _create_keys(players, rows, legal)
        indices = np.empty(len(rows), np.int32)
        index_rows(indexer.index, keys, indices, False)
        if (is_ambiguous := (indices >= 0) & (views[indices] < 0)).any():
            observation = self._decode(rows[is_ambiguous.argmax()])
            raise RachelError(f"The observation {observation} occurs with several masks. Pass the game's own as mask.")
        return np.where(indices >= 0, views[indices], -1)

    def to_state(self) -> dict[str, Array]:
        return {
            "players": self.views.players,
            "observations": self.views.observations,
            "legal": self.views.legal,
            "probabilities": self.probabilities,
            "observation_texts": np.frombuffer(json.dumps(self.observation_texts).encode(), np.uint8),
        }

    @classmethod
    def from_state(cls, spaces: Spaces, state: dict[str, Any]) -> Self:
        count = len(players := validate_array(state["players"], "players", (None,), np.int64))
        rows = validate_array(state["observations"], "observations", (count, spaces.observation.size), np.float32)
        legal = validate_array(state["legal"], "legal", (count, spaces.action.count), bool)
        probabilities = validate_array(state["probabilities"], "probabilities", legal.shape, np.float64)
        texts = json.loads(validate_array(state["observation_texts"], "observation_texts", (None,), np.uint8).tobytes())
        if not (count and probabilities.min() >= 0 and np.allclose(probabilities.sum(axis=1, where=legal), 1)):
            raise ValueError("a row of probabilities is not a distribution over the legal actions")
        if len(texts := [*map(str, texts)]) not in (0, count):
            raise ValueError("observation_texts has the wrong length")
        return cls(spaces, Views(players, rows, legal), probabilities, lambda: texts)


def _create_keys(*columns: Array) -> Array:
    keys = np.concatenate([columns[0][:, None], *columns[1:]], axis=1, dtype=np.float32, casting="unsafe")
    return np.add(keys, 0, order="C")  # turns -0 into 0


def _create_index(keys: Array) -> tuple[RowIndexer, Array]:
    """Return an index of the distinct keys, and each one's row in `keys`, or -1 if it has several."""
    indexer = RowIndexer(keys.shape[1], np.float32)
    indices = indexer.intern(keys)
    rows = np.empty(len(indexer), np.int64)
    rows[indices] = np.arange(len(keys))
    return indexer, np.where(np.bincount(indices) == 1, rows, -1)
