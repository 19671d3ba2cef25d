"""The strongly connected components of a sparse MDP, by Pearce's (2016) iterative form of Tarjan's algorithm."""

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.rl.kernels.bellman import Components, SparseMDP

_COMPLETED = 2**31 - 1  # above every rank


@inline_kernel
def _complete_component(components: Components, ranks: Array, target: int, source: int, size: int) -> None:
    """Move `size` states from the stack, where they are in reverse order. The ranges may overlap: target ≤ source."""
    states = components.states
    for i in range(size):
        state = states[target + i] = states[source + i]
        ranks[state] = _COMPLETED
        components.is_cyclic[state] |= size > 1
    for i in range(size // 2):
        states[target + i], states[target + size - 1 - i] = states[target + size - 1 - i], states[target + i]


@kernel
def write_components(mdp: SparseMDP, components: Components, ranks: Array, frames: Array) -> int:
    """Fill `components` from the allowed pairs, each in depth-first postorder, and return their count.

    `ranks` (states,) must be 0. `frames` (states, 4) is the call stack: a state, its rank, its pair and its transition.
    The end of `components.states` holds the stack of visited states whose component is incomplete.
    """
    states, state_count = components.states, len(ranks)
    component_count, completed_count, stack_top, rank_count = 0, 0, state_count, 0
    for root in range(state_count - 1, -1, -1):
        depth, successor = -1, root if ranks[root] == 0 else -1
        while successor >= 0 or depth >= 0:
            if successor >= 0:
                depth, rank_count, pair = depth + 1, rank_count + 1, mdp.pair_offsets[successor]
                frames[depth, 0], frames[depth, 1], ranks[successor] = successor, rank_count, rank_count
                frames[depth, 2], frames[depth, 3] = pair, mdp.transition_offsets[pair]
            state, rank, pair, transition = frames[depth, 0], frames[depth, 1], frames[depth, 2], frames[depth, 3]
            successor, min_rank, last_pair = -1, ranks[state], mdp.pair_offsets[state + 1] - 1
            while successor < 0 and pair <= last_pair:
                end = mdp.transition_offsets[pair + 1]
                while mdp.allowed[pair] and transition < end:
                    next_state = mdp.next_states[transition]
                    if ranks[next_state] == 0:
                        successor = next_state  # this transition is read again after the return
                        break
                    if next_state == state:
                        components.is_cyclic[state] = True
                    min_rank, transition = min(min_rank, ranks[next_state]), transition + 1
                if successor < 0:
                    pair, transition = pair + 1, end
            ranks[state], frames[depth, 2], frames[depth, 3] = min_rank, pair, transition
            if successor >= 0:
                continue
            depth, stack_top = depth - 1, stack_top - 1
            states[stack_top] = state
            if min_rank == rank:
                size = 1
                while stack_top + size < state_count and ranks[states[stack_top + size]] >= rank:
                    size += 1
                _complete_component(components, ranks, completed_count, stack_top, size)
                component_count, completed_count = component_count + 1, completed_count + size
                components.offsets[component_count], stack_top = completed_count, stack_top + size
    return component_count
