"""Execute a sweep's runs, with joblib on local cores or on a Dask cluster."""

import copyreg
import dataclasses
import platform
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from rachel.core.serialization import model_file
from rachel.core.validation import import_extra
from rachel.errors import RachelError
from rachel.games import BUILT_IN_GAMES
from rachel.games.openspiel import OPENSPIEL_PREFIX
from rachel.rl.agents.registry import make_agent
from rachel.rl.compiler.dependencies import is_library
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.loader import load_from_file, split_reference
from rachel.rl.evaluation.evaluation import evaluate

_CONNECT_TIMEOUT = 4  # seconds
_WORKER_TIMEOUT = 30
WORKER_DIED_MESSAGE = "Its worker process died, twice."

# A dataclass is pickled by value. Its fields' MISSING must stay the singleton, or the rules do not compile in a worker.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (getattr, (dataclasses, "MISSING")))


@dataclass(frozen=True)
class Task:
    key: str
    env: bytes  # from `serialize_env`
    agent: str
    parameters: dict[str, Any]
    seed: int
    steps: int | None
    episodes: int | None


class TaskResult(NamedTuple):
    key: str
    metrics: dict[str, object]  # only "error" if the run failed
    model: bytes = b""  # the model file


def make_env_portable(env: object) -> object:
    """Return a form of `env` that resolves on a worker without the user's files and registered ids."""
    if not isinstance(env, str) or env.lower() in BUILT_IN_GAMES or env.startswith(OPENSPIEL_PREFIX):
        return env
    if reference := split_reference(env):
        return load_from_file(*reference)
    spec = gymnasium.spec(resolve_env(env).env.spec.id)
    if isinstance(spec.entry_point, str):
        if _is_installed(spec.entry_point.partition(":")[0]):
            return env
        spec = replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return partial(gymnasium.make, spec, disable_env_checker=True)


def serialize_env(env: object, options: dict[str, Any]) -> bytes:
    """Pickle `env` and `options`, with the user's modules by value."""
    registered = cloudpickle.list_registry_pickle_by_value()
    user_modules = [
        module
        for name, module in list(sys.modules.items())
        if getattr(module, "__name__", None) == name and name not in registered and not _is_installed(name)
        if str(vars(module).get("__file__")).endswith(".py")
    ]
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((env, options))
    except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
        raise RachelError(
            f"The env or an option cannot be sent to workers ({error}). Pass a class or a function that makes it."
        ) from error
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)


def run_task(task: Task) -> TaskResult:
    """Train and evaluate one agent. An exception is returned in the result, so that the other runs continue."""
    start_time = time.monotonic()
    try:
        env_factory = resolve_env(*cloudpickle.loads(task.env))
        agent = make_agent(task.agent, task.parameters | {"seed": task.seed}).learn(env_factory, task.steps)
        evaluation = evaluate(agent, env_factory, task.episodes)
    except Exception as error:
        return TaskResult(task.key, {"error": f"{type(error).__name__}: {error}"})
    points = agent.history[:: -max(len(agent.history) // 100, 1)][::-1]
    curve = {name: [point[name] for point in points] for name in ("steps", "running_return", "running_length")}
    metrics = {name: getattr(evaluation, name) for name in ("mean_return", "mean_length", "capped")}
    metrics |= {"steps": agent.steps, "seconds": time.monotonic() - start_time, "curve": curve}
    return TaskResult(task.key, metrics, model_file.to_bytes(agent))


def run_in_processes[Input, Output](
    function: Callable[[Input], Output], inputs: Sequence[Input], jobs: int
) -> Generator[tuple[int, Output | None]]:
    """Yield each input's index and output, in completion order. The output is None if its worker died twice.

    After a worker dies, the dispatched inputs are retried one at a time.
    """
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    pending, retry_count = dict(enumerate(inputs)), 0
    while pending:
        batch = list(pending)[: 1 if retry_count else None]
        calls = (delayed(_call_with_index)(function, index, inputs[index]) for index in batch)
        try:
            for index, output in Parallel(jobs, return_as="generator_unordered", batch_size=1)(calls):
                del pending[index]
                yield index, output
            retry_count = max(retry_count - 1, 0)
        except TerminatedWorkerError:
            if retry_count:
                del pending[batch[0]]
                yield batch[0], None
            retry_count = retry_count - 1 if retry_count else 2 * effective_n_jobs(jobs)  # joblib's `pre_dispatch`


def _call_with_index[Input, Output](
    function: Callable[[Input], Output], index: int, value: Input
) -> tuple[int, Output]:
    return index, function(value)


def run_locally(tasks: list[Task], jobs: int) -> Generator[TaskResult]:
    """Yield results in completion order."""
    with closing(run_in_processes(run_task, tasks, jobs)) as results:
        for index, result in results:
            yield result or TaskResult(tasks[index].key, {"error": WORKER_DIED_MESSAGE})


def run_on_dask(tasks: list[Task], address: str) -> Generator[TaskResult]:
    """Yield results in completion order. Dask reschedules a dead worker's tasks, up to its `allowed-failures`.

    It then raises `KilledWorker` for the tasks that were only queued on that worker too, so each is retried alone.
    """
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RachelError(
            f"Cannot reach a Dask scheduler at {address}. Check the address, or start one with `dask scheduler`."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT)
        except TimeoutError as error:
            raise RachelError(f"The scheduler at {address} has no workers. Start one: dask worker {address}") from error
        release = _get_release()
        _validate_releases(client.run(_create_release_reader()), release)
        batches = [tasks]
        while batches:
            batch = batches.pop()
            task_by_future = dict(
                zip(client.map(_run_on_worker, batch, pure=False, release=release), batch, strict=True)
            )
            for future in distributed.as_completed(list(task_by_future), loop=client.loop):
                task = task_by_future.pop(future)
                try:
                    yield future.result()
                except Exception as error:
                    if isinstance(error, distributed.KilledWorker) and len(batch) > 1:
                        batches.append([task])
                    else:
                        yield TaskResult(task.key, {"error": f"{type(error).__name__}: {error}"})
                future.release()


def _run_on_worker(task: Task, release: str) -> TaskResult:
    """`run_task`, but a worker that joined after the sweep started is checked too."""
    _validate_releases({platform.node(): _get_release()}, release)
    return run_task(task)


@cache
def _get_release() -> str:
    return _create_release_reader()()


def _create_release_reader() -> Callable[[], str]:
    """Return a function that is pickled by value, so that it runs on a worker with any release of Rachel or none."""

    def get_release() -> str:
        import hashlib
        import importlib.util
        from pathlib import Path

        if importlib.util.find_spec("rachel") is None:
            return "no Rachel"
        package = importlib.import_module("rachel")
        paths = sorted(Path(str(package.__file__)).parent.rglob("*.py"), key=lambda path: path.parts)
        digest = hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()
        return f"Rachel {package.__version__} (sources {digest[:8]})"

    return get_release


def _validate_releases(releases: dict[str, str], expected: str) -> None:
    """`releases` is by worker address. Other code would store its results under this release's cache keys."""
    if mismatches := [f"{address} has {release}" for address, release in releases.items() if release != expected]:
        others = f", and {len(mismatches) - 3:,} more differ" if len(mismatches) > 3 else ""
        raise RachelError(
            f"Every Dask worker needs {expected}, but the worker {', '.join(mismatches[:3])}{others}. "
            "Install the same release there, and restart the worker."
        )


def _is_installed(module_name: str) -> bool:
    """Return whether a worker can import this loaded module itself."""
    package = module_name.partition(".")[0]
    return package == "rachel" or (package in sys.modules and is_library(sys.modules[package]))
