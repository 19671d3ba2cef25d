"""`rachel.sweep`: compare an agent's parameters and a game's options over several seeds."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import batched, product
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rachel.core.files import PathLike, check_writable, to_json, write_atomically, write_csv
from rachel.core.jit.cache import compute_hash
from rachel.core.serialization.model_file import load
from rachel.core.statistics import Estimate, compute_mean_interval
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.rl.agents.base import Agent
from rachel.rl.agents.registry import choose_agent, make_agent
from rachel.rl.envs.factory import resolve_env
from rachel.rl.evaluation.evaluation import Evaluation, evaluate
from rachel.rl.sweeps.identity import hash_env, hash_release
from rachel.rl.sweeps.runs import Task, make_env_portable, run_locally, run_on_dask, serialize_env

MAX_RUNS = 100_000
_TEST_SEED = 1  # runs are ranked on the episodes of seed 0

type Record = dict[str, Any]


@runtime_checkable
class Distribution(Protocol):
    def rvs(self, *, random_state: np.random.Generator) -> float: ...


@dataclass(frozen=True)
class Setting:
    """One combination of values, and its successful runs. Intervals are across seeds."""

    options: Record
    parameters: Record
    runs: list[Record]
    returns: Estimate
    lengths: Estimate

    @property
    def label(self) -> str:
        items = [*self.options.items(), *self.parameters.items()]
        texts = [f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in items]
        return ", ".join(texts) or "defaults"


@dataclass(frozen=True)
class Sweep:
    agent: str
    runs: list[Record]  # ordered by setting, then by seed
    ranking: list[Setting]  # best first
    reused: int  # the number of runs read from disk
    best: Agent | None  # the best seed's agent of the best setting, or None if every run failed
    best_score: Evaluation | None  # on episodes that the ranking did not use

    @property
    def failed(self) -> list[Record]:
        return [run for run in self.runs if "error" in run]

    def as_dict(self) -> Record:
        ranking = [
            {"options": setting.options, "parameters": setting.parameters, "seeds": len(setting.runs)}
            | {"mean_return": setting.returns.mean, "return_interval": setting.returns[1:]}
            | {"mean_length": setting.lengths.mean, "length_interval": setting.lengths[1:]}
            for setting in self.ranking
        ]
        runs = [{name: value for name, value in run.items() if name not in ("curve", "seconds")} for run in self.runs]
        best = self.best_score and self.best_score.as_dict()
        return {"agent": self.agent, "ranking": ranking, "best": best, "runs": runs}


def sweep(
    env: object,
    *,
    out: PathLike,
    options: Mapping[str, object] | None = None,
    parameters: Mapping[str, object] | None = None,
    agent: str | None = None,
    steps: int | None = None,
    seeds: int = 3,
    samples: int | None = None,
    seed: int = 0,
    episodes: int | None = None,
    jobs: int = -1,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Train on every combination of the lists in `options` (the game's) and `parameters` (the agent's).

    With `samples`, draw that many combinations at random instead; a value may then be a SciPy distribution.
    Each run is saved in the directory `out` when it finishes, and a repeated call executes only the missing runs.
    `progress(completed, total)` is called with the run counts.
    """
    options, parameters, output_directory = options or {}, parameters or {}, Path(out)
    validate_int("seeds", seeds, 1, MAX_RUNS)
    validate_int("seed", seed, 0)
    for name, count in ("steps", steps), ("samples", samples), ("episodes", episodes), ("jobs", abs(jobs)):
        validate_int(name, 1 if count is None else count)
    if "seed" in parameters:
        raise RachelError("A sweep sets each agent's seed itself. Use seeds for how many, and seed for the first.")
    env, settings = make_env_portable(env), _generate_settings(options, parameters, samples, seeds, seed)
    variants = {repr(env_options): env_options for env_options, _ in settings}
    factories = {key: resolve_env(env, env_options) for key, env_options in variants.items()}
    first_factory = next(iter(factories.values()))
    agent = agent or choose_agent(first_factory, parameters)[0]
    for _, agent_parameters in settings:  # validate every setting before the first run
        untrained_agent = make_agent(agent, agent_parameters)
    untrained_agent.validate_env(first_factory)

    payloads = {key: serialize_env(env, env_options) for key, env_options in variants.items()}
    identities = {key: hash_env(factory.env) for key, factory in factories.items()}
    tasks: list[Task] = []
    runs: list[Record] = []
    for (env_options, agent_parameters), run_seed in product(settings, range(seed, seed + seeds)):
        setting = sorted(env_options.items()), agent, sorted(agent_parameters.items())
        key = compute_hash(hash_release(), identities[repr(env_options)], *setting, run_seed, steps, episodes)
        tasks.append(Task(key, payloads[repr(env_options)], agent, agent_parameters, run_seed, steps, episodes))
        runs.append({"run": key, "options": env_options, "parameters": agent_parameters, "seed": run_seed})
    metrics, reused = _collect_metrics(tasks, output_directory, jobs, scheduler, progress or (lambda *_: None))
    runs = [run | metrics[run["run"]] for run in runs]
    groups = ([run for run in group if "error" not in run] for group in batched(runs, seeds, strict=True))
    ranking = [_summarize_runs(group) for group in groups if group]
    ranking.sort(key=lambda setting: _get_sort_key(setting.returns.mean, setting.lengths.mean))
    best, best_score = None, None
    if ranking:
        best_run = min(ranking[0].runs, key=lambda run: _get_sort_key(run["mean_return"], run["mean_length"]))
        best = load(output_directory / "runs" / f"{best_run['run']}.rachel")
        best.save(output_directory / "best.rachel")
        best_score = evaluate(best, factories[repr(best_run["options"])], episodes, seed=_TEST_SEED)
    result = Sweep(agent, runs, ranking, reused, best, best_score)
    _write_tables(result, output_directory)
    return result


def _generate_settings(
    options: Mapping[str, object], parameters: Mapping[str, object], samples: int | None, seeds: int, seed: int
) -> list[tuple[Record, Record]]:
    """Return distinct (options, parameters) pairs. A larger `samples` extends the list of a smaller one."""
    values = [v.tolist() if isinstance(v, np.ndarray) else v for v in [*options.values(), *parameters.values()]]
    axes: list[Any] = [value if isinstance(value, list | range | Distribution) else [value] for value in values]
    if samples is None and any(isinstance(axis, Distribution) for axis in axes):
        raise RachelError("A range needs a number of samples to draw from it (--samples N).")
    if not all(axes):
        raise RachelError("Each option and parameter needs at least one value.")
    if (count := (samples or math.prod(map(len, axes))) * seeds) > MAX_RUNS:
        raise RachelError(f"That is {count:,} runs, and the limit is {MAX_RUNS:,}. Draw samples instead (--samples N).")
    rng = np.random.default_rng(seed)

    def draw_value(axis: Distribution | list[object] | range) -> object:
        if isinstance(axis, Distribution):
            return np.asarray(axis.rvs(random_state=rng)).item()
        return axis[rng.integers(len(axis))]

    rows = product(*axes) if samples is None else (tuple(map(draw_value, axes)) for _ in range(samples))
    return [
        (dict(zip(options, row, strict=False)), dict(zip(parameters, row[len(options) :], strict=True)))
        for row in {repr(row): row for row in rows}.values()
    ]


def _collect_metrics(
    tasks: list[Task], output_directory: Path, jobs: int, scheduler: str | None, progress: Callable[[int, int], None]
) -> tuple[dict[str, Record], int]:
    """Return each task's metrics by key, and the number that were read from disk. Failed runs are not stored."""
    run_directory, metrics = output_directory / "runs", {}
    try:
        run_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RachelError(f"Cannot write to {output_directory}: {error.strerror}.") from error
    check_writable(output_directory / "runs.csv")
    for task in tasks:
        with suppress(OSError, ValueError):
            if (run_directory / f"{task.key}.rachel").is_file():
                metrics[task.key] = json.loads((run_directory / f"{task.key}.json").read_text())
    pending, reused = [task for task in tasks if task.key not in metrics], len(metrics)
    progress(reused, len(tasks))
    results = run_on_dask(pending, scheduler) if scheduler and pending else run_locally(pending, jobs)
    with closing(results):  # a notebook keeps the traceback, which would keep the generator and its tasks alive
        for key, task_metrics, model in results:
            metrics[key] = json.loads(text := to_json(task_metrics))
            if model:  # the JSON file marks a run as finished, so it is written last
                write_atomically(run_directory / f"{key}.rachel", model)
                write_atomically(run_directory / f"{key}.json", text)
            progress(len(metrics), len(tasks))
    return metrics, reused


def _summarize_runs(runs: list[Record]) -> Setting:
    estimates = (compute_mean_interval([run[name] for run in runs]) for name in ("mean_return", "mean_length"))
    return Setting(runs[0]["options"], runs[0]["parameters"], runs, *estimates)


def _get_sort_key(mean_return: float, mean_length: float) -> tuple[float, float]:
    """Sort by descending return. Ties go to the shorter episode, or to the longer one if the return is negative."""
    return -float(f"{mean_return:.9g}"), math.copysign(mean_length, mean_return)


def _write_tables(result: Sweep, output_directory: Path) -> None:
    first_run, metric_names = result.runs[0], ["seed", "mean_return", "mean_length", "capped", "steps", "error", "run"]
    reserved = {*first_run["parameters"], *metric_names}
    names = [f"game.{name}" if name in reserved else name for name in first_run["options"]]
    names += first_run["parameters"]
    rows = [[*run["options"].values(), *run["parameters"].values(), *map(run.get, metric_names)] for run in result.runs]
    write_csv(output_directory / "runs.csv", names + metric_names, rows)
    estimates = [f"{metric}{suffix}" for metric in ("return", "length") for suffix in ("", "_low", "_high")]
    rows = [
        [rank, *entry.options.values(), *entry.parameters.values(), len(entry.runs), *entry.returns, *entry.lengths]
        for rank, entry in enumerate(result.ranking, 1)
    ]
    write_csv(output_directory / "ranking.csv", ["rank", *names, "seeds", *estimates], rows)
    write_atomically(output_directory / "sweep.json", to_json(result.as_dict(), indent=1))
