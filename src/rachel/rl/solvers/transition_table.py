"""Building a sparse MDP from `P[state][action]`, a list of (probability, next state, reward, terminated)."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from gymnasium.spaces import Discrete

from rachel.errors import UnsolvableError
from rachel.rl.compiler.step_loop import ROOT
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.masks import MaskReader
from rachel.rl.kernels.hashing import create_row_index
from rachel.rl.kernels.state_graph import OutcomeArrays
from rachel.rl.solvers.state_graph import GraphBuilder, StateGraph

_MAX_STATES = 2_000_000  # the table is read as Python objects


def read_transition_table(env_factory: EnvFactory) -> StateGraph:
    env, spaces, name = env_factory.env.unwrapped, env_factory.spaces, env_factory.name
    unsupported = UnsolvableError(
        f"{name} cannot be solved: that takes a rachel.Game, or an env with Discrete spaces and a table of "
        "transitions, env.unwrapped.P."
    )
    space = spaces.observation.space
    if not (hasattr(env, "P") and isinstance(space, Discrete) and isinstance(spaces.action.space, Discrete)):
        raise unsupported
    if getattr(env, "fickle_passenger", False):  # too rare in random play for `_validate_table` to detect
        raise UnsolvableError(f"{name} does not follow its own table P, which omits the fickle passenger.")
    state_count, first_state = int(space.n), int(space.start)
    if state_count > _MAX_STATES:
        raise UnsolvableError(f"{name} is too large to solve: it has more than {_MAX_STATES:,} states.")
    try:
        rows = [
            (state, action, *outcome[:4])
            for state in range(state_count)
            for action, outcomes in _get_legal_outcomes(env_factory, state + first_state).items()
            for outcome in outcomes
            if outcome[0] > 0
        ]
        table = np.array(rows, float).reshape(len(rows), 6)
    except (TypeError, ValueError, LookupError) as error:  # an attribute named P may be something else
        raise unsupported from error
    initial_states = _validate_table(env_factory)
    root_rows: list[Sequence[float]]
    if (distribution := getattr(env, "initial_state_distrib", None)) is not None:
        root_rows = [
            (ROOT, 0, distribution[index], first_state + index, 0, 0) for index in np.flatnonzero(distribution).tolist()
        ]
    elif len(initial_states) == 1:
        root_rows = [(ROOT, 0, 1, initial_states.pop(), 0, 0)]
    else:
        raise UnsolvableError(f"{name} starts at random, so it needs the array initial_state_distrib.")
    states, actions, probabilities, next_states, rewards, terminated = np.concatenate([root_rows, table]).T.copy()
    terminated = terminated != 0
    next_states = next_states[~terminated].astype(np.int32) - first_state
    if len(np.unique(states)) <= state_count or not 0 <= next_states.min() <= next_states.max() < state_count:
        raise UnsolvableError(f"{name}'s table P has a state without actions, or a next state outside {space}.")
    builder, indices = GraphBuilder(name, 1), np.arange(state_count, dtype=np.int32)
    pairs = states.astype(np.int64), actions.astype(np.int64)
    builder.reserve(state_count, len(states))
    builder.add_outcomes(
        OutcomeArrays(*pairs, probabilities, rewards[:, None].copy(), terminated, next_states), len(states), 0
    )
    observations = create_row_index(1, np.float32, state_count, indices[:, None].astype(np.float32))
    return builder.build_graph(np.zeros(state_count), observations, indices)


def _get_legal_outcomes(env_factory: EnvFactory, state: int) -> dict[int, Sequence[Sequence[float]]]:
    """Return P's outcomes by action index. An action is illegal if P omits it or `action_mask(state)` is 0."""
    env, mask = env_factory.env.unwrapped, None
    with suppress(AttributeError, TypeError):  # an env's `action_mask` need not be a function of the state
        mask = env.action_mask(state)
    row = env.P[state]
    return {
        index: row[action]
        for index, action in enumerate(env_factory.spaces.action.table.tolist())
        if (mask is None or mask[index]) and (not isinstance(row, dict) or action in row) and len(row[action])
    }


def _validate_table(env_factory: EnvFactory) -> set[int]:
    """Check by random play that the env, with its wrappers and masks, follows P. Return the initial states seen."""
    env, spaces, rng, initial_states = env_factory.env, env_factory.spaces, np.random.default_rng(0), set()
    for episode in range(30):
        state, info = env.reset(seed=episode)
        initial_states.add(int(state))
        mask_reader = MaskReader(env, spaces, state)
        for draw in rng.random(40):
            if state not in spaces.observation.space or not (outcomes := _get_legal_outcomes(env_factory, state)):
                break  # the caller rejects such a table
            mask = mask_reader.read_mask(state, info)
            if mask is not None and not spaces.action.legal(mask, 1)[0, list(outcomes)].all():
                raise UnsolvableError(
                    f"{env_factory.name}'s mask forbids actions that its table P lists. Remove them from P, or give "
                    "the env a method action_mask(state)."
                )
            action = list(outcomes)[int(draw * len(outcomes))]
            state, reward, terminated, truncated, info = env.step(spaces.action.table[action].item())
            if not any(outcome[1] == state and np.isclose(outcome[2], reward, atol=0) for outcome in outcomes[action]):
                raise UnsolvableError(f"{env_factory.name} does not follow its own table P. A wrapper may change it.")
            if terminated or truncated:
                break
    return initial_states
