"""Whether a game has hidden information.

It has if a player to move can have one observation in two states that are not equivalent. States are equivalent
(bisimilar) if every sequence of actions gives the same distribution of turns, legal actions and rewards in both.
"""

from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rachel.core.jit import Array
from rachel.errors import UnsolvableError
from rachel.games.game import Game
from rachel.games.observations import ObservationMismatchError
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.game_tree.expansion import Expander
from rachel.rl.game_tree.indexers import RowIndexer, create_state_indexer
from rachel.rl.game_tree.probing import AliasSearch

_MAX_OUTCOMES_COMPILED, _MAX_OUTCOMES_PYTHON = 200_000, 5_000
_SIGNATURE_TOLERANCE = 1e-12


class Information(NamedTuple):
    is_hidden: bool
    reason: str  # a clause, such as "the players choose at once"
    is_doubtful: bool = False  # sampled play found unobserved state, but no effect of it

    def __str__(self) -> str:
        return f"{'hidden' if self.is_hidden else 'perfect'} information: {self.reason}"


_results: WeakKeyDictionary[EnvFactory, Information] = WeakKeyDictionary()


def has_hidden_information(env_factory: EnvFactory) -> bool:
    """Whether the game has several players and hidden information, so that good play may need a mixed strategy."""
    return env_factory.spaces.players > 1 and detect_information(env_factory).is_hidden


def detect_information(env_factory: EnvFactory) -> Information:
    """Work it out from the rules, for any number of players. An env without rules counts as not hidden."""
    if env_factory not in _results:
        _results[env_factory] = _detect_information(env_factory)
    return _results[env_factory]


def _detect_information(env_factory: EnvFactory) -> Information:
    game, runner = env_factory.game, env_factory.runner
    if game is None or runner is None:
        return Information(False, "the env does not expose its rules, so this is assumed")
    if game._definition is not game and game.perfect_information is False:
        return Information(True, "the players choose at once")
    if game.perfect_information is not None:
        is_perfect = bool(game.perfect_information)
        return Information(not is_perfect, f"it sets perfect_information = {is_perfect}")
    if getattr(game.observe, "__func__", None) is Game.observe:
        return Information(False, "the players observe the whole state")
    search = AliasSearch(game)
    with suppress(Exception):  # play reports an error in the rules, with a seed that reproduces it
        search.find_aliased_states()
    aliased = search.result
    player = aliased.player if aliased and aliased.is_relevant else None
    if player is None:
        try:
            player = runner.run_until_stable(lambda: _find_uninformed_player(runner))
        except UnsolvableError, ObservationMismatchError:
            if aliased is None:
                return Information(False, "in sampled play, the observation omits nothing that affects the game")
            reason = f"seat {aliased.player + 1} does not observe part of the state, which may affect the game"
            return Information(True, reason, is_doubtful=True)
    if player is None:
        return Information(False, "the observation omits nothing that affects the game")
    return Information(True, f"seat {player + 1} has the same observation in states that play out differently")


def _find_uninformed_player(runner: GameRunner) -> int | None:
    """Enumerate all states, and return a player who cannot distinguish two that are not equivalent."""
    expander, states = Expander(runner), create_state_indexer(runner)
    views, labels = RowIndexer(runner.observation_size + 1, np.float32), RowIndexer(runner.game.players + 2, np.float64)
    remaining_outcomes = _MAX_OUTCOMES_COMPILED if runner.compiled else _MAX_OUTCOMES_PYTHON
    start, view_indices, edges = -1, [], []
    while start < len(states):
        end = 0 if start < 0 else min(len(states), start + expander.capacity)
        for chunk in expander.expand(None if start < 0 else states[start:end]):
            if (remaining_outcomes := remaining_outcomes - len(chunk.states)) < 0:
                raise UnsolvableError(f"{runner.name} is too large to enumerate.")
            targets = np.full(len(chunk.states), -1)
            targets[~chunk.terminated] = states.intern(chunk.next_states)
            if start >= 0:
                rows = np.column_stack([expander.outcomes.player[chunk.states], chunk.actions, chunk.rewards + 0.0])
                edges.append((chunk.states + start, labels.intern(rows), targets, chunk.probabilities.copy()))
        count = end - max(start, 0)
        rows = np.column_stack([expander.outcomes.player[:count], expander.outcomes.observations[:count]])
        view_indices.append(views.intern(rows.astype(np.float32) + 0))
        start = end
    if len(views) == len(states):
        return None
    state_views = np.concatenate(view_indices)
    classes = _compute_equivalence_classes(*map(np.concatenate, zip(*edges, strict=True)))
    view_classes = np.zeros(len(views), np.int64)
    view_classes[state_views] = classes
    conflicts = state_views[view_classes[state_views] != classes]
    return int(views.index.keys[conflicts[0], 0]) if len(conflicts) else None


def _compute_equivalence_classes(sources: Array, labels: Array, targets: Array, probabilities: Array) -> Array:
    """Refine a partition of the states until it is stable. Each array has one value for each edge.

    A state's signature is the expectation of a random code of (label, class of the target). A target of -1 is the end.
    """
    state_count, rng = int(sources.max()) + 1, np.random.default_rng(0)
    classes, label_codes = np.zeros(state_count, np.int64), rng.random(labels.max() + 1)[labels]
    while True:
        class_codes = rng.random(classes.max() + 2)
        edge_codes = np.sin(100 * label_codes * class_codes[np.r_[classes, -1][targets]])
        signatures = np.bincount(sources, probabilities * edge_codes, state_count)
        order = np.lexsort((signatures, classes))
        is_boundary = (np.diff(signatures[order]) > _SIGNATURE_TOLERANCE) | (np.diff(classes[order]) > 0)
        if is_boundary.sum() == classes.max():
            return classes
        classes[order] = np.r_[0, is_boundary.cumsum()]
