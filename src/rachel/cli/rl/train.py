"""`rachel train`"""

import math
import re
import secrets
import shutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from rachel.cli.output import create_progress_bar, print_outputs, print_warning
from rachel.cli.outputs import OutputKind, check_default_output, check_output
from rachel.cli.rl.loading import create_env, get_env_file, load_agent, load_agent_and_env, print_game_warnings
from rachel.cli.rl.play import format_sample_episode
from rachel.cli.settings import parse_settings
from rachel.core.files import open_atomic, write_new_file
from rachel.core.validation import validate_int
from rachel.errors import RachelError, TrainingError
from rachel.rl.agents.base import Agent
from rachel.rl.agents.registry import choose_agent, make_agent
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.evaluation.report import create_evaluation_report
from rachel.rl.reporting import summarize_training
from rachel.rl.training.callbacks import TensorBoard
from rachel.rl.training.history import Progress


def create_agent(
    env: str,
    settings: list[str] | None,
    agent_name: str | None,
    parameters: dict[str, Any],
    seed: int | None,
    preset: str | None,
) -> tuple[Agent, EnvFactory, str]:
    """Return an untrained agent, its env, and the reason for the agent's class if it was selected automatically."""
    env_factory = create_env(env, parse_settings(settings, "--set"))
    name, reason = (agent_name or "neural-q", "") if agent_name or preset else choose_agent(env_factory, parameters)
    return make_agent(name, {"seed": seed or 0} | parameters, preset), env_factory, reason


def restore_agent(
    path: Path,
    env: str,
    settings: list[str] | None,
    agent_name: str | None,
    parameters: dict[str, Any],
    seed: int | None,
) -> tuple[Agent, EnvFactory, str]:
    """Like `create_agent`, for the agent saved at `path`."""
    agent, env_factory = load_agent_and_env(path, env, settings)
    for name, value in (parameters | {"seed": seed, "command_name": agent_name}).items():
        if value is not None and getattr(agent, name, None) not in (value, (value,)):
            raise RachelError(f"--resume keeps the saved agent's settings, and {value!r} is not among them.")
    return agent, env_factory, ""


@dataclass
class TrainingJob:
    """One run of `rachel train`. It checkpoints to a file of its own, so only a finished run replaces a model."""

    agent: Agent
    env_factory: EnvFactory
    steps: int | None
    seconds: float | None
    episodes: int | None
    out: Path | None
    resume: Path | None
    report: Path | None

    def __post_init__(self) -> None:
        # The same command with --resume finishes an interrupted run. Another budget starts a new one.
        self.continues_run = self.agent.unfinished and (self.steps, self.seconds) in ((None, None), self.agent.budget)
        if self.agent.unfinished:
            self.out = self.out or self.resume
        self.base_path = self.out or Path(re.sub(r"\W+", "-", self.env_factory.name.lower()) + ".rachel")
        self.checkpoint = self._get_checkpoint_path(f"checkpoint-{secrets.token_hex(4)}")
        self.step_name = self.env_factory.game.step_name if self.env_factory.game else "step"

    def validate(self, env: str, force: bool) -> None:
        """Check the arguments that are otherwise first used after training."""
        check_output(self.out, OutputKind.AGENT, inputs=[get_env_file(env)], force=force)
        check_output(self.report, OutputKind.REPORT, inputs=[get_env_file(env), self.out, self.resume], force=force)
        if not self.out:
            check_default_output()
        if self.episodes is not None:
            validate_int("episodes", self.episodes)
        print_game_warnings(self.env_factory)

    def train(self, log_directory: Path | None) -> tuple[Path, float]:
        """Train and save the agent. Return the model's path and the training time in seconds, without compilation."""
        logger, progress_bar = TensorBoard(log_directory) if log_directory else None, create_progress_bar()
        task = progress_bar.add_task("Training", total=1.0, detail="")
        elapsed, has_checkpoint = 0.0, False

        def update_progress(progress: Progress) -> None:
            nonlocal elapsed, has_checkpoint
            elapsed, detail = progress.seconds, f"{progress.steps:,} {self.agent.step_name}s"
            if math.isfinite(length := progress.running_length):
                detail += f", lately {length:.1f} {self.step_name}s and return {progress.running_return:.4g}"
            description = progress.stage.capitalize() or "Training"
            progress_bar.update(task, completed=progress.fraction, detail=detail, description=description)
            progress_bar.start()
            if not has_checkpoint and (has_checkpoint := self.checkpoint.exists()):
                print_warning(f"If this run is killed, continue it with --resume {self.checkpoint}")
            if logger:
                logger(progress)

        agent, env, checkpoint = self.agent, self.env_factory, self.checkpoint
        try:
            if self.continues_run:
                agent.resume(env, callback=update_progress, checkpoint=checkpoint)
            else:
                agent.learn(env, self.steps, seconds=self.seconds, callback=update_progress, checkpoint=checkpoint)
        except KeyboardInterrupt:
            progress_bar.stop()
            if checkpoint.exists():
                path = self._keep_checkpoint()
                message = f"Stopped after {agent.steps:,} {agent.step_name}s, and saved to {path}."
                print_warning(f"{message} To continue, add: --resume {path}", "yellow")
            raise typer.Exit(130) from None
        except TrainingError as error:
            if not elapsed:
                raise
            path = write_new_file(self.base_path, agent.save)
            raise TrainingError(f"{error} The last good model is saved to {path}.") from error
        finally:
            progress_bar.stop()
        path = self._move_checkpoint(self.out) if self.out else write_new_file(self.base_path, checkpoint.replace)
        return path, elapsed

    def print_result(self, path: Path, seconds: float, reason: str, as_json: bool) -> None:
        """Evaluate the trained agent, write the report, and print the result."""
        agent, game = self.agent, self.env_factory.game
        evaluation = create_evaluation_report(agent, self.env_factory, self.episodes)
        summary = summarize_training(agent, evaluation, seconds, reason)
        if game and game.players == 1:
            summary.add_text("One game:", style="headline")
            summary.add_text(*format_sample_episode(agent, game, agent.seed))
        result = {"agent": agent.command_name, "seed": agent.seed, "steps": agent.steps, "seconds": seconds}
        print_outputs(
            f"Learning {self.env_factory.name}",
            summary,
            result | {"model": agent.describe(), "notes": agent.notes} | evaluation.as_dict(),
            lambda: import_module("rachel.rl.figures").plot_training(agent, evaluation),
            "The agent is saved to",
            out=path,
            report=self.report,
            as_json=as_json,
        )

    def _keep_checkpoint(self) -> Path:
        """Rename an interrupted run's checkpoint. The only file that it may replace is this run's earlier one."""
        if self.continues_run and self.resume and self.resume.exists() and load_agent(self.resume).unfinished:
            return self._move_checkpoint(self.resume)
        path = self._get_checkpoint_path("checkpoint") if self.base_path.exists() else self.base_path
        return write_new_file(path, self.checkpoint.replace)

    def _move_checkpoint(self, path: Path) -> Path:
        with open_atomic(path) as temporary_path:
            shutil.copyfile(self.checkpoint, temporary_path)
        self.checkpoint.unlink()
        return path

    def _get_checkpoint_path(self, label: str) -> Path:
        return self.base_path.parent / f"{self.base_path.stem[:50]}.{label}.rachel"
