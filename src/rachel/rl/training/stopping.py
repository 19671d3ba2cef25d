"""The automatic budget: rounds double in length until `decide_stopping` finds no reason to continue."""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array
from rachel.rl.envs.policies import Policy, RandomPolicy, ZeroActionPolicy
from rachel.rl.training.comparison import Z_THRESHOLD, Evaluator, compute_paired_z_score

# Both are fractions of the policy's distance from the random policy.
_MIN_RELATIVE_GAIN = 0.002
_LARGE_RELATIVE_GAIN = 0.03


class StoppingDecision(NamedTuple):
    should_continue: bool
    beats_random: bool | None = None  # None if it was not measured
    improved: bool = False  # significantly better than the best policy of the earlier rounds
    regressed: bool = False  # significantly worse


def decide_stopping(evaluator: Evaluator, policy: Policy, previous_best: Policy | None) -> StoppingDecision:
    """Continue after the first round, and after a later one for any of the four reasons below."""
    episodes = evaluator.get_episode_count(0.1, minimum=20)

    # 1. The policy is no better than the random policy.
    scores, random_scores = _score_against_random(evaluator, policy, episodes)
    beats_random: bool | None = compute_paired_z_score(scores, random_scores) > Z_THRESHOLD
    if beats_random and evaluator.env_factory.spaces.action.continuous_dim:  # with a control cost, action 0 does too
        zero_scores = evaluator.score_policy(ZeroActionPolicy(), len(scores), evaluator.trained_steps)
        beats_random = compute_paired_z_score(scores, zero_scores) > Z_THRESHOLD
    if evaluator.hidden_information and not beats_random:
        beats_random = None  # an equilibrium may only tie with the random policy, as in rock-paper-scissors
    if previous_best is None:
        return StoppingDecision(True, beats_random)

    # 2. It is significantly better than the previous best.
    distance = np.abs(scores - random_scores).mean(axis=0)
    margins = _MIN_RELATIVE_GAIN * np.minimum(distance, np.abs(scores).mean(axis=0))
    new, old = evaluator.score_pair(policy, previous_best, episodes)
    improved = compute_paired_z_score(new, old, margins) > Z_THRESHOLD

    # 3. The comparison is too noisy to rule out a large gain.
    gains, large_gain = new[:, 0] - old[:, 0], _LARGE_RELATIVE_GAIN * distance[0]
    inconclusive = gains.mean() + gains.std() / np.sqrt(len(gains)) > large_gain

    # 4. The return may be well below the env's reward_threshold.
    lower_bound = max(each.mean() - Z_THRESHOLD * each.std() / np.sqrt(len(each)) for each in (new[:, 0], old[:, 0]))
    below_threshold = lower_bound + large_gain < evaluator.env_factory.reward_threshold

    should_continue = bool(beats_random is False or improved or inconclusive or below_threshold)
    # With hidden information, the winner of a match may be the more exploitable policy.
    regressed = not evaluator.hidden_information and compute_paired_z_score(old, new) > Z_THRESHOLD
    return StoppingDecision(should_continue, beats_random, improved, regressed)


def _score_against_random(evaluator: Evaluator, policy: Policy, max_episodes: int) -> tuple[Array, Array]:
    """Random episodes can be very long, so play a small sample first, and a larger one only if it is inconclusive."""
    episodes = min(max_episodes, evaluator.get_episode_count(0.05, minimum=20, length=evaluator.max_steps))
    scores = evaluator.score_pair(policy, RandomPolicy(), episodes)
    if abs(compute_paired_z_score(*scores)) <= Z_THRESHOLD and episodes < max_episodes:
        return evaluator.score_pair(policy, RandomPolicy(), min(max_episodes, 20 * episodes))
    return scores
