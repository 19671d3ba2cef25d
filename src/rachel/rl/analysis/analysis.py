"""`rachel.analyze_game`: a game's balance, length, skill and actions, from its rules alone."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rachel.core.jit import Array
from rachel.core.validation import validate_float, validate_int
from rachel.errors import RachelError
from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.analysis.actions import add_sampled_verdicts, measure_actions
from rachel.rl.analysis.balance import apply_computed_returns, summarize_play
from rachel.rl.analysis.conclusions import format_conclusions, format_limitations
from rachel.rl.analysis.players import Budget, StrongPlayer, create_strong_player
from rachel.rl.analysis.results import GameAnalysis
from rachel.rl.analysis.sampling import Games, Sample, Sampler, merge_samples
from rachel.rl.analysis.search import add_search, challenge_with_search
from rachel.rl.analysis.skill import play_ladder
from rachel.rl.analysis.statistics import RANDOM_PLAY_ALPHA, STRONG_PLAY_ALPHA
from rachel.rl.compiler.checks import validate_determinism
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.policies import JointPolicy, Policy, PolicyLike, RandomPolicy, TrainedPolicy
from rachel.rl.evaluation.opponents import resolve_policy
from rachel.rl.game_tree.information import has_hidden_information

_MIN_STEP_LIMIT, _MAX_STEP_LIMIT, _STEP_LIMIT_FACTOR = 1000, 10_000, 10
_PILOT_GAMES, _MAX_STRONG_GAMES, _MAX_RANDOM_GAMES = 168, 150_000, 500_000
_OPENING_COUNT = 2000  # the distinct random openings to aim for
_RESERVED_FRACTION = 0.3  # of the budget, for play after the strong player is ready


def analyze_game(
    game: object,
    agent: PolicyLike | None = None,
    seconds: float = 30,
    *,
    seed: int = 0,
    progress: Callable[[str], object] = str,
) -> GameAnalysis:
    """Measure a game under random play and strong play, in about `seconds` after compiling.

    The strong player is `agent`, which is any policy that `evaluate` takes, or else the best that suits the game.
    `progress` receives the name of each phase.
    """
    validate_float("seconds", seconds, 0, exclusive_minimum=True)
    validate_int("seed", seed, 0)
    env_factory = resolve_env(game)
    validate_analyzable(env_factory)
    supplied = None if agent is None else resolve_policy(agent, env_factory, "agent")
    if isinstance(supplied, TrainedPolicy):
        env_factory.adopt_encoding(supplied.spaces)
    validate_determinism(env_factory.runner)
    supplied = agent if isinstance(agent, AlphaZero) else supplied  # its search is sized to the budget later
    return env_factory.run_with_widening(lambda: _analyze_game(env_factory, supplied, seconds, seed, progress))


def validate_analyzable(env_factory: EnvFactory) -> None:
    if not env_factory.spaces.action.count:
        raise RachelError(
            f"An analysis needs discrete actions, but {env_factory.name} has {env_factory.spaces.action.space}."
        )


def _analyze_game(
    env_factory: EnvFactory, supplied: Policy | None, seconds: float, seed: int, progress: Callable[[str], object]
) -> GameAnalysis:
    game, sampler = env_factory.game, Sampler(env_factory, seed, _MAX_STEP_LIMIT)
    progress("compiling")
    if env_factory.compiled:  # the budget excludes compiling the rules and the sampler's kernels
        sampler.sample_games(RandomPolicy(), 0, 1)
    budget = Budget(seconds)
    pilot = sampler.sample_games(RandomPolicy(), 0.02 * seconds, _PILOT_GAMES).games
    sampler.max_steps = _choose_step_limit(pilot, game.max_steps if game else None)
    progress("finding a strong player")
    player = create_strong_player(env_factory, supplied, budget, seed)
    budget.reserve(_RESERVED_FRACTION)
    player = add_search(sampler, player, budget)
    player, search_player, search_match = challenge_with_search(sampler, player, budget)
    progress("playing the ladder")
    opening = _choose_opening_length(sampler, player, pilot, 0.02 * budget.remaining)
    ladder = play_ladder(sampler, player, 0.2 * budget.remaining)
    if opening:
        policies = [JointPolicy([policy] * env_factory.spaces.players, opening) for policy in player.policies]
        player = replace(player, policies=[*policies])
    progress("sampling strong play")
    budget.reserve(_RESERVED_FRACTION)  # the ladder's smallest samples can overrun
    samples = _sample_self_play(sampler, player, opening, 0.35 * budget.remaining)
    progress("sampling random play")
    budget.reserve(_RESERVED_FRACTION / 2)
    random = sampler.sample_games(RandomPolicy(), 0.75 * budget.remaining, _MAX_RANDOM_GAMES)
    progress("testing the actions")
    actions = measure_actions(env_factory, player, samples, random)
    # A weak player's preferences say nothing about the actions.
    if ladder[-1].against_random.is_stronger and not player.is_undertrained:
        actions = add_sampled_verdicts(actions, sampler, player, samples, max(0.9 * budget.remaining, 0.05 * seconds))
    strong = summarize_play(samples, STRONG_PLAY_ALPHA, has_repeats=opening > 0)
    analysis = GameAnalysis(
        env=env_factory.name,
        method=player.method,
        strong_player=player.description,
        strong=apply_computed_returns(strong, merge_samples(samples).games, player),
        random=summarize_play([random], RANDOM_PLAY_ALPHA),
        ladder=ladder,
        search_player=search_player,
        search_match=search_match,
        actions=actions,
        max_steps=sampler.max_steps,
        step_name=game.step_name if game else "step",
        seconds=budget.elapsed,
    )
    notes = [*(game.get_warnings() if game else ()), *player.notes, *format_limitations(analysis, opening)]
    return replace(analysis, conclusions=format_conclusions(analysis), notes=notes)


def _choose_step_limit(pilot: Games, game_limit: int | None) -> int:
    """Return the steps after which a game counts as never ending. The game's own limit comes first."""
    if game_limit and game_limit < _MAX_STEP_LIMIT:
        return game_limit + 1
    longest = int(pilot.lengths[~pilot.unfinished].max(initial=1))
    return int(np.clip(float(f"{_STEP_LIMIT_FACTOR * longest:.1g}"), _MIN_STEP_LIMIT, _MAX_STEP_LIMIT))


def _choose_opening_length(sampler: Sampler, player: StrongPlayer, pilot: Games, seconds: float) -> int:
    """Return how many random steps begin each game. They are needed if an agent keeps repeating a few games."""
    env_factory = sampler.env_factory
    if player.returns or env_factory.spaces.players == 1 or has_hidden_information(env_factory):
        return 0
    sample = sampler.sample_games(player.policies[0], seconds, _PILOT_GAMES)
    distinct_count = sample.games.count_distinct()
    if 3 * distinct_count > len(sample.games.lengths) or 2 * distinct_count > pilot.count_distinct():
        return 0
    if distinct_count > len(np.unique(sample.games.hashes)):  # chance decides the result of equal games
        return 0
    branching = max(sample.actions.legal.sum() / sample.actions.steps.sum(), 2)
    return int(min(math.ceil(math.log(_OPENING_COUNT, branching)), pilot.lengths.mean() // 3))


def _sample_self_play(sampler: Sampler, player: StrongPlayer, opening: int, seconds: float) -> list[Sample]:
    def filter_decisions(batch: EnvBatch, mask: Array) -> Array:
        if player.exact:
            return player.exact.filter_decisions(batch, mask)
        return mask & (batch.statistics.lengths >= opening)

    return sampler.sample_each(player.policies, seconds, _MAX_STRONG_GAMES, filter_decisions)
