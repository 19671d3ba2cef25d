import csv
import io
import os
import subprocess
import sys

import pytest

import rachel
from rachel.rl.solvers import enumeration

RACHEL = [sys.executable, "-m", "rachel"]


def test_help_imports_no_heavy_library():
    result = subprocess.run([sys.executable, "-X", "importtime", *RACHEL[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "scipy", "sklearn", "gymnasium", "matplotlib", "polars"}


def test_train_cards_prints_summary(run_cli):
    status, out, err = run_cli("train", "cards")
    assert status == 0
    for expected in (
        "7.3125",
        "Random",
        "±",
        "discard the ",
        ", draw the ",
        "shared across 4 slots",
        "curriculum",
        "cards.rachel",
    ):
        assert expected in out
    assert "turns" in err
    assert "cards-2.rachel" in run_cli("train", "cards", "--steps", 100).out  # the first is not overwritten

    result = run_cli("evaluate", "cards.rachel", "--json").json
    assert result["length_interval"][0] - 0.05 < result["gap"]["optimal"] == pytest.approx(7.3125)
    assert result["mean_length"] < 7.45
    assert run_cli("evaluate", "cards.rachel", "--set", "hand=6", "--json").json["gap"]["optimal"] == pytest.approx(
        12.027344
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train cards --set hand=0", "hand must be"),
        ("train cards --set hands=3", "Did you mean 'hand'"),
        ("train cards --set hand", "NAME=VALUE"),
        ("train cards --param gamma=2", "gamma must be"),
        ("train cards --param gama=0.9", "Did you mean 'gamma'"),
        ("train cards --stepz 3", "--steps"),
        ("train cards --steps -5", "steps must be"),
        ("train cards --steps 5 --seconds 5", "not both"),
        ("train cards --agent dqn", "Unknown agent"),
        ("train cards --preset book", "Unknown preset"),
        ("train cards --steps 99999999999 --out nowhere/agent", "directory does not exist"),
        ("train cards --steps 99999999999 --out .", "it is a directory"),
        ("train cards --steps 99999999999 --out agent.onnx", "ends in .rachel"),
        ("train cards --steps 99999999999 --report report.pdf", "ends in .html"),
        ("solve cards --out policy.xlsx", "ends in .csv or .json"),
        ("sweep cards --out results.csv", "writes a directory"),
        ("train crads", "Did you mean 'cards'"),
        ("train CartPole-v1 --set gravity=3", "gravity"),
        ("train missing.py:Game", "no file missing.py"),
        ("train Pendulum-v1 --agent neural-q", "--agent ppo"),
        ("evaluate missing.rachel", "no model file"),
        ("solve CartPole-v1", "cannot be solved"),
        ("solve gridworld --set move_punish=-1", "unbounded"),
    ],
)
def test_invalid_arguments_print_cause(run_cli, arguments, message):
    status, out, err = run_cli(*arguments.split())
    assert status != 0
    assert out == ""
    assert message in err


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        ("gridworld", "q-learning"),
        ("Blackjack-v1", "q-learning"),
        ("tictactoe", "q-learning"),
        ("CartPole-v1", "neural-q"),
        ("connect4", "alphazero"),
        ("Pendulum-v1", "ppo"),
    ],
)
@pytest.mark.slow
def test_train_selects_agent(run_cli, env, agent, monkeypatch):
    monkeypatch.setattr("rachel.rl.evaluation.ladder._SIMULATION_COUNTS", (10,))
    monkeypatch.setattr("rachel.rl.evaluation.report._MAX_SIMULATIONS_COMPILED", 20)
    assert run_cli("train", env, "--steps", 2000, "--episodes", 10, "--out", "agent", "--json").json["agent"] == agent
    assert " after " in run_cli("play", "agent", "--watch").out.splitlines()[-1]


def test_unsolved_game_gets_ladder(run_cli):
    result = run_cli("train", "connect4", "--agent", "neural-q", "--steps", 0, "--episodes", 10, "--json").json
    assert [(rung["simulations"], rung["games"]) for rung in result["ladder"]] == [(10, 20)]
    assert result["ladder"][0]["score_interval"][1] < 0.5


def test_user_game_runs_in_every_command(run_cli, root):
    pig = f"{root}/examples/pig.py:Pig"
    assert run_cli("check", pig, "--games", 20, "--json").json["ok"]
    solution = run_cli("solve", pig, "--set", "goal=20", "--out", "policy.csv", "--json").json
    with open("policy.csv") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert (len(rows), float(rows[0]["value"])) == (solution["states"], pytest.approx(solution["value"]))

    gap = run_cli("train", pig, "--set", "goal=20", "--out", "pig", "--report", "pig.html", "--json").json["gap"]
    assert (gap["optimal"], gap["exact"]) == (solution["value"], True)
    assert gap["percent"] < 1
    assert "--env" in run_cli("evaluate", "pig").err
    assert "was trained on" in run_cli("evaluate", "pig", "--env", "cards").err
    assert "in the pot" in run_cli("play", "pig", "--env", pig).out


def test_play_reads_human_moves(run_cli, monkeypatch, cards_agent):
    cards_agent.save("cards")
    monkeypatch.setattr(sys, "stdin", io.StringIO("9\n" + "\n" * 500))
    out = run_cli("play", "cards", "--human", "--seed", 0).out
    assert all(
        text in out for text in ("Choose a name or one of: 0, 1, 2, 3", "<- hint", "(Q = 0.9", "with a return of 1")
    )

    against = run_cli("train", "tictactoe", "--out", "noughts", "--json").json["against"]
    assert [seat["draws"] for seat in against["exact"]["seats"]] == [1, 1]
    assert list(run_cli("evaluate", "noughts", "--against", "noughts", "--json").json["against"]) == ["noughts"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{cell}\n" for cell in range(9))))
    assert "player 1 wins" in run_cli("play", "noughts", "--seat", 2).out


def test_play_accepts_action_name_and_number(run_cli, monkeypatch):
    rachel.QLearning(seed=0).learn("tictactoe", 200, keep_best=False).save("agent")
    for answer in "Row 1,  column 3", "2":
        monkeypatch.setattr(sys, "stdin", io.StringIO(f"{answer}\nq\n"))
        out = run_cli("play", "agent", "--seed", 0).out
        assert "  2  row 1, column 3" in out
        assert "1. you: row 1, column 3" in out


def test_train_explains_missing_gap(run_cli, monkeypatch):
    limits = enumeration.REPORT_LIMITS
    monkeypatch.setattr(enumeration, "REPORT_LIMITS", limits._replace(compiled=limits.compiled._replace(outcomes=5)))
    out = " ".join(run_cli("train", "gridworld", "--steps", 200, "--episodes", 5).out.split())
    assert "The gap to optimal is unknown. GridWorld is too large to solve: it has more than 5 outcomes in all" in out
    assert "rachel solve has higher ones" in out


def test_output_on_ascii_terminal(tmp_path):
    arguments = [sys.executable, "-m", "rachel", "train", "cards", "--steps", "2000", "--episodes", "50"]
    result = subprocess.run(
        arguments, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert result.returncode == 0
    assert b"7.3125" in result.stdout
