"""The agents by command-line name, and the default agent for an env."""

from collections.abc import Collection, Mapping

from rachel.core.validation import construct_from_options, get_option_names, validate_choice
from rachel.errors import RachelError, UnsolvableError
from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.agents.base import Agent
from rachel.rl.agents.cfr import CFR
from rachel.rl.agents.dyna_q import DynaQ
from rachel.rl.agents.neural_q import NeuralQ
from rachel.rl.agents.ppo import PPO
from rachel.rl.agents.presets import PRESETS
from rachel.rl.agents.q_learning import QLearning
from rachel.rl.agents.tabular import has_few_states
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.information import has_hidden_information

AGENTS: dict[str, type[Agent]] = {
    agent.command_name: agent for agent in (NeuralQ, QLearning, DynaQ, PPO, CFR, AlphaZero)
}


def choose_agent(env_factory: EnvFactory, parameters: Collection[str] = ()) -> tuple[str, str]:
    """Return the name of an agent that suits the env and accepts `parameters`, and the reason for the choice."""
    if env_factory.spaces.action.continuous_dim:
        return "ppo", "the actions are continuous"
    if has_hidden_information(env_factory):
        if set(parameters) <= set(get_option_names(CFR)):
            try:
                build_game_tree(env_factory)
            except UnsolvableError:
                return "ppo", "the game has hidden information and its tree is too large for CFR"
            return "cfr", "the game has hidden information and its tree is small enough"
        if set(parameters) <= set(get_option_names(PPO)):
            return "ppo", "the game has hidden information and the parameters are PPO's"
    elif _can_search(env_factory, parameters) and not has_few_states(env_factory):
        return "alphazero", "the game has perfect information and is too large for a table"
    if env_factory.spaces.slots:
        return "neural-q", "the observation is a row of slots"
    if not has_few_states(env_factory):
        return "neural-q", "observations seldom repeat"
    if not set(parameters) <= set(get_option_names(QLearning)) and set(parameters) <= set(get_option_names(NeuralQ)):
        return "neural-q", "the parameters are a network's"
    return "q-learning", "the states are few"


def _can_search(env_factory: EnvFactory, parameters: Collection[str]) -> bool:
    """Self-play with search is too slow for uncompiled rules."""
    accepts_parameters = set(parameters) <= set(get_option_names(AlphaZero))
    return env_factory.spaces.players > 1 and accepts_parameters and env_factory.compiled


def make_agent(name: str, parameters: Mapping[str, object], preset: str | None = None) -> Agent:
    validate_choice("agent", name, AGENTS)
    if preset is None:
        return construct_from_options(AGENTS[name], parameters)
    validate_choice("preset", preset, PRESETS)
    if AGENTS[name] is not NeuralQ:
        raise RachelError(f"The preset {preset!r} is for the agent neural-q.")
    return construct_from_options(NeuralQ, PRESETS[preset] | dict(parameters))
