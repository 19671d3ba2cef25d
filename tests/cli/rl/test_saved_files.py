"""What the commands write, and what they must not replace."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rachel

GAME_SOURCE = """import rachel

class Count(rachel.Game):
    actions, compiled, goal, tags = 1, False, 3, ()

    def start(self, chance):
        return 1

    def move(self, state, action, chance):
        return state + 1, 1, state == self.goal

class Other(Count):
    pass
"""
SHORT_RUN = "--agent", "q-learning", "--steps", 200, "--episodes", 2
LONG_RUN = "train", "cards", "--steps", 150_000, "--episodes", 2


@pytest.fixture
def run_interrupted(run_cli, monkeypatch):
    """Run a command that signals itself at its third progress update, and return the path that it names."""

    def run(number, *arguments):
        updates = iter([False, False, True])
        with monkeypatch.context() as patch:
            patch.setattr(
                "rich.progress.Progress.start", lambda _: next(updates, False) and signal.raise_signal(number)
            )
            result = run_cli(*arguments)
        assert result.status == 130
        return re.search(r"add: --resume (\S+)", result.err)[1]

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores SIGINT
    yield run
    signal.signal(signal.SIGINT, previous_handler)


def read_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_keeps_finished_model_and_progress(run_cli, run_interrupted, number):
    assert run_cli(*LONG_RUN, "--out", "agent").status == 0
    files, expected = read_files(), rachel.load("agent")
    checkpoint = run_interrupted(number, *LONG_RUN, "--out", "agent")
    steps = rachel.load(checkpoint).steps
    assert run_interrupted(number, *LONG_RUN, "--out", "agent", "--resume", checkpoint) == checkpoint
    assert 0 < steps < rachel.load(checkpoint).steps < 150_000
    assert read_files() == files | {checkpoint: Path(checkpoint).read_bytes()}

    assert run_cli(*LONG_RUN, "--resume", checkpoint).status == 0
    np.testing.assert_array_equal(rachel.load(checkpoint).weights, expected.weights)
    assert run_interrupted(number, *LONG_RUN, "--out", "agent", "--resume", "agent") == "agent.checkpoint-2.rachel"
    assert Path("agent").read_bytes() == files["agent"]


def test_interrupt_saves_to_unused_output(run_interrupted):
    assert run_interrupted(signal.SIGTERM, *LONG_RUN, "--out", "agent") == "agent"
    assert run_interrupted(signal.SIGTERM, *LONG_RUN) == "cards.rachel"
    assert sorted(read_files()) == ["agent", "cards.rachel"]


def test_periodic_checkpoint_keeps_finished_model(run_cli, monkeypatch):
    run_cli("train", "cards", *SHORT_RUN, "--out", "agent")
    original, snapshots, learn = Path("agent").read_bytes(), [], rachel.NeuralQ.learn
    monkeypatch.setattr(rachel.NeuralQ, "learn", lambda *args, **kwargs: learn(*args, **kwargs, checkpoint_every=0))
    monkeypatch.setattr("rich.progress.Progress.start", lambda _: snapshots.append(read_files()))
    result = run_cli("train", "cards", "--steps", 20_000, "--episodes", 2, "--out", "agent")
    assert {files["agent"] for files in snapshots} == {original}
    assert set(snapshots[-1]) == {"agent", re.search(r"--resume (\S+)", result.err)[1]}
    assert (list(read_files()), rachel.load("agent").command_name) == (["agent"], "neural-q")


def test_sigterm_during_write_leaves_no_file(tmp_path):
    script = "import os, signal; from rachel.cli import main; "
    script += "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM); main()"
    model = Path(__file__).parents[2] / "core/serialization/format_1/QLearning.rachel"
    result = subprocess.run([sys.executable, "-c", script, "export", model, "--out", "policy.csv"], cwd=tmp_path)
    assert (result.returncode, os.listdir(tmp_path)) == (130, [])  # noqa: PTH208


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (["train", "gridworld", *SHORT_RUN, "--out", "notes"], "notes"),
        (["solve", "gridworld", "--out", "policy.csv"], "policy.csv"),
        (["export", "agent", "--out", "policy.json"], "policy.json"),
        (["sweep", "gridworld", *SHORT_RUN, "--seeds", 1, "--jobs", 1, "--out", "."], "ranking.csv"),
    ],
)
def test_user_file_needs_force(run_cli, arguments, path):
    rachel.QLearning(seed=0).learn("gridworld", 100).save("agent")
    Path(path).write_text("rank,name\n1,Ada\n")
    files = read_files()
    assert "--force" in run_cli(*arguments).err
    assert read_files() == files
    assert run_cli(*arguments, "--force").status == 0
    assert Path(path).read_bytes() != files[path]
    assert run_cli(*arguments).status == 0  # now it is an earlier output


def test_user_game_options_are_restored(run_cli):
    def get_return(file, env, *arguments):
        return run_cli("evaluate", file, "--env", env, "--episodes", 2, "--json", *arguments).json["mean_return"]

    for name in "game.py", "other.py":
        Path(name).write_text(GAME_SOURCE)
    run_cli("train", "game.py:Count", "--set", "goal=9", "--set", "tags={1,2}", *SHORT_RUN, "--out", "agent")
    assert get_return("agent", f"{Path.cwd()}/game.py:Count") == 9
    assert get_return("agent", "game.py:Count", "--set", "goal=5") == 5
    assert get_return("agent", "game.py:Other") == get_return("agent", "other.py:Count") == 3
    assert "return of 9" in run_cli("play", "agent", "--env", "game.py:Count").out
    assert run_cli("train", "game.py:Count", "--resume", "agent", *SHORT_RUN, "--out", "resumed").status == 0
    assert get_return("resumed", "game.py:Count") == 9
    run_cli("sweep", "game.py:Count", "--set", "goal=4,7", *SHORT_RUN, "--seeds", 1, "--jobs", 1, "--out", "out")
    assert get_return("out/best.rachel", "game.py:Count") == 7

    Path("game.py").write_text("open('imported', 'w').close()")
    assert "--env" in run_cli("evaluate", "agent").err
    assert not Path("imported").exists()


@pytest.mark.parametrize("env", ["MountainCar-v0", "MountainCar", "gymnasium:MountainCar-v0"])
@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
def test_registered_env_options_are_restored(run_cli, env):
    run_cli("train", "MountainCar-v0", "--set", "max_episode_steps=7", "--steps", 50, "--episodes", 2, "--out", "agent")
    assert run_cli("evaluate", "agent", "--env", env, "--episodes", 2, "--json").json["mean_length"] == 7
