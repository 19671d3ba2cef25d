"""An initial policy for a deterministic MDP, by Dijkstra's algorithm. Sweeps take one pass for each turn of a path."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from rachel.core.jit import Array
from rachel.rl.kernels.bellman import ABSORBING, SparseMDP
from rachel.rl.solvers.mdp import repeat_for_pairs, select_first_pairs


def is_deterministic(mdp: SparseMDP) -> bool:
    return bool((np.diff(mdp.transition_offsets) == (mdp.termination_probabilities == 0)).all())


def follow_shortest_paths(mdp: SparseMDP, policy: Array) -> None:
    """Make `policy` take the cheapest path to termination wherever there is one, except at ABSORBING states.

    A proper policy stays proper. It is optimal at gamma 1 if only terminal rewards are positive.
    """
    sink, is_terminal = len(policy), mdp.termination_probabilities > 0
    targets = np.full(len(mdp.rewards), sink, np.int32)
    targets[~is_terminal] = mdp.next_states
    costs = np.maximum(-mdp.rewards, 0)
    costs[is_terminal] = mdp.rewards[is_terminal].max(initial=0) - mdp.rewards[is_terminal]
    costs[~mdp.allowed] = np.inf
    offsets = np.append(mdp.pair_offsets, mdp.pair_offsets[-1])
    reverse_graph = sparse.csc_array((costs, targets, offsets), (sink + 1, sink + 1)).tocsr()
    del costs
    successors = csgraph.dijkstra(reverse_graph, indices=sink, return_predecessors=True)[1][:sink]
    is_kept = (successors < 0) | (policy == ABSORBING)
    on_path = mdp.allowed & (targets == repeat_for_pairs(mdp, successors))
    on_path[mdp.pair_offsets[:-1][is_kept]] = True  # a placeholder, since every state needs a pair
    np.copyto(policy, select_first_pairs(mdp, on_path), where=~is_kept)
