"""Random play in plain Python that estimates the size of a game's tree, and searches for hidden state."""

import math
import random
from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from rachel.errors import UnsolvableError
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.observations import flatten_numbers
from rachel.rl.compiler.runner import to_hashable

MAX_DEPTH = 1000  # steps in one episode
_PAIRED_STEP_BUDGET = 1200
_ROLLOUT_STEP_BUDGET = 4000
_ROLLOUTS_PER_PAIR = 3


class _ProbeChance(Chance):
    """Gives each outcome of a draw the same probability, and counts the outcomes.

    Two instances with one seed make the same draws, except for the draw with the index `altered_draw`.
    """

    def __init__(self, seed: int, altered_draw: int = -1) -> None:
        super().__init__(seed)
        self.generator, self.altered_draw = random.Random(seed), altered_draw
        self.draw_count, self.outcome_count = 0, 1.0

    def _draw_fraction(self, outcome_count: float) -> float:
        fraction, is_altered = self.generator.random(), self.draw_count == self.altered_draw
        self.draw_count, self.outcome_count = self.draw_count + 1, self.outcome_count * outcome_count
        return (fraction + 0.5) % 1 if is_altered else fraction

    def integer(self, limit: int) -> int:
        super().integer(limit)  # validates it
        return int(self._draw_fraction(limit) * limit)

    def choice(self, weights: Sequence[float]) -> int:
        indices = [index for index, weight in enumerate(weights) if weight > 0]
        return indices[int(self._draw_fraction(len(indices)) * len(indices))]

    def _select_index[Item](self, items: Sequence[Item], count: int) -> int:
        distinct_count = len({to_hashable(items[index]) for index in range(count)})
        return int(self._draw_fraction(distinct_count) * count)

    def poisson(self, mean: float) -> int:
        return int(self._draw_fraction(2 * mean + 12) * (2 * mean + 1))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self._draw_fraction(math.inf)

    def normal(self, mean: float = 0.0, deviation: float = 1.0) -> float:
        return self.uniform(mean - 2 * deviation, mean + 2 * deviation)


def _get_legal_actions(game: Game, state: Any) -> list[int]:
    return [action for action in range(game.actions) if game.legal(state, action)]


def estimate_node_count(game: Game, episodes: int, limit: float) -> float:
    """Knuth's (1975) estimate: the mean over random episodes of Σ_step Π (branching factors up to that step).

    It returns as soon as the estimate is certain to exceed `limit`, and raises UnsolvableError if it finds a cycle.
    """
    generator, total = random.Random(0), 0.0
    for episode in range(episodes):
        chance = _ProbeChance(episode)
        state, visited = deepcopy(game.start(chance)), set[Hashable]()
        for step in range(min(game.max_steps or MAX_DEPTH, MAX_DEPTH)):
            visited.add(to_hashable(state) if game.max_steps is None else step)
            if len(visited) <= step:
                name = type(game._definition).__name__
                raise UnsolvableError(f"{name} can repeat a state, so its game tree is infinite. Set max_steps.")
            actions = _get_legal_actions(game, state)
            total += chance.outcome_count / episodes
            if total > limit:
                return total
            chance.outcome_count *= len(actions)
            state, _, terminated = game.move(state, generator.choice(actions), chance)
            if terminated or game.cut_off(state):
                break
        total += chance.outcome_count / episodes
    return total


class AliasedStates(NamedTuple):
    """Evidence of two states in which the acting player has the same observation."""

    player: int
    is_relevant: bool  # whether equal actions and draws then led to different rewards, turns or legal actions


class AliasSearch:
    """Plays pairs of episodes that differ in one action or one draw, and compares their observations.

    Independent episodes would not do: in a large game they almost never have an observation in common.
    """

    def __init__(self, game: Game) -> None:
        self.game, self.generator = game, random.Random(0)
        self.steps = self.rollout_steps = 0
        self.result: AliasedStates | None = None
        self.states_by_view: dict[Hashable, Any] = {}

    def find_aliased_states(self) -> AliasedStates | None:
        game, generator = self.game, self.generator
        while not self._is_finished():
            seed = generator.getrandbits(60)
            chance = _ProbeChance(seed)
            state = deepcopy(game.start(chance))
            if chance.draw_count:
                altered = _ProbeChance(seed, generator.randrange(chance.draw_count))
                self._compare_views(deepcopy(state), deepcopy(game.start(altered)))
            for step in range(game.max_steps or MAX_DEPTH):
                self._record_view(state)
                actions = _get_legal_actions(game, state)
                if generator.random() < max(0.15, 1 / (step + 2)):
                    self._branch(state, actions)
                state, _, terminated = game.move(state, generator.choice(actions), chance)
                self.steps += 1
                if terminated or game.cut_off(state) or self._is_finished():
                    break
        return self.result

    def _is_finished(self) -> bool:
        return self.steps >= _PAIRED_STEP_BUDGET or bool(self.result and self.result.is_relevant)

    def _get_view(self, state: Any) -> Hashable:
        player = self.game.turn(state)
        return player, to_hashable(self.game._observe_as(state, player))

    def _record_view(self, state: Any) -> None:
        """Compare `state` with the first one that had its observation, which may be from another episode."""
        if (view := self._get_view(state)) not in self.states_by_view:
            self.states_by_view[view] = deepcopy(state)
        elif to_hashable(state) != to_hashable(self.states_by_view[view]):
            self._test_relevance(state, self.states_by_view[view])

    def _branch(self, state: Any, actions: list[int]) -> None:
        seed, action = self.generator.getrandbits(60), self.generator.choice(actions)
        chance, other_actions = _ProbeChance(seed), [each for each in actions if each != action]
        first, _, first_terminated = self.game.move(deepcopy(state), action, chance)
        if chance.draw_count and (not other_actions or self.generator.random() < 0.5):
            chance = _ProbeChance(seed, self.generator.randrange(chance.draw_count))
        else:
            chance, action = _ProbeChance(seed), self.generator.choice(other_actions or actions)
        second, _, second_terminated = self.game.move(deepcopy(state), action, chance)
        if not first_terminated and not second_terminated:
            self._compare_views(first, second)

    def _compare_views(self, first: Any, second: Any) -> None:
        """Play both states alike until each player has had a turn, and record a difference that one cannot see."""
        game, players = self.game, set[int]()
        for _ in range(4 * game.players):
            self.steps += 1
            if to_hashable(first) == to_hashable(second):
                return
            if self._get_view(first) == self._get_view(second):
                self.result = self.result or AliasedStates(game.turn(first), False)
                return self._test_relevance(first, second)
            players.add(game.turn(first))
            actions = [action for action in _get_legal_actions(game, first) if game.legal(second, action)]
            if len(players) == game.players or not actions:
                return
            action, seed = self.generator.choice(actions), self.generator.getrandbits(60)
            first, _, first_terminated = game.move(first, action, Chance(seed))
            second, _, second_terminated = game.move(second, action, Chance(seed))
            if first_terminated or second_terminated:
                return

    def _test_relevance(self, first: Any, second: Any) -> None:
        for _ in range(_ROLLOUTS_PER_PAIR):
            if self.rollout_steps < _ROLLOUT_STEP_BUDGET and self._do_rollouts_differ(first, second):
                self.result = AliasedStates(self.game.turn(first), True)
                return

    def _do_rollouts_differ(self, *initial_states: Any) -> bool:
        game, states, seed = self.game, [*map(deepcopy, initial_states)], self.generator.getrandbits(60)
        chances = Chance(seed), Chance(seed)
        for _ in range(game.max_steps or MAX_DEPTH):
            self.rollout_steps += 1
            first, second = ((game.turn(state), _get_legal_actions(game, state)) for state in states)
            if first != second:
                return True
            action, results = self.generator.choice(first[1]), []
            for index, chance in enumerate(chances):
                states[index], rewards, terminated = game.move(states[index], action, chance)
                results.append((flatten_numbers(rewards), bool(terminated)))
            if results[0] != results[1]:
                return True
            if terminated or any(map(game.cut_off, states)):
                break
        return False
