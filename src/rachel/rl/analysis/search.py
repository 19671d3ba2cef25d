"""Sizing a tree search to the time budget, and matching trained agents against one."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.analysis.players import Budget, StrongPlayer
from rachel.rl.analysis.results import MatchResult
from rachel.rl.analysis.sampling import Sampler
from rachel.rl.analysis.skill import play_match, summarize_match
from rachel.rl.game_tree.information import detect_information
from rachel.rl.search.mcts import MCTS, SearchPolicy

_MIN_SIMULATIONS, _MAX_SIMULATIONS = 16, 1000
# The search is sized to play enough games to show a seat advantage of 3 points, in its share of the remaining time.
_SELF_PLAY_GAMES, _SELF_PLAY_FRACTION = 5000, 0.23
_MIN_SELF_PLAY_GAMES = 150  # in a slow game, these take precedence over _MIN_SIMULATIONS
_TIMING_GAMES = 40


def add_search(sampler: Sampler, player: StrongPlayer, budget: Budget) -> StrongPlayer:
    """Replace AlphaZero agents, whose networks alone are weak, by their searches."""
    agents = [policy for policy in player.policies if isinstance(policy, AlphaZero)]
    if not agents:
        return player
    simulations = min(_choose_simulations(sampler, agents[0].create_search_policy, budget), agents[0].simulations)
    return replace(
        player,
        description=f"{player.description}, searching with {simulations:,} simulations",
        policies=[agent.create_search_policy(simulations) for agent in agents],
    )


def _choose_simulations(sampler: Sampler, create_search: Callable[[int], SearchPolicy], budget: Budget) -> int:
    with budget.exclude():
        sampler.sample_games(create_search(1), 0, 1)  # compiles the search
    start_time = time.monotonic()
    games = sampler.sample_games(create_search(_MIN_SIMULATIONS), 0.03 * budget.remaining, _TIMING_GAMES).games
    game_seconds = (time.monotonic() - start_time) / len(games.lengths)
    affordable = _MIN_SIMULATIONS * _SELF_PLAY_FRACTION * budget.remaining / (_SELF_PLAY_GAMES * game_seconds)
    minimum = np.clip(affordable * _SELF_PLAY_GAMES / _MIN_SELF_PLAY_GAMES, 2, _MIN_SIMULATIONS)
    return int(np.clip(affordable, minimum, _MAX_SIMULATIONS))


def challenge_with_search(
    sampler: Sampler, player: StrongPlayer, budget: Budget
) -> tuple[StrongPlayer, str | None, MatchResult | None]:
    """Return the search if it beats the agents. Otherwise return `player`, and any search's name and result."""
    env_factory = sampler.env_factory
    is_searchable = env_factory.compiled and env_factory.spaces.players > 1
    if player.method != "trained" or not is_searchable or detect_information(env_factory).is_hidden:
        return player, None, None
    search = MCTS(_choose_simulations(sampler, lambda count: MCTS(count, seed=0), budget), seed=0)
    games = play_match(sampler, [search] * len(player.policies), player.policies, 0.15 * budget.remaining).games
    match = summarize_match("strong", games)
    if match.is_stronger:
        description = f"a tree search with {search.simulations:,} simulations, which beat {player.description}"
        return StrongPlayer("search", description, [search]), None, None
    return player, f"mcts:{search.simulations}", match
