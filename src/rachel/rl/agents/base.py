"""The base class of all agents: training and serialization."""

import secrets
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from rachel.core.files import PathLike, check_writable
from rachel.core.jit import Array
from rachel.core.serialization import model_file
from rachel.core.validation import (
    get_options,
    validate_float,
    validate_int,
    validate_optional_float,
    validate_optional_int,
)
from rachel.errors import RachelError
from rachel.rl.agents.inference import BasePolicy
from rachel.rl.compiler.checks import validate_determinism
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.information import has_hidden_information
from rachel.rl.training.history import Callback, History
from rachel.rl.training.interfaces import Learner, StateDict
from rachel.rl.training.manual import ManualTrainer
from rachel.rl.training.trainer import Trainer, TrainerState, validate_budget


class Agent(BasePolicy):
    """Implements `Trainable`. A subclass supplies the abstract methods at the end of the class, and stores each
    constructor argument under its own name."""

    command_name: ClassVar[str]
    step_name = "step"  # what summaries call the unit of `steps`
    can_diverge = False

    def __init__(self, gamma: float, seed: int | None, envs: int | None = None) -> None:
        validate_float("gamma", gamma, 0, 1, exclusive_minimum=True)
        validate_optional_int("seed", seed, 0)
        validate_optional_int("envs", envs, 1, 65_536)
        self.gamma, self.envs = gamma, envs
        super().__init__(secrets.randbelow(2**31) if seed is None else int(seed))  # stored, so a run is reproducible
        self.notes: list[str] = []  # messages about the last run
        self.env_spec: StateDict | None = None
        self.has_masks: bool | None = False  # whether its env had masks. None if its model file does not say
        self._history = History()
        self._trainer: Trainer | None = None  # of an unfinished run
        self._checkpoint: StateDict | None = None  # of an unfinished run that was loaded from a file

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, trained for {self.steps:,} steps>"

    @property
    def history(self) -> list[dict[str, float]]:
        """The learning curve: up to 1,000 points, each a dict of numbers."""
        return self._history.to_points()

    @property
    def unfinished(self) -> bool:
        """Whether there is a stopped run that `resume` can continue."""
        return self._trainer is not None or self._checkpoint is not None

    @property
    def budget(self) -> tuple[int | None, float | None]:
        """The `steps` and `seconds` of the unfinished run."""
        if self._checkpoint:
            return tuple(self._checkpoint["trainer"]["budget"])
        return (self._trainer.state.steps, self._trainer.state.seconds) if self._trainer else (None, None)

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
        """Train on a game, a Gymnasium env, vector env or id, or a PettingZoo env.

        Without `steps` or `seconds`, train in rounds of doubling length until the policy stops improving.
        `callback` periodically receives a `Progress`, and stops the run by returning False. The file `checkpoint` is
        written every `checkpoint_every` seconds, and when the run stops. With `keep_best`, the policy is evaluated
        during training, and an earlier one is restored if the last is significantly worse. SIGINT and SIGTERM
        take effect after the current step is complete and the checkpoint is written.
        """
        steps = validate_run_arguments(steps, seconds, checkpoint)
        env_factory, is_untrained = resolve_env(env), self._spaces is None

        def train() -> None:
            if is_untrained:  # it starts again if the observation encoding has to be widened
                self._spaces, self.steps, self._history = None, 0, History()
            self._trainer, self._checkpoint = self.create_trainer(env_factory, steps, seconds, keep_best), None
            self.resume(env_factory, callback=callback, checkpoint=checkpoint, checkpoint_every=checkpoint_every)

        env_factory.run_with_widening(train)
        return self

    def resume(
        self,
        env: object,
        *,
        callback: Callback | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 60.0,
    ) -> Self:
        """Finish a run that a signal or a callback stopped, in this process or from a checkpoint."""
        if self._checkpoint:
            state = TrainerState.from_state_dict(self._checkpoint["trainer"])
            restored = Trainer(self, self._history, self._attach_env(env), state)
            restored.load_state_dict(self._checkpoint)
            self._trainer, self._checkpoint = restored, None
        if (trainer := self._trainer) is None:
            raise RachelError("There is no unfinished run to resume. Call learn to train further.")
        save_checkpoint = None if checkpoint is None else partial(self._save_checkpoint, trainer, checkpoint)
        try:
            trainer.train(callback, save_checkpoint, checkpoint_every)
        finally:
            if not trainer.resumable:
                self._trainer = None
        return self

    def create_trainer(
        self, env: object, steps: int | None, seconds: float | None = None, keep_best: bool = True
    ) -> Trainer:
        env_factory = self._attach_env(env)
        state = TrainerState(steps, seconds, keep_best, self.steps, env_factory.game is not None, env_factory.compiled)
        return Trainer(self, self._history, env_factory, state)

    def prepare(self, env: object, steps: int | None = None) -> Self:
        """Set up a manual loop over `act` and `observe`, with schedules that last `steps`."""
        env_factory = self._attach_env(env)
        budget = steps or self.get_default_budget(False, env_factory.compiled)
        self._manual_trainer = ManualTrainer(self, self._history, budget)
        return self

    def observe(
        self,
        observation: object,
        action: object,
        reward: float,
        next_observation: object,
        terminated: bool,
        truncated: bool = False,
        *,
        mask: object = None,
        next_mask: object = None,
    ) -> None:
        """Learn from one transition. Without `prepare`, the schedules stay near their end."""
        trainer = self._manual_trainer = self._manual_trainer or ManualTrainer(self, self._history, 1)
        start = trainer.encode_observation(observation, mask)
        end = start if terminated else trainer.encode_observation(next_observation, next_mask)
        trainer.add_transition(start, action, reward, end, terminated, truncated)

    def _attach_env(self, env: object) -> EnvFactory:
        env_factory = resolve_env(env)
        env_factory.replay_hint = f"The seed {self.seed} replays this run (--seed {self.seed})."
        self.validate_env(env_factory)
        validate_determinism(env_factory.runner)
        if self._spaces is not None:
            env_factory.adopt_encoding(self._spaces)
            self.validate_spaces(env_factory.spaces)
        if self.has_stochastic_policy and not self._checkpoint:  # a resumed run keeps its algorithm
            self.hidden_information = has_hidden_information(env_factory)
        if self._spaces is None:
            self._initialize_parameters(env_factory.spaces)
        self._spaces, self.env_spec, self._manual_trainer = env_factory.spaces, env_factory.env_spec, None
        return env_factory

    def copy_with(self, parameters: StateDict) -> Self:
        """Return a shallow copy with other parameters, for evaluation."""
        agent = object.__new__(type(self))
        vars(agent).update(vars(self))
        agent.set_parameters(parameters)
        return agent

    def save(self, path: PathLike) -> None:
        """Write the parameters, options and history. Only a checkpoint also holds an unfinished run."""
        model_file.save(self, path)

    def _save_checkpoint(self, trainer: Trainer, path: PathLike) -> None:
        model_file.save(self, path, **({"run": trainer.state_dict()} if trainer.resumable else {}))

    def _to_state(self) -> StateDict:
        return {
            "options": get_options(self),  # keyed by the constructor's public keywords
            "spaces": self.spaces.to_state(),
            "steps": self.steps,
            "env": self.env_spec,
            "has_masks": self.has_masks,
            "notes": self.notes,
            "history": self._history.to_array(),
            "model": self.get_parameters(),
        } | ({"hidden_information": True} if self.hidden_information else {})

    @classmethod
    def _from_state(cls, state: StateDict) -> Self:
        agent, env_spec = cls(**state["options"]), state["env"]
        validate_int("steps", state["steps"], 0)
        agent._spaces, agent.steps = Spaces.from_state(state["spaces"]), state["steps"]
        agent.env_spec = {"name": str(env_spec["name"]), "options": {**env_spec["options"]}} if env_spec else None
        agent.notes, agent._history = [str(note) for note in state["notes"]], History(state["history"])
        agent.hidden_information = bool(state.get("hidden_information"))
        agent.has_masks = None if state.get("has_masks") is None else bool(state["has_masks"])
        agent._sampling_rng = np.random.default_rng()  # or every loaded copy would repeat one predictable sequence
        agent.set_parameters(state["model"])
        if run := state.get("run"):
            TrainerState.from_state_dict(run["trainer"])  # validates it
            agent._checkpoint = run
        return agent

    def __reduce__(self) -> tuple[Any, ...]:
        if self._spaces is None:
            return partial(type(self), **get_options(self)), ()
        if not type(self).__module__.startswith("rachel."):  # a model file cannot name a user's subclass
            return type(self)._from_state, (self._to_state(),)
        return model_file.reduce_model(self)

    # Subclasses may override these.

    def has_finite_weights(self) -> bool:
        return True

    def validate_env(self, env_factory: EnvFactory) -> None:
        """Raise a RachelError that names a suitable agent if this one cannot learn the env."""
        if env_factory.spaces.action.continuous_dim:
            raise RachelError(
                f"{type(self).__name__} needs discrete actions, but {env_factory.name} has "
                f"{env_factory.spaces.action.space}. Use PPO (--agent ppo)."
            )

    # Subclasses must implement these.

    @abstractmethod
    def describe(self) -> str:
        """Return a noun phrase for the model, such as "a table of 16 states"."""

    @abstractmethod
    def _initialize_parameters(self, spaces: Spaces) -> None: ...

    @abstractmethod
    def get_parameters(self) -> StateDict:
        """Return all that inference needs, under literal keys. The arrays may be live."""

    @abstractmethod
    def set_parameters(self, parameters: StateDict) -> None:
        """Validate `parameters`, copy them into new arrays, and call `_clear_policy_cache`."""

    @abstractmethod
    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        """Return the steps in the first round of the automatic budget."""

    @abstractmethod
    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int: ...

    @abstractmethod
    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner: ...


class ValueAgent(Agent):
    """An agent that learns action values, and explores epsilon-greedily."""

    def __init__(self, gamma: float, seed: int | None, envs: int | None, epsilon: float | None) -> None:
        super().__init__(gamma, seed, envs)
        validate_optional_float("epsilon", epsilon, 0, 1)
        self.epsilon = epsilon

    def q_values(self, obs: object) -> Array:
        """Return each action's expected discounted return, in the units of the env's rewards."""
        _, (values,), is_batch = self._run_policy(obs, None, False, lambda policy: (policy.get_scores(),))
        return values if is_batch else values[0].copy()


def validate_run_arguments(steps: int | None, seconds: float | None, checkpoint: PathLike | None) -> int | None:
    """Return `steps` as an int, since it may be written as 1e6."""
    if steps is not None and seconds is not None:
        raise RachelError("Give a budget in steps or in seconds, not both.")
    steps = int(steps) if isinstance(steps, float) and steps.is_integer() else steps
    validate_budget(steps, seconds)
    if checkpoint is not None:
        check_writable(checkpoint)
    return steps
