"""Model-based learning: count the transitions, and plan on the counts."""

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_float, validate_int
from rachel.errors import RachelError, TrainingError
from rachel.rl.agents.tabular import TabularAgent, TabularLearner
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import prioritized_sweeping as kernels
from rachel.rl.kernels.hashing import create_row_index
from rachel.rl.kernels.q_table import NONE
from rachel.rl.training.interfaces import Learner, Schedule, StateDict

MAX_TRANSITIONS = 30_000_000
_BACKUPS_PER_CALL = 20_000  # keeps a kernel call short, so that signals are handled promptly


class DynaQ(TabularAgent):
    """A tabular agent for envs with expensive steps: it learns a model, and plans by prioritized sweeping.

    `planning_steps` is the maximum number of backups for each env step. `curiosity` is the initial Q-value.
    """

    command_name = "dyna-q"

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        planning_steps: int = 20,
        epsilon: float | None = None,
        curiosity: float = 0.0,
        envs: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(gamma, seed, envs, epsilon)
        validate_int("planning_steps", planning_steps, 1, 100_000)
        validate_float("curiosity", curiosity)
        self.planning_steps, self.curiosity = planning_steps, curiosity

    def validate_env(self, env_factory: EnvFactory) -> None:
        if env_factory.spaces.players > 1:
            raise RachelError(
                f"DynaQ assumes stationary transitions, but {env_factory.name} has opponents who learn. "
                "Use QLearning or NeuralQ (--agent q-learning)."
            )
        super().validate_env(env_factory)

    def _initialize_parameters(self, spaces: Spaces) -> None:
        super()._initialize_parameters(spaces)
        self.planner = self._create_planner(np.zeros((0, 3), np.int64))

    def get_parameters(self) -> StateDict:
        parameters, planner = super().get_parameters(), self.planner
        edge_count, queued_states = planner.edges.size[0], planner.queue.heap[: planner.queue.size[0]]
        return parameters | {
            "edges": planner.edges.keys[:edge_count],
            "edge_counts": planner.edge_counts[:edge_count],
            "propagated_values": planner.propagated_values[: len(parameters["values"])],
            "queued_states": queued_states,
            "priorities": planner.queue.priorities[queued_states],
        }

    def set_parameters(self, parameters: StateDict) -> None:
        super().set_parameters(parameters)
        # Either fault would put a NaN priority into the heap.
        if not all(
            np.isfinite(parameters[name]).all()
            for name in ("values", "initial_value", "propagated_values", "priorities")
        ):
            raise ValueError("a value is not finite")
        states, actions, _ = parameters["edges"].T
        if (self.table.visits[states, actions] < parameters["edge_counts"]).any():
            raise ValueError("an edge's count exceeds the visits of its state and action")

    def _rebuild_table(self, parameters: StateDict, capacity: int) -> None:
        super()._rebuild_table(parameters, capacity)
        state_count = len(parameters["values"])
        edges = validate_array(parameters["edges"], "edges", (None, 3), np.int64)
        counts = validate_array(parameters["edge_counts"], "edge_counts", (len(edges),), np.int64)
        queued = validate_array(parameters["queued_states"], "queued_states", (None,), np.int64)
        values = validate_array(parameters["propagated_values"], "propagated_values", (state_count,), np.float64)
        priorities = validate_array(parameters["priorities"], "priorities", queued.shape, np.float64)
        in_range = ((edges >= 0) & (edges < (state_count, self.spaces.action.count, state_count))).all()
        if not in_range or len(np.unique(queued[(queued >= 0) & (queued < state_count)])) < len(queued):
            raise ValueError("edges or queued_states has a state that is not in the table")
        planner = self._create_planner(edges)
        if planner.edges.size[0] < len(edges) or (counts < 1).any():
            raise ValueError("an edge is duplicated, or has a count below 1")
        planner.edge_counts[: len(edges)], planner.propagated_values[:state_count] = counts, values
        queue = planner.queue
        queue.size[0], queue.heap[: len(queued)] = len(queued), queued
        queue.positions[queued], queue.priorities[queued] = range(len(queued)), priorities
        self.planner = planner

    def _create_planner(self, edges: Array) -> kernels.Planner:
        """Allocate a planner for the current table, with capacity for twice `edges`."""
        if len(edges) > MAX_TRANSITIONS:
            raise TrainingError(f"The model exceeds {MAX_TRANSITIONS:,} transitions. Use QLearning or NeuralQ.")
        states, capacity = len(self.table.values), 2 * len(edges) + 4 * (self.envs or 1024)
        planner = kernels.Planner(
            gamma=float(self.gamma),
            edges=create_row_index(3, np.int64, capacity, edges),
            edge_counts=np.zeros(capacity, np.int64),
            next_edges=np.full(capacity, NONE),
            head_edges=np.full(states, NONE),
            propagated_values=np.full(states, self.table.values[-1, 0]),
            key=np.zeros(3, np.int64),
            queue=kernels.PriorityQueue(np.array([0]), np.full(states, 0), np.full(states, NONE), np.zeros(states)),
        )
        kernels.link_edges(planner)
        return planner

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        return 200_000 if compiled else 20_000

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        return self.envs or (max(1, min(32, expected_steps // 5000)) if game_defaults else 1)

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        return _DynaLearner(self, batch, seed)


class _DynaLearner(TabularLearner[DynaQ]):
    def _bind_kernels(self) -> None:
        agent, transitions, buffers = self.agent, self.transitions, self.buffers
        if len(agent.planner.edges.keys) - agent.planner.edges.size[0] < self.min_free_capacity:
            agent.resize_table(len(agent.table.state_index.keys))  # also reallocates the planner
        table = agent.table
        self.act = bind(kernels.select_training_actions, table, transitions.current_states, buffers, self.exploration)
        self._update = bind(kernels.update_model, table, transitions, buffers, agent.planner, agent.planning_steps)

    def update_schedules(self, schedule: Schedule) -> None:
        epsilon = self.agent.epsilon
        self.exploration.epsilon[0] = schedule.interpolate(0.3, 0.05) if epsilon is None else epsilon

    def finish_round(self) -> None:
        for _ in range(10):
            kernels.run_backups(self.agent.table, self.agent.planner, _BACKUPS_PER_CALL)
