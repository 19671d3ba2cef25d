"""How often each action is legal and chosen, and which are never legal, never worth playing or nearly always best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from rachel.core.jit import Array
from rachel.games.game import Game
from rachel.games.sampling import get_sample_size, iter_sample_states
from rachel.rl.analysis.players import StrongPlayer
from rachel.rl.analysis.policies import OverridePolicy
from rachel.rl.analysis.results import ActionResult, ActionVerdict
from rachel.rl.analysis.sampling import Sample, Sampler, merge_samples
from rachel.rl.analysis.skill import play_match, select_rotating_seat
from rachel.rl.analysis.statistics import CONCLUSION_ALPHA, Measurement, estimate_mean, estimate_ratio, is_greater
from rachel.rl.envs.factory import EnvFactory

_DOMINANT_RATE, _MIN_DOMINANT_BOUND = 0.9, 0.8
_DEAD_RATIO, _MAX_DEAD_BOUND_RATIO = 0.1, 0.25  # relative to the rate at which random play chooses the action
_MAX_LOSS_RATIO = 0.25
_MAX_TESTED_ACTIONS = 8


def measure_actions(
    env_factory: EnvFactory, player: StrongPlayer, strong_samples: Sequence[Sample], random: Sample
) -> list[ActionResult]:
    results = [
        ActionResult(action, name, *_estimate_rates(strong_samples, action), *_estimate_rates([random], action))
        for action, name in enumerate(get_action_names(env_factory))
    ]
    return [_apply_certain_verdict(result, player) for result in results]


def add_sampled_verdicts(
    results: list[ActionResult], sampler: Sampler, player: StrongPlayer, samples: Sequence[Sample], seconds: float
) -> list[ActionResult]:
    """Add verdicts on the actions that `player` nearly always or never chooses in `samples`, its self-play.

    An agent may prefer an action for no reason. So a copy that does the opposite must get a lower return.
    Rare exceptions may decide games, as holding does in Pig. So a copy that makes none must lose far less.
    """
    results, strong = list(results), merge_samples(samples)
    candidates = [
        (result, verdict) for result in results if not result.verdict if (verdict := _propose_verdict(result))
    ]
    if player.exact:  # it plays such an action somewhere
        candidates = [each for each in candidates if each[1] is not ActionVerdict.NEVER_WORTH_PLAYING]
    candidates.sort(key=lambda candidate: -candidate[0].legal_rate.mean)
    if untested_count := len(candidates[_MAX_TESTED_ACTIONS:]):
        player.notes.append(f"{untested_count:,} more actions are nearly always or never chosen, but were not tested.")
    candidates, baseline = candidates[:_MAX_TESTED_ACTIONS], strong.games.returns.mean(axis=1)

    def play_override(action: int, is_forced: bool) -> Array:
        policies = [OverridePolicy(policy, action, is_forced) for policy in player.policies]
        match = play_match(sampler, policies, player.policies, seconds / (2 * len(candidates)))
        return select_rotating_seat(match.games.returns)

    for result, verdict in candidates:
        is_dominant = verdict is ActionVerdict.NEARLY_ALWAYS_BEST
        opposing = play_override(result.action, not is_dominant)
        if is_greater(baseline, opposing, CONCLUSION_ALPHA / len(candidates)):
            conforming_loss = baseline.mean() - play_override(result.action, is_dominant).mean()
            if conforming_loss < _MAX_LOSS_RATIO * (baseline.mean() - opposing.mean()):
                results[result.action] = replace(result, verdict=verdict)
    return results


def get_action_names(env_factory: EnvFactory) -> list[str]:
    """Use `name_action` for each action that has the same name in all sampled states where it is legal."""
    game, count = env_factory.game, env_factory.spaces.action.count
    names: list[set[str]] = [set() for _ in range(count)]
    if game and type(game._definition).name_action is not Game.name_action:
        with suppress(Exception):  # play reports an error in the rules
            for state in islice(iter_sample_states(game), get_sample_size(count)):
                for action in (action for action in range(count) if game.legal(state, action)):
                    names[action].add(str(game.name_action(state, action)))
    declared = dict(enumerate(game.action_names or () if game else ()))
    return [
        str(declared.get(action, each.pop() if len(each) == 1 else f"action {action}"))
        for action, each in enumerate(names)
    ]


def _estimate_rates(samples: Sequence[Sample], action: int) -> tuple[Measurement, Measurement | None]:
    """Return how often the action is legal, and chosen. The intervals include the differences between samples."""
    game_count, rates = sum(len(sample.games.lengths) for sample in samples), []
    for successes, trials in (
        np.array([(each.actions.legal[:, action], each.actions.steps[:, 0]) for each in samples]).swapaxes(0, 1),
        np.array([(each.actions.chosen[:, action], each.actions.offered[:, action]) for each in samples]).swapaxes(
            0, 1
        ),
    ):
        rate, totals = estimate_ratio(successes.ravel(), trials.ravel(), game_count), trials.sum(axis=1)
        if rate and np.count_nonzero(totals) > 1:
            margin = estimate_mean([successes.sum(axis=1)[totals > 0] / totals[totals > 0]]).margin
            low, high = min(rate.low, rate.mean - margin), max(rate.high, rate.mean + margin)
            rate = Measurement(rate.mean, max(low, 0.0), min(high, 1.0))
        rates.append(rate)
    assert rates[0] is not None  # every game has a step
    return rates[0], rates[1]


def _apply_certain_verdict(result: ActionResult, player: StrongPlayer) -> ActionResult:
    action, exact = result.action, player.exact
    if exact is None:
        is_legal = result.legal_rate.mean > 0 or result.random_legal_rate.mean > 0
        return result if is_legal else replace(result, verdict=ActionVerdict.NEVER_LEGAL)
    for verdict, mask in (
        (ActionVerdict.NEVER_LEGAL, ~exact.is_legal),
        (ActionVerdict.NEVER_WORTH_PLAYING, exact.is_never_needed),
        (ActionVerdict.NEARLY_ALWAYS_BEST, exact.is_always_best),
    ):
        if mask[action]:
            return replace(result, verdict=verdict, verdict_exact=True)
    return result


def _propose_verdict(result: ActionResult) -> ActionVerdict | None:
    rate, random_rate = result.chosen_rate, result.random_chosen_rate
    if rate is None or random_rate is None:
        return None
    if rate.mean >= _DOMINANT_RATE and rate.low >= _MIN_DOMINANT_BOUND:
        return ActionVerdict.NEARLY_ALWAYS_BEST
    if rate.mean <= _DEAD_RATIO * random_rate.mean and rate.high <= _MAX_DEAD_BOUND_RATIO * random_rate.mean:
        return ActionVerdict.NEVER_WORTH_PLAYING
    return None
