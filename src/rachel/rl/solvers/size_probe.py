"""Showing quickly that an uncompiled game has too many states. Enumerating costs many moves for each state found."""

from contextlib import suppress
from copy import deepcopy

from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.rl.compiler.runner import to_hashable
from rachel.rl.solvers.timeout import check_deadline

_MAX_FAILURES = 6  # consecutive moves from one state that find no new state, before backtracking
_MAX_MOVES_PER_STATE, _SPARE_MOVES = 4, 200


def count_sampled_states(game: Game, limit: int) -> int:
    """Return a lower bound on the reachable states, by randomized depth-first search.

    It stops above `limit`, or once new states become rare.
    """
    chance, visited = Chance(0), set[object]()
    with suppress(Exception):  # enumeration reports an error in the rules, or the deadline
        stack, move_count, failure_count = [deepcopy(game.start(chance))], 0, 0
        action_count, first_action = int(game.action_space.n), 0
        while stack and len(visited) <= limit and move_count < _MAX_MOVES_PER_STATE * len(visited) + _SPARE_MOVES:
            check_deadline()
            first_action = first_action + 1 if failure_count else chance.integer(action_count)
            state = deepcopy(stack[-1])
            actions = ((first_action + offset) % action_count for offset in range(action_count))
            state, _, terminated = game.move(state, next(each for each in actions if game.legal(state, each)), chance)
            move_count, failure_count = move_count + 1, failure_count + 1
            if not terminated and (key := to_hashable(state)) not in visited:
                visited.add(key)
                stack.append(state)
                failure_count = 0
            elif failure_count >= _MAX_FAILURES and len(stack) > 1:
                stack.pop()
                failure_count = 0
    return len(visited)
