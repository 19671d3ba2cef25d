"""Training the agent that `rachel train` chooses, one frame at a time, with a learning curve."""

import time
from collections.abc import Callable
from functools import cached_property

import numpy as np

from rachel.core.jit.blas import limit_blas_threads
from rachel.core.statistics import compute_mean_interval
from rachel.games import Cards
from rachel.games.observations import ObservationMismatchError
from rachel.playground.episode import LoadedGame, SearchAgent
from rachel.playground.view import FRAME_SECONDS, Curve, Frame
from rachel.rl.agents.base import Agent
from rachel.rl.agents.cfr import CFR
from rachel.rl.agents.registry import choose_agent, make_agent
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.evaluation.evaluation import Evaluation, evaluate
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.cfr import EquilibriumSearch
from rachel.rl.training.trainer import Trainer

_EVALUATION_INTERVAL = 0.25  # seconds between points of the curve, in a run with a time budget
_EVALUATION_SECONDS = 0.1  # the episode count of a point adapts to this
_MIN_CURVE_EPISODES, _MAX_CURVE_EPISODES = 10, 600
_CURVE_STEPS_PER_CARD = 25  # times the cards in a hand: the episode length limit for the card game's curve
_MAX_EPISODE_STEPS = 2000


class _DirectPolicy:
    """An agent without its search, which is too slow for hundreds of episodes in each frame."""

    def __init__(self, agent: Agent) -> None:
        self.spaces, self.bind = agent.spaces, agent.bind


class Training:
    """A game and its agent, if any, with the state of an unfinished run."""

    def __init__(self, game: LoadedGame) -> None:
        self.game, self.curve, self.summary, self.description = game, Curve(), "", ""
        self.agent: Agent | None = None
        self._run: Trainer | EquilibriumSearch | None = None
        self._curve_episodes, self._evaluation_time, self._elapsed = _MIN_CURVE_EPISODES, 0.0, 0.0
        self._seconds: float | None = None

    @property
    def is_unfinished(self) -> bool:
        return self._run is not None

    @cached_property
    def _evaluation_factory(self) -> EnvFactory:
        return self.game.create_env_factory()

    def set_agent(self, agent: Agent, description: str) -> None:
        """Use a trained agent, or raise if it cannot play the game."""
        self._evaluation_factory.adopt_encoding(agent.spaces)
        agent.validate_spaces(self._evaluation_factory.spaces)
        if isinstance(agent, SearchAgent):
            agent.validate_env(self._evaluation_factory)
        self.agent, self.description = agent, description
        self.summary = self._summarize(agent)

    def start(self, seed: int, seconds: float | None) -> None:
        self._seed, self._seconds = seed, seconds
        self.game.env_factory.run_with_widening(self._create_run)

    def _create_run(self) -> None:
        env_factory = self.game.env_factory
        name, reason = choose_agent(env_factory)
        agent, self.curve = make_agent(name, {"seed": self._seed}), Curve()
        self.description = f"The agent is {type(agent).__name__}, because {reason}."
        if isinstance(agent, CFR):
            self._run = EquilibriumSearch(build_game_tree(env_factory), agent.tolerance)
            self._advance_search(self._run)
            return
        self.agent, self._run = agent, agent.create_trainer(env_factory, None, self._seconds)
        agent._trainer = self._run  # an agent may size its batch from `agent.budget` when the run starts
        self._run.advance(0)
        agent._trainer = None
        self._run.state.elapsed = 0.0  # exclude compilation from the budget

    def advance(self, seconds: float) -> None:
        """Train for one frame. `seconds` replaces the time budget, if the run has one."""
        self._seconds = self._seconds and seconds
        try:
            if isinstance(self._run, EquilibriumSearch):
                self._advance_search(self._run)
            elif self._run:
                self._advance_trainer(self._run)
        except ObservationMismatchError as error:
            self._run = None
            self.game.env_factory.run_with_widening(self._create_restart(error))
        except Exception:
            self._run = None
            raise

    def _create_restart(self, error: ObservationMismatchError) -> Callable[[], None]:
        """Return an operation that raises `error` once, so that the encoding is widened, and then starts a new run."""
        errors = [error]

        def restart() -> None:
            if errors:
                raise errors.pop()
            vars(self).pop("_evaluation_factory", None)
            self._create_run()

        return restart

    def _advance_search(self, search: EquilibriumSearch) -> None:
        start_time = time.monotonic()
        search.advance(search.iterations // 4 + 1)
        self._elapsed += time.monotonic() - start_time
        self.agent = CFR.from_strategy(search.create_strategy(), self.game.env_factory.env_spec, search.iterations)
        if (exploitability := search.grade.exploitability) > 0:  # the axis is logarithmic
            self.curve.add(search.iterations, exploitability)
        if search.is_finished or (self._seconds and self._elapsed >= self._seconds):
            self._run = None
            value = search.grade.returns[0] if abs(search.grade.returns[0]) > exploitability else 0.0
            seat_return = f"Seat 1's return is {value:.4g}.".replace("-", "−")
            self.summary = f"A best response gains {max(exploitability, 0):.2g} a game. {seat_return}"

    def _advance_trainer(self, trainer: Trainer) -> None:
        """The steps grow by a limited factor, so that the curve's start can be watched."""
        agent, deadline, is_timed = self.agent, time.monotonic() + FRAME_SECONDS, self._seconds is not None
        assert agent is not None
        trainer.state.seconds = self._seconds
        step_limit = (2 if is_timed else 1.06) * agent.steps + 1
        with limit_blas_threads():
            while trainer.resumable and agent.steps < step_limit and time.monotonic() < deadline:
                trainer.advance(1)
        is_due = agent.steps >= step_limit or time.monotonic() - self._evaluation_time > _EVALUATION_INTERVAL
        if is_due or not trainer.resumable:
            self._add_curve_point(agent)
        if not trainer.resumable:
            self._run, self.summary = None, self._summarize(agent)

    def _add_curve_point(self, agent: Agent) -> None:
        rules, start_time = self.game.rules, time.monotonic()
        max_steps = _CURVE_STEPS_PER_CARD * rules.actions if isinstance(rules, Cards) else _MAX_EPISODE_STEPS
        result = self._evaluate(agent, self._curve_episodes, agent.steps, max_steps)
        if isinstance(rules, Cards):
            self.curve.add(agent.steps, result.mean_length)
        elif self._counts_wins:
            self.curve.add(agent.steps, 100 * float(np.mean([seat.wins.mean for seat in result.seats])))
        else:
            self.curve.add(agent.steps, result.mean_return)
        self._evaluation_time = time.monotonic()
        episodes = self._curve_episodes * _EVALUATION_SECONDS / max(self._evaluation_time - start_time, 1e-6)
        self._curve_episodes = int(np.clip(episodes, _MIN_CURVE_EPISODES, _MAX_CURVE_EPISODES))

    @property
    def _counts_wins(self) -> bool:
        """With hidden information the size of a win often matters, as in poker, so the measure is the return."""
        return self.game.rules.players > 1 and not self.game.has_hidden_information

    def _evaluate(self, agent: Agent, episodes: int | None, seed: int, max_steps: int) -> Evaluation:
        return evaluate(_DirectPolicy(agent), self._evaluation_factory, episodes, seed=seed, max_steps=max_steps)

    def _summarize(self, agent: Agent) -> str:
        rules, result = self.game.rules, self._evaluate(agent, None, 0, _MAX_EPISODE_STEPS)
        optimum = rules.optimum()
        if isinstance(rules, Cards) and optimum:
            if result.capped:
                win_count = result.episodes - result.capped
                score = f"{win_count:,} of {result.episodes:,} test games within {_MAX_EPISODE_STEPS:,} turns"
                return f"It wins {score}. The optimum is {optimum.length:.4g} turns."
            return f"It wins in {compute_mean_interval(result.lengths)} turns. The optimum is {optimum.length:.4g}."
        mean_return = str(compute_mean_interval(result.returns)).replace("-", "−")
        if rules.players == 1:
            return f"Its return is {mean_return}." + (f" The optimum is {optimum.value:.4g}." if optimum else "")
        win_rate = np.mean([seat.wins.mean for seat in result.seats])
        loss_rate = np.mean([seat.losses.mean for seat in result.seats])
        opponents = "a random player" if rules.players == 2 else "random players"
        details = "" if self._counts_wins else f", with a return of {mean_return}"
        details += ", before it searches" if isinstance(agent, SearchAgent) else ""
        return f"Against {opponents} it wins {win_rate:.1%} of games and loses {loss_rate:.1%}{details}."

    def _get_fraction(self) -> float | None:
        if isinstance(self._run, EquilibriumSearch):
            return max(self._run.fraction, self._elapsed / self._seconds if self._seconds else 0.0)
        return self._run.get_progress().fraction if self._run else None

    def _describe_chart(self) -> Frame:
        rules, optimum = self.game.rules, self.game.rules.optimum()
        chart: Frame = {"points": self.curve.points, "xLabel": "steps of training", "logY": False, "optimum": None}
        if isinstance(self.agent, CFR):
            return chart | {"title": "Exploitability: a best response's gain", "xLabel": "iterations", "logY": True}
        if isinstance(rules, Cards):
            title = f"Turns in a test game, counted up to {_CURVE_STEPS_PER_CARD * rules.actions}"
            return chart | {"title": title, "logY": True, "optimum": optimum and optimum.length, "unit": " turns"}
        if rules.players == 1:
            return chart | {"title": "Return of a test game", "optimum": optimum and optimum.value, "unit": ""}
        return chart | {
            "title": "Games won against random play, %" if self._counts_wins else "Return against random play"
        }

    def render(self) -> Frame:
        return {
            "steps": self.agent.steps if self.agent else 0,
            "progress": self._get_fraction(),
            "summary": self.summary,
            "description": self.description,
            "chart": self._describe_chart(),
        }
