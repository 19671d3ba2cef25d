"""AlphaZero's training step. The searches use a copy of the weights, so the network trains while they run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, get_entry_point
from rachel.core.nn.optimizers import create_optimizer
from rachel.core.random import derive_seed
from rachel.rl.agents.networks import copy_aligned, get_optimizer_arrays
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.kernels import alphazero as kernels
from rachel.rl.kernels.action_selection import create_exploration_state
from rachel.rl.search.symmetry import find_mirror_columns
from rachel.rl.search.tree_search import SearchOptions, TreeSearch, create_results
from rachel.rl.training.interfaces import IndexBounds, Learner, Schedule

_MAX_REPLAY_BYTES, _MAX_REPLAY_ROWS = 2**27, 400_000
_REPLAY_FRACTION = 0.4  # minibatches come from this most recent fraction of the positions, if the buffer holds it
_SETTLING_STEPS = 4  # the newest batch steps are not sampled, because their value targets still change
_WEIGHT_DECAY = 0.05
_EXPECTATION_DECAY = 0.1  # a step whose luck is removed adds little noise, so its trace is λ to this power
_MAX_OPENING, _OPENING_TEMPERATURE = 20, 6.0


class SelfPlaySettings(NamedTuple):
    learning_rate: float
    replay_ratio: float
    td_lambda: float
    expected_steps: int
    seed: int


class SelfPlayLearner(Learner):
    def __init__(
        self,
        batch: GameBatch,
        model: kernels.Model,
        create_options: Callable[[Array], SearchOptions],
        settings: SelfPlaySettings,
    ) -> None:
        self.batch, self.model, self.settings, buffers = batch, model, settings, batch.buffers
        self.search_weights, self.optimizer = copy_aligned(model.weights), create_optimizer(model.weights, beta2=0.99)
        self.search = TreeSearch(batch.runner, batch.spaces, create_options(self.search_weights), len(batch))
        self.exploration, self.learning_rate = create_exploration_state(len(batch), settings.seed), np.zeros(1)
        self.replay = _create_replay(batch, self.search, settings.expected_steps)
        self.max_opening = min(int(self.search.profile.mean_length), _MAX_OPENING)
        self.opening_lengths, self.traces = np.zeros(len(batch), np.int64), np.zeros(len(batch), np.float32)
        self.act = self._search_and_train
        example = create_results(batch.spaces, 1)
        self._store_step = get_entry_point(kernels.store_step, self.replay, buffers, example, self.traces)
        columns = self.replay.observations, self.replay.legal, self.replay.policies, self.replay.targets
        batch_size = len(model.workspace.outputs)
        minibatch = kernels.Minibatch._make(np.zeros((batch_size, each.shape[1]), each.dtype) for each in columns)
        arguments = self.replay, minibatch, self.exploration.rng_state
        self._sample_minibatch = partial(get_entry_point(kernels.sample_minibatch, *arguments, 0, 0), *arguments)
        train_arguments = model, minibatch, self.optimizer
        entry_point = get_entry_point(kernels.train_network, *train_arguments, 0.0, 0.0)
        self._train_network = partial(entry_point, *train_arguments)

    def _search_and_train(self) -> None:
        batch, buffers = self.batch, self.batch.buffers
        seed = derive_seed(self.settings.seed, int(self.replay.step_count[0]))
        if np.isfinite(self.model.weights).all():  # otherwise the trainer reports the divergence, after this chunk
            self.search_weights[:] = self.model.weights
        results = self.search.search_states(batch.store, np.arange(len(batch)), seed, self._train_minibatches)
        buffers.actions[:] = results.actions
        self._sample_openings(results.policies, np.random.default_rng(seed))
        lambdas = self.settings.td_lambda ** np.where(results.is_expectation, _EXPECTATION_DECAY, 1)
        self.traces[:] = np.where(buffers.actions == results.actions, lambdas, 0)
        self._store_step(self.replay, buffers, results, self.traces)

    def _sample_openings(self, policies: Array, rng: np.random.Generator) -> None:
        """Each episode begins with a random number of moves at a high temperature, which varies the positions."""
        lengths, buffers = self.batch.statistics.lengths, self.batch.buffers
        starts = np.flatnonzero(lengths == 0)
        self.opening_lengths[starts] = rng.integers(0, self.max_opening, len(starts), endpoint=True)
        envs = np.flatnonzero(lengths < self.opening_lengths)
        logits = np.log(policies[envs] + 1e-30) / _OPENING_TEMPERATURE + rng.gumbel(size=policies[envs].shape)
        buffers.actions[envs] = np.where(buffers.legal[envs], logits, -np.inf).argmax(axis=1)

    def _train_minibatches(self) -> None:
        num_envs, step_count = len(self.batch), int(self.replay.step_count[0])
        end = (step_count - _SETTLING_STEPS) * num_envs
        start = max(int((1 - _REPLAY_FRACTION) * end), step_count * num_envs - len(self.replay.traces))
        due_updates = int(end * self.settings.replay_ratio / len(self.model.workspace.outputs))
        for _ in range(due_updates - int(self.optimizer.steps[0])):
            self._sample_minibatch(start, end)
            self._train_network(float(self.learning_rate[0]), _WEIGHT_DECAY)

    def learn(self) -> None:
        """`act` stores each step, because a value target needs the search of the next state."""

    def update_schedules(self, schedule: Schedule) -> None:
        self.learning_rate[0] = self.settings.learning_rate * (1 - schedule.fraction)

    def state_dict(self) -> dict[str, Array]:
        return {
            **super().state_dict(),
            **get_optimizer_arrays("optimizer", self.optimizer),
            "learning_rate": self.learning_rate,
            "opening_lengths": self.opening_lengths,
            "replay.step_count": self.replay.step_count,
            "replay.action_values": self.replay.action_values,
            "replay.is_expectation": self.replay.is_expectation,
            "replay.observations": self.replay.observations,
            "replay.legal": self.replay.legal,
            "replay.players": self.replay.players,
            "replay.policies": self.replay.policies,
            "replay.targets": self.replay.targets,
            "replay.traces": self.replay.traces,
        }

    def get_index_bounds(self) -> IndexBounds:
        return {
            "optimizer.steps": (0, 2**50),
            "replay.step_count": (0, 2**40),
            "replay.players": (0, self.batch.spaces.players - 1),
        }


def _create_replay(batch: GameBatch, search: TreeSearch, expected_steps: int) -> kernels.Replay:
    size, actions, players = batch.spaces.observation.size, batch.spaces.action.count, batch.spaces.players
    max_rows = min(_MAX_REPLAY_BYTES // (4 * size + 5 * actions + 8 * players + 12), _MAX_REPLAY_ROWS, expected_steps)
    row_count = max(max_rows // len(batch), 4 * _SETTLING_STEPS) * len(batch)
    return kernels.Replay(
        gamma=float(search.options.gamma),
        centers_rewards=search.profile.is_constant_sum,
        mirror_columns=find_mirror_columns(batch.runner, batch.spaces),
        step_count=np.zeros(1, np.int64),
        action_values=np.zeros((len(batch), players)),
        is_expectation=np.zeros(len(batch), bool),
        observations=np.zeros((row_count, size), np.float32),
        legal=np.zeros((row_count, actions), bool),
        players=np.zeros(row_count, np.int64),
        policies=np.zeros((row_count, actions), np.float32),
        targets=np.zeros((row_count, players)),
        traces=np.zeros(row_count, np.float32),
    )
