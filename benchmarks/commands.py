"""Whole commands; acting, saving and loading; and sweeps."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rachel
from benchmarks.harness import (
    DATA_DIRECTORY,
    RACHEL_COMMAND,
    measure_command,
    measure_seconds,
    measure_warm_command,
    print_row,
)
from benchmarks.tuned_dqn import DQN, GymnasiumCards, evaluate_policy
from rachel.games import Cards


def benchmark_command(
    label: str, *arguments: object, peer_times: dict[str, float] | None = None, repeats: int = 2
) -> float:
    rachel_time, memory = measure_warm_command([*RACHEL_COMMAND, *arguments], repeats)
    print_row(label, rachel_time, peer_times, f"{memory:.0f} MB")
    return rachel_time


def benchmark_tables(directory: Path) -> None:
    housing, target, model = DATA_DIRECTORY / "housing.csv", "median_house_value", directory / "housing"
    script = [sys.executable, "-m", "benchmarks.peer_pipeline"]
    header, *lines = housing.read_text().splitlines(keepends=True)
    (directory / "rows.csv").write_text(header + "".join(lines[::20][:1000]))
    small_fit = [*RACHEL_COMMAND, "fit", directory / "rows.csv", "--target", target]
    for label in "empty cache", "warm":
        seconds, memory = measure_command(small_fit, RACHEL_CACHE_DIR=str(directory / "cache"))
        print_row(f"`rachel fit`, 1,000 rows, {label}", seconds, note=f"{memory:.0f} MB")
    peer = measure_command([*script, "fit", housing, target, directory / "peer"])[0]
    benchmark_command(
        "`rachel fit housing.csv`",
        "fit",
        housing,
        "--target",
        target,
        "--out",
        model,
        peer_times={"scikit-learn's MLP script": peer},
        repeats=1,
    )
    benchmark_command("`rachel cluster housing.csv`", "cluster", housing, repeats=1)

    def benchmark_predict(label: str, repeats: int = 2) -> None:
        rachel_time, memory = measure_warm_command(
            [*RACHEL_COMMAND, "predict", model, directory / "rows.csv", "--out", "out.csv"], repeats
        )
        peer_time, peer_memory = measure_warm_command(
            [*script, "predict", directory / "rows.csv", "out.csv", directory / "peer"], repeats
        )
        note = f"{memory:.0f} MB against {peer_memory:,.0f} MB"
        print_row(f"`rachel predict`, {label}", rachel_time, {"scikit-learn's script": peer_time}, note)

    for rows in 1, 1000, 300_000:
        (directory / "rows.csv").write_text(header + "".join((lines * 100)[:rows]))
        benchmark_predict(f"{rows:,} row{'s' if rows > 1 else ''}", 5 if rows <= 1000 else 1)
    wide_table, names = (
        np.random.default_rng(0).normal(size=(10_000, 1000)),
        ",".join(f"x{index}" for index in range(1000)),
    )
    np.savetxt(directory / "rows.csv", wide_table, "%.3f", ",", header=names, comments="")
    measure_command(
        [*RACHEL_COMMAND, "fit", directory / "rows.csv", "--target", "x0", "--model", "network", "--out", model]
    )
    measure_command([*script, "fit", directory / "rows.csv", "x0", directory / "peer"])
    benchmark_predict("10,000 rows of 1,000 columns")


def benchmark_agents(directory: Path) -> None:
    agent, peer = (
        rachel.NeuralQ(seed=0, hidden=(64, 64), slots=False).learn(Cards(4)),
        DQN("MlpPolicy", GymnasiumCards(4)),
    )
    hands = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(4, size=(10_000, 4))].reshape(-1, 16)
    for label, rows, calls in ("`act`, one observation", hands[0], 1000), ("`act`, 10,000", hands, 5):
        rachel_time = measure_seconds(lambda rows=rows: agent.act(rows), calls=calls)
        print_row(
            label,
            rachel_time,
            {"SB3": measure_seconds(lambda rows=rows: peer.predict(rows, deterministic=True), calls=calls)},
            "16-64-64-4",
        )
    print_row("`act` with a mask", measure_seconds(lambda: agent.act(hands[0], hands[0, :4]), calls=1000))
    print_row(
        "`save`",
        measure_seconds(lambda: agent.save(directory / "agent")),
        {"SB3": measure_seconds(lambda: peer.save(directory / "peer_agent"))},
        "only Rachel waits for the disk",
    )
    print_row(
        "`load`",
        measure_seconds(lambda: rachel.load(directory / "agent")),
        {"SB3": measure_seconds(lambda: DQN.load(directory / "peer_agent"))},
    )
    agent, peer = rachel.NeuralQ(seed=0).learn("CartPole-v1", 5000), DQN("MlpPolicy", "CartPole-v1")
    steps = rachel.evaluate(agent, "CartPole-v1").lengths.sum()
    start_time, lengths = (
        time.perf_counter(),
        evaluate_policy(peer, peer.get_env(), 300, return_episode_rewards=True)[1],
    )
    peer_time = (time.perf_counter() - start_time) / sum(lengths)
    print_row(
        "A step of `evaluate` on CartPole-v1",
        measure_seconds(lambda: rachel.evaluate(agent, "CartPole-v1"), 2) / steps,
        {"SB3": peer_time},
    )


def benchmark_sweeps(directory: Path) -> None:
    arguments = [*RACHEL_COMMAND, "sweep", "cards", "--param", "gamma=0.9,0.99", "--steps", 600_000]
    arguments += ["--seeds", 16, "--out", "out", "--jobs"]
    serial_time, parallel_time = (measure_command([*arguments, jobs])[0] for jobs in (1, 2))
    print_row("`rachel sweep`, 32 runs on two cores", parallel_time, {"one core": serial_time})
    timestamps: list[float] = []
    sweep_options = {
        "steps": 1,
        "episodes": 2,
        "seeds": 100,
        "jobs": 1,
        "progress": lambda *_: timestamps.append(time.process_time()),
    }
    rachel.sweep("cards", out=directory / "tiny", **sweep_options)
    print_row(
        "A sweep's fixed cost for each run",
        float(np.median(np.diff(timestamps))),
        note="in the worker and the driver together",
    )


if __name__ == "__main__":
    benchmark_command("`rachel --help`", "--help")
    benchmark_command("`rachel check tictactoe`", "check", "tictactoe", repeats=1)
    sections = [benchmark_tables] if DATA_DIRECTORY.is_dir() else []
    sections += [benchmark_agents, benchmark_sweeps]
    with tempfile.TemporaryDirectory() as temporary_directory:
        for section in sections:
            section(Path(temporary_directory))
