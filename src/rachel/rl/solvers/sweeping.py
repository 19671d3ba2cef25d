"""Ordering a sparse MDP's states, and sweeping over them in that order."""

import numpy as np

from rachel.core.jit import Array, bind
from rachel.rl.kernels import bellman
from rachel.rl.kernels.bellman import Components, SparseMDP, ValueEstimate
from rachel.rl.kernels.components import write_components
from rachel.rl.solvers.timeout import check_deadline

_TRANSITIONS_PER_CALL = 20_000_000  # keeps a kernel call short enough for Ctrl-C


def find_components(mdp: SparseMDP) -> Components:
    """Return the strongly connected components of the allowed pairs, in reverse topological order."""
    state_count = len(mdp.signs)
    states, offsets = np.empty(state_count, np.int32), np.zeros(state_count + 1, np.int32)
    components = Components(states, offsets, np.zeros(state_count, bool))
    count = write_components(mdp, components, np.zeros(state_count, np.int32), np.empty((state_count, 4), np.int32))
    for component in np.flatnonzero(np.diff(offsets[: count + 1]) > bellman.MAX_CACHED_STATES):
        members = states[offsets[component] : offsets[component + 1]]
        members[:] = np.sort(members)[::-1]
    return components._replace(offsets=offsets[: count + 1])


def create_single_component(state_count: int) -> Components:
    """Return a partition that is valid for any MDP, for sweeps that cost less than `find_components`."""
    states = np.arange(state_count - 1, -1, -1, dtype=np.int32)
    return Components(states, np.array([0, state_count], np.int32), np.ones(state_count, bool))


def create_estimate(values: Array, relative_error: float = 0.0, absolute_error: float = 0.0) -> ValueEstimate:
    return ValueEstimate(values, np.zeros(len(values)), relative_error, absolute_error, np.zeros(len(values)))


def run_sweeps(
    backup: int,
    mdp: SparseMDP,
    gamma: float,
    estimate: ValueEstimate,
    policy: Array,
    components: Components,
    max_sweeps: int = 2**31,
) -> int:
    """Run `bellman.sweep_components` to its end, and return its flags."""
    cursor = np.zeros(bellman.FLAGS + 1, np.int64)
    max_backups = _TRANSITIONS_PER_CALL * len(policy) // (len(mdp.probabilities) + len(mdp.rewards)) + 1
    arguments = backup, mdp, gamma, estimate, policy, components, max_sweeps, cursor, max_backups
    sweep = bind(bellman.sweep_components, *arguments)
    while cursor[bellman.COMPONENT] + 1 < len(components.offsets):
        check_deadline()
        sweep()
    return int(cursor[bellman.FLAGS])
