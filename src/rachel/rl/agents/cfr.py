"""Counterfactual regret minimization as an agent."""

import math
import time
from typing import Never, Self

import numpy as np

from rachel.core.files import PathLike
from rachel.core.serialization import model_file
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_float, validate_optional_float
from rachel.errors import RachelError, UnsolvableError
from rachel.rl.agents.base import Agent, validate_run_arguments
from rachel.rl.agents.inference import BoundPolicy
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.cfr import EquilibriumSearch
from rachel.rl.game_tree.strategy import ANY_PLAYER, MixedStrategy
from rachel.rl.kernels.action_selection import ExplorationState
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.training.history import Callback, Progress
from rachel.rl.training.interfaces import StateDict
from rachel.rl.training.interruption import Interruption
from rachel.rl.training.trainer import validate_budget


class CFR(Agent):
    """Learns an equilibrium from a game's whole tree. A step is one iteration over the tree.

    It stops at an exploitability of `tolerance`, by default 1e-5 of the range of returns. `seed` affects only `act`.
    """

    command_name, step_name = "cfr", "iteration"
    has_stochastic_policy = True
    strategy: MixedStrategy
    _default_player = ANY_PLAYER

    def __init__(self, *, tolerance: float | None = None, seed: int | None = None) -> None:
        super().__init__(1.0, seed)
        validate_optional_float("tolerance", tolerance, 0, exclusive_minimum=True)
        self.tolerance = tolerance
        self._curve: list[list[float]] = []  # rows of [iterations, exploitability, the first seat's return]

    @classmethod
    def from_strategy(cls, strategy: MixedStrategy, env_spec: StateDict | None, steps: int) -> Self:
        agent = cls()
        agent.strategy, agent._spaces, agent.env_spec, agent.steps = strategy, strategy.spaces, env_spec, steps
        agent.hidden_information = True
        return agent

    @property
    def history(self) -> list[dict[str, float]]:
        """The exploitability and the first seat's exact return, after each block of iterations."""
        return [
            {"steps": int(steps), "exploitability": exploitability, "running_return": value, "running_length": math.nan}
            for steps, exploitability, value in self._curve
        ]

    def describe(self) -> str:
        return f"a table of action probabilities for {len(self.strategy.probabilities):,} observations"

    def validate_env(self, env_factory: EnvFactory) -> None:
        try:
            build_game_tree(env_factory)
        except UnsolvableError as error:
            raise UnsolvableError(f"{error} CFR needs the tree, so use PPO (--agent ppo).") from None

    def learn(
        self,
        env: object,
        steps: int | None = None,
        *,
        seconds: float | None = None,
        callback: Callback | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 60.0,
        keep_best: bool = True,
    ) -> Self:
        """Iterate until the tolerance is reached, the budget is spent, or `callback` returns False.

        Each call starts from zero regrets. The least exploitable policy is kept, even if it is from an earlier call.
        """
        run = {"trainer": {"budget": (validate_run_arguments(steps, seconds, checkpoint), seconds)}, "elapsed": 0.0}
        self._checkpoint = None
        return self._iterate(self._create_search(env, None), run, callback, checkpoint, checkpoint_every)

    def resume(
        self,
        env: object,
        *,
        callback: Callback | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 60.0,
    ) -> Self:
        if (run := self._checkpoint) is None:
            return super().resume(env)  # raises
        return self._iterate(self._create_search(env, run["search"]), run, callback, checkpoint, checkpoint_every)

    def _iterate(
        self,
        search: EquilibriumSearch,
        run: StateDict,
        callback: Callback | None,
        checkpoint: PathLike | None,
        checkpoint_every: float,
    ) -> Self:
        steps, seconds = run["trainer"]["budget"]
        max_steps, max_seconds = math.inf if steps is None else steps, seconds or math.inf
        initial_steps, last_save = self.steps - search.iterations, time.monotonic()
        start_time = last_save - run["elapsed"]
        with Interruption() as interruption:
            while True:
                if not search.is_finished and search.iterations < max_steps:
                    search.advance(max_steps - search.iterations)
                elapsed, self.steps = time.monotonic() - start_time, initial_steps + search.iterations
                self._record_progress(search)
                fraction = min(max(search.fraction, search.iterations / max_steps, elapsed / max_seconds), 1.0)
                self._checkpoint = run | {"elapsed": elapsed, "search": search.state_dict()} if fraction < 1 else None
                progress = Progress(self, self.steps, elapsed, fraction, "", 0, self._curve[-1][2], math.nan)
                if (callback and callback(progress) is False) or fraction == 1 or interruption.requested:
                    break
                if checkpoint is not None and time.monotonic() - last_save >= checkpoint_every:
                    model_file.save(self, checkpoint, cfr_run=self._checkpoint)
                    last_save = time.monotonic()
            self.notes = [note] if (note := search.describe_forgetting() or search.describe_shortfall()) else []
            if checkpoint is not None:
                model_file.save(self, checkpoint, cfr_run=self._checkpoint)
        if interruption.requested:
            raise KeyboardInterrupt
        return self

    def _create_search(self, env: object, state: list[list[StateDict]] | None) -> EquilibriumSearch:
        is_trained, env_factory = self._spaces is not None, resolve_env(env)
        if is_trained:
            env_factory.adopt_encoding(self.spaces)
        tree = build_game_tree(self._attach_env(env_factory))
        search = EquilibriumSearch(tree, self.tolerance)
        if is_trained and all(map(np.array_equal, tree.views, self.strategy.views, strict=True)):
            search.add_candidate(self.strategy.probabilities[tree.views.legal])
        try:
            if state:
                search.load_state_dict(state)
        except (ValueError, LookupError, TypeError) as error:
            raise RachelError(f"The checkpoint is damaged, or is not of {env_factory.name}: {error}") from error
        return search

    @classmethod
    def _from_state(cls, state: StateDict) -> Self:
        agent = super()._from_state(state)
        if run := state.get("cfr_run"):
            validate_budget(*run["trainer"]["budget"])
            validate_float("elapsed", run["elapsed"], 0)
            agent._checkpoint = run | {"search": list(run["search"])}
        return agent

    def _record_progress(self, search: EquilibriumSearch) -> None:
        self.strategy = search.create_strategy()
        self._curve = self._curve[::2] if len(self._curve) >= 1000 else self._curve
        self._curve.append([self.steps, search.grade.exploitability, float(search.grade.returns[0])])

    def get_parameters(self) -> StateDict:
        return self.strategy.to_state() | {"curve": np.array(self._curve, np.float64).reshape(-1, 3)}

    def set_parameters(self, parameters: StateDict) -> None:
        self.strategy = MixedStrategy.from_state(self.spaces, parameters)
        self._curve = validate_array(parameters["curve"], "curve", (None, 3), np.float64).tolist()
        self._clear_policy_cache()

    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        rng, probabilities = np.random.default_rng(int(exploration.rng_state[0])), np.zeros(buffers.legal.shape)

        def select_actions() -> None:
            probabilities[: buffers.active.sum()] = self.strategy.select_actions(buffers, rng, masked)

        return BoundPolicy(buffers, exploration, select_actions, lambda: probabilities)

    def _initialize_parameters(self, spaces: Spaces) -> None:
        """`learn` creates the table from the tree."""

    def _reject_transitions(self, *arguments: object, **keywords: object) -> Never:
        raise RachelError("CFR learns from a game's rules, not from single steps. Call learn(game).")

    prepare = observe = create_trainer = get_default_budget = get_num_envs = create_learner = _reject_transitions
