"""Analyzing several variants of a game's rules, one on each core."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

import cloudpickle
from joblib import effective_n_jobs

from rachel.core.validation import validate_float
from rachel.errors import RachelError
from rachel.rl.analysis.analysis import analyze_game, validate_analyzable
from rachel.rl.analysis.results import GameAnalysis
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.policies import PolicyLike
from rachel.rl.sweeps.runs import WORKER_DIED_MESSAGE, run_in_processes, serialize_env


def analyze_variants(
    variants: Mapping[str, EnvFactory],
    agent: PolicyLike | None,
    seconds: float,
    seed: int,
    progress: Callable[[str], object],
) -> tuple[dict[str, GameAnalysis], dict[str, str]]:
    """Return the analyses and the error messages, by label. Variants that wait for a core share `seconds`."""
    validate_float("seconds", seconds, 0, exclusive_minimum=True)
    job_count, labels = min(effective_n_jobs(-1), len(variants)), list(variants)
    seconds /= math.ceil(len(variants) / job_count)
    for env_factory in variants.values():
        validate_analyzable(env_factory)
    payloads = [serialize_env(env_factory.make or env_factory.env, {}) for env_factory in variants.values()]
    analyze, outputs = partial(_analyze_variant, agent=agent, seconds=seconds, seed=seed), {}
    progress(f"0 of {len(labels)} variants")
    with closing(run_in_processes(analyze, payloads, job_count)) as results:
        for index, output in results:
            outputs[labels[index]] = output or WORKER_DIED_MESSAGE
            progress(f"{len(outputs)} of {len(labels)} variants")
    analyses = {label: output for label in labels if isinstance(output := outputs[label], GameAnalysis)}
    return analyses, {label: output for label in labels if isinstance(output := outputs[label], str)}


def _analyze_variant(payload: bytes, agent: PolicyLike | None, seconds: float, seed: int) -> GameAnalysis | str:
    """An error is returned as its message, so that the other variants continue."""
    try:
        return analyze_game(resolve_env(*cloudpickle.loads(payload)), agent, seconds, seed=seed)
    except RachelError as error:
        return str(error)
