import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import rachel
from rachel.rl.sweeps.runs import make_env_portable, serialize_env

pytestmark = pytest.mark.slow

GAME_SOURCE = """import os
import rachel
import rewards

class Pick(rachel.Game):
    actions, compiled, fault = 3, False, ""

    def start(self, chance):
        return chance.integer(3)

    def move(self, state, action, chance):
        if self.fault == "crash" and os.getpid() != {parent}:
            os._exit(1)
        return state, rewards.get_reward(state == action) / (self.fault != "raise") + chance.flip(), True
"""
SMALL_SWEEP = {"steps": 3000, "episodes": 200, "agent": "q-learning"}


@pytest.fixture
def game(tmp_path):
    (tmp_path / "game").mkdir()
    (tmp_path / "game" / "rewards.py").write_text("def get_reward(is_correct):\n    return 1.0 * is_correct\n")
    (tmp_path / "game" / "pick.py").write_text(GAME_SOURCE.format(parent=os.getpid()))
    return f"{tmp_path}/game/pick.py:Pick"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real scheduler and two worker processes, in a directory that has no user's file."""
    from distributed import Client

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    popen_options = {
        "cwd": tmp_path_factory.mktemp("cluster"),
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    processes = [subprocess.Popen([*dask, "scheduler", "--port", str(port), *loopback_flags], **popen_options)]
    processes += [
        subprocess.Popen([*dask, "worker", address, "--nthreads", "1", "--no-nanny", *loopback_flags], **popen_options)
        for _ in range(2)
    ]
    try:
        with Client(address, timeout=90, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def single_worker_cluster():
    """A cluster whose one worker is restarted when it dies. Dask gives up on a task at the first death."""
    import dask
    from distributed import LocalCluster

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
    ):
        yield cluster


def read_outputs(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes()
        for pattern in ("*.csv", "*.json", "**/*.rachel")
        for file in directory.glob(pattern)
    }


def test_results_identical_across_executors(game, cluster, tmp_path):
    import joblib
    from distributed import Client
    from sklearn.datasets import make_regression
    from sklearn.model_selection import GridSearchCV

    address, workers = cluster
    search, data = (
        GridSearchCV(rachel.Ridge(), {"alpha": [1e-3, 1e3]}, n_jobs=-1),
        make_regression(100, 5, random_state=0),
    )
    with Client(address), joblib.parallel_config("dask"):
        assert search.fit(*data).best_params_ == {"alpha": 1e-3}

    settings = SMALL_SWEEP | {
        "agent": "neural-q",
        "parameters": {"gamma": [0.5, 0.9], "hidden": [4, (8, 8)]},
        "seeds": 3,
    }
    for jobs in 1, 2:
        rachel.sweep(game, out=tmp_path / str(jobs), jobs=jobs, **settings)
    result = rachel.sweep(
        game,
        out=tmp_path / "dask",
        scheduler=address,
        progress=lambda completed, _: completed == 3 and workers[0].kill(),
        **settings,
    )
    assert (len(result.runs), result.failed, workers[0].wait(10)) == (12, [], -signal.SIGKILL)
    assert len(read_outputs(tmp_path / "1")) == 16
    assert read_outputs(tmp_path / "1") == read_outputs(tmp_path / "2") == read_outputs(tmp_path / "dask")


def test_killed_sweep_reuses_finished_runs(run_cli, tmp_path):
    arguments = ["sweep", "cards", "--set", "hand=3,4", "--param", "gamma=0.9,0.99", "--steps", "60000"]
    arguments += ["--episodes", "2000", "--jobs", "1", "--out"]
    uninterrupted = run_cli(*arguments, "uninterrupted", "--json").json
    process = subprocess.Popen([sys.executable, "-m", "rachel", *arguments, "killed"], stderr=subprocess.DEVNULL)
    while len(list(Path("killed").glob("runs/*.json"))) < 2 and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    finished_count = len(list(Path("killed").glob("runs/*.json")))
    assert 2 <= run_cli(*arguments, "killed", "--json").json["reused"] == finished_count < 12
    assert read_outputs(tmp_path / "killed") == read_outputs(tmp_path / "uninterrupted")

    # Returns tie, so shorter episodes rank first.
    assert [setting["options"]["hand"] for setting in uninterrupted["ranking"]] == [3, 3, 4, 4]
    assert uninterrupted["best"]["mean_length"] == pytest.approx(4.75, abs=0.25)
    assert uninterrupted["best"]["mean_length"] not in [run["mean_length"] for run in uninterrupted["runs"]]
    assert pd.read_csv("uninterrupted/runs.csv")[["hand", "gamma", "seed"]].drop_duplicates().shape == (12, 3)
    assert Path("uninterrupted/report.html").read_text().count("<img") == 1  # constant returns get no plot


def test_changed_source_or_setting_invalidates_runs(game, tmp_path):
    def run_sweep(**changes):
        result = rachel.sweep(game, out=tmp_path / "out", jobs=1, **SMALL_SWEEP | {"seeds": 2} | changes)
        return result.reused, round(result.ranking[0].returns.mean - 0.5)

    assert [run_sweep(), run_sweep(), run_sweep(seeds=3), run_sweep(steps=3001)] == [(0, 1), (2, 1), (2, 1), (0, 1)]
    (tmp_path / "game" / "rewards.py").write_text("def get_reward(is_correct):\n    return 2.0 * is_correct\n")
    assert run_sweep() == (0, 2)
    (tmp_path / "game" / "pick.py").write_text(
        GAME_SOURCE.format(parent=os.getpid()).replace("+ chance", "+ 1 + chance")
    )
    assert run_sweep() == (0, 3)


def test_failed_runs_are_isolated(game, tmp_path):
    result = rachel.sweep(
        game,
        out=tmp_path,
        options={"fault": ["", "raise", "crash"]},
        seeds=1,
        jobs=2,
        **SMALL_SWEEP | {"agent": "neural-q"},
    )
    assert [setting.options for setting in result.ranking] == [{"fault": ""}]
    assert "ZeroDivisionError" in result.failed[0]["error"]
    assert "died" in result.failed[1]["error"]


def test_random_search_samples_ranges_and_lists(run_cli):
    arguments = "sweep FrozenLake-v1 --param learning_rate=0.001..1 --param expected=true,false"
    arguments += " --steps 300 --episodes 5 --seeds 1 --jobs 1 --out out"
    assert "--samples" in run_cli(*arguments.split()).err
    samples = pd.DataFrame(
        run["parameters"] for run in run_cli(*arguments.split(), "--samples", 12, "--json").json["runs"]
    )
    assert 0.001 <= samples.learning_rate.min() < 0.02 < 0.2 < samples.learning_rate.max() <= 1
    assert set(samples.expected) == {True, False}
    assert run_cli(*arguments.split(), "--samples", 13, "--json").json["reused"] == 12


def test_invalid_arguments_fail_before_first_run(run_cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        invalid_arguments = {
            "--param gama=1": "Did you mean 'gamma'",
            "--set hand=3,0": "hand must be",
            "--param gamma=0.9,2": "gamma must be",
        }
        for arguments, message in (
            invalid_arguments | {f"--scheduler 127.0.0.1:{unused.getsockname()[1]}": "dask scheduler"}
        ).items():
            assert message in run_cli("sweep", "cards", "--out", "out", *arguments.split()).err
    assert not list(Path().glob("out/runs/*"))


def test_user_class_is_pickled_by_value(game, single_worker_cluster, tmp_path, monkeypatch):
    (tmp_path / "user_options.py").write_text("class UserString(str):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"fault": [__import__("user_options").UserString()]}
    result = rachel.sweep(
        game, out=tmp_path, options=options, seeds=1, scheduler=single_worker_cluster.scheduler_address, **SMALL_SWEEP
    )
    assert (len(result.runs), result.failed) == (1, [])


def test_dask_worker_crash_spares_queued_runs(game, single_worker_cluster, tmp_path):
    options = {"fault": ["crash", "", "none"]}
    result = rachel.sweep(
        game, out=tmp_path, options=options, seeds=1, scheduler=single_worker_cluster.scheduler_address, **SMALL_SWEEP
    )
    assert [run["options"]["fault"] for run in result.failed] == ["crash"]


def test_interrupt_cancels_dask_tasks(game, single_worker_cluster, tmp_path):
    task_counts = []

    def interrupt(completed, total):
        if completed:
            task_counts.append(len(single_worker_cluster.scheduler.tasks))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as _exception_info:  # keeps the traceback alive, as a notebook does
        rachel.sweep(
            game,
            out=tmp_path,
            seeds=9,
            scheduler=single_worker_cluster.scheduler_address,
            progress=interrupt,
            **SMALL_SWEEP,
        )
    deadline = time.monotonic() + 10
    while single_worker_cluster.scheduler.tasks and time.monotonic() < deadline:
        time.sleep(0.01)
    assert task_counts[0] > 0
    assert not single_worker_cluster.scheduler.tasks


DATACLASS_GAME_SOURCE = """from dataclasses import dataclass, field
import rachel

@dataclass
class State:
    history: list[int] = field(default_factory=list)
    turn: int = 0

class Append(rachel.Game):
    actions = 2

    def start(self, chance):
        return State()

    def move(self, state, action, chance):
        state.history.append(action)
        return state, action, len(state.history) == 3
"""


def test_dataclass_game_compiles_after_serialization(tmp_path):
    (tmp_path / "append_game.py").write_text(DATACLASS_GAME_SOURCE)
    serialized = serialize_env(make_env_portable(f"{tmp_path}/append_game.py:Append"), {})
    script = (
        "import pickle, sys; from rachel.rl.envs.factory import resolve_env; "
        "assert resolve_env(pickle.load(sys.stdin.buffer)[0]).compiled"
    )
    subprocess.run([sys.executable, "-c", script], input=serialized, check=True)


def test_dask_worker_with_another_release_is_refused(game, single_worker_cluster, tmp_path):
    def set_version(version):
        __import__("rachel").__version__ = version

    address = single_worker_cluster.scheduler_address
    with single_worker_cluster.get_client() as client:
        client.wait_for_workers(1)
        (worker_address,) = client.run(set_version, "0.1.9")
        try:
            with pytest.raises(rachel.RachelError, match=f"{worker_address} has Rachel 0.1.9"):
                rachel.sweep(game, out=tmp_path, seeds=1, scheduler=address, **SMALL_SWEEP)
        finally:
            client.run(set_version, rachel.__version__)
    assert not list(tmp_path.glob("runs/*"))
