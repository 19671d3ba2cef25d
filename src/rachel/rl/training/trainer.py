"""The training loop of every agent.

A run has one round or, with the automatic budget, several of doubling length. The first round starts with the game's
curriculum stages, if it has any. A round is divided into chunks of steps. Schedules, the history, evaluations and
the callback run between chunks, so that a chunk contains only kernel calls.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import numpy as np

from rachel.core.jit.blas import limit_blas_threads
from rachel.core.random import derive_seed
from rachel.core.validation import validate_bool, validate_float, validate_int
from rachel.errors import ModelFileError, RulesError, TrainingError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.rollout import RolloutInterrupted
from rachel.rl.kernels.step_buffers import EPISODES, RUNNING_LENGTH, RUNNING_RETURN
from rachel.rl.training.comparison import Evaluator
from rachel.rl.training.history import Callback, History, Progress
from rachel.rl.training.interfaces import INITIAL_EPSILON, RESTART_EPSILON, Learner, Schedule, StateDict, Trainable
from rachel.rl.training.interruption import Interruption
from rachel.rl.training.selection import Selector
from rachel.rl.training.stopping import StoppingDecision

_MIN_CHUNKS_PER_ROUND = 50
_MAX_CHUNK_LENGTH = 512  # batch steps
_EVALUATIONS_PER_ROUND = 5
_CURRICULUM_FRACTION = 0.5  # of the first round
_MAX_CURRICULUM_DOUBLINGS = 4  # each curriculum stage doubles the automatic budget, up to this many times
_MAX_ROUNDS_COMPILED, _MAX_ROUNDS_PYTHON = 7, 4


@dataclass
class TrainerState:
    """A run's settings and position."""

    steps: int | None  # the budget. It is automatic if both are None
    seconds: float | None
    keep_best: bool
    initial_steps: int  # agent.steps at the start of the run
    game_defaults: bool  # see Trainable
    compiled: bool  # at the start of the run. It sets the length of automatic rounds
    round_index: int = 0
    stage_index: int = 0
    round_steps: int = 0
    chunk_remaining: int = 0  # batch steps; 0 between chunks
    round_evaluations: int = 0
    elapsed: float = 0.0

    def __post_init__(self) -> None:
        for name in "initial_steps", "stage_index", "round_steps", "round_evaluations":
            validate_int(name, getattr(self, name), 0, 2**62)
        validate_bool("compiled", self.compiled)
        validate_int("round_index", self.round_index, 0, _MAX_ROUNDS_COMPILED - 1)
        validate_int("chunk_remaining", self.chunk_remaining, 0, _MAX_CHUNK_LENGTH)
        validate_float("elapsed", self.elapsed, 0)
        validate_budget(self.steps, self.seconds)

    @property
    def has_automatic_budget(self) -> bool:
        return self.steps is None and self.seconds is None

    def state_dict(self) -> StateDict:
        return {
            "budget": [self.steps, self.seconds],
            "keep_best": self.keep_best,
            "initial_steps": self.initial_steps,
            "game_defaults": self.game_defaults,
            "compiled": self.compiled,
            "round_index": self.round_index,
            "stage_index": self.stage_index,
            "round_steps": self.round_steps,
            "chunk_remaining": self.chunk_remaining,
            "round_evaluations": self.round_evaluations,
            "elapsed": self.elapsed,
        }

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        steps, seconds = state["budget"]
        settings = state["keep_best"], state["initial_steps"], state["game_defaults"], state["compiled"]
        position = state["round_index"], state["stage_index"], state["round_steps"], state["chunk_remaining"]
        return cls(steps, seconds, *settings, *position, state["round_evaluations"], state["elapsed"])


def validate_budget(steps: int | None, seconds: float | None) -> None:
    if steps is not None:
        validate_int("steps", steps, 0)
    if seconds is not None:
        validate_float("seconds", seconds, 0, exclusive_minimum=True)


class Trainer:
    """One run of `agent` on `env_factory`."""

    batch: EnvBatch  # these two exist once the first stage has started
    learner: Learner

    def __init__(self, agent: Trainable, history: History, env_factory: EnvFactory, state: TrainerState) -> None:
        self.agent, self.history, self.env_factory, self.state = agent, history, env_factory, state
        self.started, self.resumable = False, True
        self.seed = derive_seed(agent.seed, state.initial_steps)
        self.selector, self.interruption = Selector(agent), Interruption()
        self._finite_parameters = deepcopy(agent.get_parameters()) if agent.can_diverge else {}
        easier_games = env_factory.game.easier() if env_factory.game else ()
        self._has_curriculum = bool(easier_games)
        curriculum = [] if state.initial_steps else [EnvFactory(game) for game in easier_games]
        self.stages = [*(stage for stage in curriculum if agent.supports(stage.spaces)), env_factory]
        # With a budget in seconds, the default budget only sizes the hyperparameters, which ignore compilation.
        compiled = state.compiled if state.has_automatic_budget else state.game_defaults
        default_budget = agent.get_default_budget(state.game_defaults, compiled) << min(
            len(self.stages) - 1, _MAX_CURRICULUM_DOUBLINGS
        )
        self._first_round_steps = default_budget if state.steps is None else state.steps

    def train(self, callback: Callback | None, save_checkpoint: Callable[[], None] | None, interval: float) -> None:
        """Train until the budget is spent, `callback` returns False, or SIGINT or SIGTERM arrives."""
        last_save = time.monotonic()
        with ExitStack() as stack:
            try:
                self._start()  # signals may interrupt compilation, because there is nothing to save yet
                stack.enter_context(limit_blas_threads())
                self.interruption = stack.enter_context(Interruption())
                while self.resumable and not self.interruption.requested:
                    self.advance()
                    if callback and callback(self.get_progress()) is False:
                        break
                    if save_checkpoint and time.monotonic() - last_save >= interval:
                        save_checkpoint()
                        last_save = time.monotonic()
            except RolloutInterrupted:
                pass  # the signal arrived during an evaluation, which a resumed run repeats
            except BaseException:
                self._close()
                raise
            if save_checkpoint:
                save_checkpoint()
        if self.interruption.requested:
            raise KeyboardInterrupt

    def advance(self, max_steps: int = _MAX_CHUNK_LENGTH) -> None:
        """Run the rest of the current chunk, up to `max_steps` batch steps."""
        self._start()
        start_time, agent = time.monotonic(), self.agent
        if self.state.chunk_remaining == 0:
            if agent.can_diverge:
                self._finite_parameters = deepcopy(agent.get_parameters())
            self._on_chunk_end()
        self._run_steps(min(max_steps, self.state.chunk_remaining))
        self.state.elapsed += time.monotonic() - start_time
        if not agent.has_finite_weights():
            agent.set_parameters(self._finite_parameters)
            raise TrainingError("Training diverged: a weight became NaN. Lower the learning rate.")

    def _run_steps(self, count: int) -> None:
        batch, learner, interruption, state = self.batch, self.learner, self.interruption, self.state
        batch_steps = env_steps = 0
        # With a budget in seconds, a slow chunk ends early.
        deadline = time.monotonic() + min(state.seconds / _MIN_CHUNKS_PER_ROUND, 0.1) if state.seconds else 0.0
        try:
            while batch_steps < count and not interruption.requested:
                learner.act()
                env_steps += batch.advance()
                learner.learn()
                batch_steps += 1
                if deadline and time.monotonic() > deadline:
                    batch_steps = state.chunk_remaining
        finally:
            state.chunk_remaining -= batch_steps
            state.round_steps += env_steps
            self.agent.steps += env_steps
            self.agent.has_masks = self.agent.has_masks or batch.has_masks

    def _on_chunk_end(self) -> None:
        """End the round, start the next stage or evaluate the policy, if one is due. Then set up the next chunk."""
        state, last_stage, fraction = self.state, len(self.stages) - 1, self._get_fraction()
        if state.round_steps:
            self.history.add(self.agent.steps, self.batch.statistics.totals)
        if fraction >= 1:
            self.learner.finish_round()
            with self._open_evaluator() as evaluator:
                decision = self.selector.finish_round(evaluator, state.has_automatic_budget, state.keep_best)
            max_rounds = _MAX_ROUNDS_COMPILED if self.env_factory.compiled else _MAX_ROUNDS_PYTHON
            if not decision.should_continue or state.round_index + 1 >= max_rounds:
                return self._finish(decision)
            state.round_index, state.round_steps, state.round_evaluations, fraction = state.round_index + 1, 0, 0, 0.0
        elif state.stage_index < last_stage:
            if fraction >= _CURRICULUM_FRACTION * (state.stage_index + 1) / last_stage:
                state.stage_index += 1
                self._start_stage()
        elif state.keep_best and int(fraction * _EVALUATIONS_PER_ROUND) > state.round_evaluations:
            with self._open_evaluator() as evaluator:
                self.selector.evaluate_mid_round(evaluator)
            state.round_evaluations = int(fraction * _EVALUATIONS_PER_ROUND)
        stalled = self.selector.beats_random is False and not self._has_curriculum
        self.learner.update_schedules(Schedule(fraction, self._get_initial_epsilon(), stalled))
        budget = self._first_round_steps << state.round_index
        chunk_steps = math.inf if state.seconds else min(budget / _MIN_CHUNKS_PER_ROUND, budget - state.round_steps)
        state.chunk_remaining = math.ceil(min(chunk_steps / len(self.batch), _MAX_CHUNK_LENGTH))

    def _get_initial_epsilon(self) -> float:
        """A game with a curriculum restarts at half the epsilon: its rewards are too sparse for random actions."""
        if self.state.initial_steps == 0 and self.state.round_index == 0:
            return INITIAL_EPSILON
        return RESTART_EPSILON / 2 if self._has_curriculum else RESTART_EPSILON

    def _get_fraction(self) -> float:
        if self.state.seconds:
            return self.state.elapsed / self.state.seconds
        budget = self._first_round_steps << self.state.round_index
        return self.state.round_steps / budget if budget else 1.0

    @contextmanager
    def _open_evaluator(self) -> Iterator[Evaluator]:
        totals, trained_steps = self.batch.statistics.totals, self.agent.steps - self.state.initial_steps
        length = float(totals[RUNNING_LENGTH]) if totals[EPISODES] else 200.0
        evaluator = Evaluator(
            self.env_factory,
            self.seed,
            trained_steps,
            length,
            self.state.game_defaults,
            lambda: self.interruption.requested,
            self.agent.hidden_information,
        )
        try:
            yield evaluator
        finally:
            if self.env_factory.shares_env and (evaluator.step_count or self.interruption.requested):
                self.batch.episode_state.episodes[:] += len(self.batch)  # the evaluation used the training env
                self.batch.restart()
                self.learner.learn()

    def _start(self) -> None:
        if not self.started:
            for stage in self.stages:
                _ = stage.compiled  # compiles now, so that `elapsed` excludes it
            self._start_stage()

    def _start_stage(self, restart: bool = True) -> None:
        state, env_factory = self.state, self.stages[self.state.stage_index]
        seed = derive_seed(self.seed, state.stage_index)
        expected_steps = 8 * self._first_round_steps if state.steps is None else state.steps
        env_factory.replay_hint = self.env_factory.replay_hint
        self.batch = env_factory.create_batch(self.agent.get_num_envs(state.game_defaults, expected_steps), seed)
        self.started = True
        self.batch.statistics.totals[:] = self.history.get_totals()
        self.learner = self.agent.create_learner(self.batch, state.game_defaults, expected_steps, seed)
        if restart:
            self.batch.restart()
            self.learner.learn()

    def get_progress(self) -> Progress:
        state, totals = self.state, self.batch.statistics.totals.tolist()
        stage = f"round {state.round_index + 1}" if state.has_automatic_budget else ""
        stage = f"easier game {state.stage_index + 1}" if state.stage_index < len(self.stages) - 1 else stage
        averages = (totals[RUNNING_RETURN], totals[RUNNING_LENGTH]) if totals[EPISODES] else (math.nan, math.nan)
        fraction = min(self._get_fraction(), 1.0) if self.resumable else 1.0
        return Progress(self.agent, self.agent.steps, state.elapsed, fraction, stage, int(totals[EPISODES]), *averages)

    def _finish(self, decision: StoppingDecision) -> None:
        """Restore the best snapshot, and write the agent's notes."""
        notes, best = [], self.selector.best
        if count := len(self.stages) - 1:
            notes.append(f"A curriculum came first: {count} easier version{'s' if count > 1 else ''} of the game.")
        if self.state.round_index:
            notes.append(f"The automatic budget came to {self.state.round_index + 1} rounds, and each explored anew.")
        if best and best.steps != self.agent.steps:
            self.agent.set_parameters(best.parameters)
            notes.append(f"Play got worse late in training, so the policy of step {best.steps:,} was kept.")
        if decision.beats_random is False:
            zero_action = ", or than by standing still" if self.agent.spaces.action.continuous_dim else ""
            notes.append(f"The agent learned nothing that shows: it plays no better than at random{zero_action}.")
        elif decision.improved:
            notes.append("Play was still improving when the automatic budget ran out. A larger one may pay.")
        self.agent.notes = notes
        self._close()

    def _close(self) -> None:
        self.resumable = False
        if self.started:
            self.batch.close()

    def state_dict(self) -> StateDict:
        return {
            "trainer": self.state.state_dict(),
            "batch": self.batch.get_checkpoint(),
            "learner": self.learner.state_dict(),
            "selector": self.selector.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the batch, learner and selector of a trainer that was created from state["trainer"]."""
        try:
            self._start_stage(restart=False)
            self.selector.load_state_dict(state["selector"])
            self.learner.load_state_dict(state["learner"])
            if not self.batch.restore_checkpoint(state["batch"]):
                self.learner.learn()
            History(np.r_[0, self.batch.statistics.totals][None])  # validates the totals
        except RulesError, TrainingError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ModelFileError(f"The checkpoint does not fit this env, or is damaged: {error}") from error
