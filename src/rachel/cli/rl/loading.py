"""Create the env that a command names, and restore the `--set` options that an agent was trained with."""

from pathlib import Path
from typing import Any

from rachel.cli.output import print_warning
from rachel.cli.settings import parse_settings, parse_value
from rachel.core.serialization.model_file import load
from rachel.errors import RachelError
from rachel.games import BUILT_IN_GAMES
from rachel.games.openspiel import OPENSPIEL_PREFIX
from rachel.rl.agents.base import Agent
from rachel.rl.agents.cfr import CFR
from rachel.rl.envs.factory import EnvFactory, make_from_spec, resolve_env
from rachel.rl.envs.loader import split_reference
from rachel.rl.solvers.equilibrium import Equilibrium


def get_env_file(env: str) -> Path | None:
    """Return the path in `path/to/file.py:Name`, or None if `env` has another form."""
    reference = split_reference(env)
    return reference[0] if reference else None


def create_file_spec(env: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `env_spec` of `path/to/file.py:Name`, or None if `env` has another form.

    Its name is only compared with `--env`, never imported. Its values are Python literals as text, because a model
    file cannot hold every type that `--set` accepts.
    """
    if not get_env_file(env):
        return None
    return {"name": _normalize_env_name(env), "options": {name: repr(value) for name, value in options.items()}}


def create_env(env: str, options: dict[str, Any]) -> EnvFactory:
    """Resolve `env`, and record `options` in the `env_spec` that an agent saves."""
    env_factory = resolve_env(env, options)
    if options:
        env_factory.env_spec = create_file_spec(env, options) or env_factory.env_spec
    return env_factory


def load_agent(path: Path) -> Agent:
    agent = load(path)
    if isinstance(agent, Equilibrium):
        return CFR.from_strategy(agent.strategy, agent.env_spec, agent.iterations)
    if not isinstance(agent, Agent):
        raise RachelError(
            f"{path} holds a model of data, not an agent. Use it with rachel predict, or rachel evaluate --data."
        )
    return agent


def load_agent_and_env(path: Path, env: str | None, settings: list[str] | None) -> tuple[Agent, EnvFactory]:
    """Load an agent. If `env` is None or its training env, its saved options apply where `settings` gives none."""
    agent, options = load_agent(path), parse_settings(settings, "--set")
    spec = agent.env_spec
    if env is None:
        return agent, make_from_spec(spec and spec | {"options": spec["options"] | options})
    if spec is None:
        return agent, create_env(env, options)
    is_file_spec = ".py:" in spec["name"]
    saved = {
        name: parse_value(str(value)) if is_file_spec else value
        for name, value in spec["options"].items()
        if name not in options
    }
    name = _normalize_env_name(env)
    is_training_env = spec["name"] == name or spec["name"].rpartition("-v")[0] == name  # an id may omit its version
    if saved and is_file_spec:
        flags = " ".join(f"--set {option}={value!r}" for option, value in saved.items())
        if is_training_env:
            print_warning(f"Using the options of the training run: {flags}")
        else:
            print_warning(f"{env} is not the training env {spec['name']}, so it does not get {flags}", "yellow")
    return agent, create_env(env, saved | options if is_training_env else options)


def print_game_warnings(env_factory: EnvFactory) -> None:
    for warning in env_factory.game.get_warnings() if env_factory.game else ():
        print_warning(warning, "yellow")


def _normalize_env_name(env: str) -> str:
    """Return the name that `env_spec` has for `env`: without a directory or module, and short for a built-in game."""
    if reference := split_reference(env):
        return f"{reference[0].name}:{reference[1]}"
    if env.startswith(OPENSPIEL_PREFIX):
        return env
    env_id = env.rpartition(":")[2]
    for name, class_name in BUILT_IN_GAMES.items():
        if env_id.lower() == name or env_id.removesuffix("-v0") == f"rachel/{class_name}":
            return name
    return env_id
