"""The exact solver, and `evaluate` and `analyze` on two cores.

`python -m benchmarks.solving [SOURCE_DIRECTORY]` also times the release in that directory, which adds a minute.
"""

import sys
import time
from collections.abc import Callable

from threadpoolctl import threadpool_limits

import rachel
from benchmarks.harness import RACHEL_COMMAND, ROOT, measure_command, measure_seconds, print_row
from rachel.errors import UnsolvableError
from rachel.games import Cards, ConnectFour

PIG = f"{ROOT / 'benchmarks' / 'pig.py'}:Pig"
GRID = ["gridworld", "--set=trap_chance=0.05", "--set=seed=1", "--set=goal_reward=5000"]


class UnboundedWalk(rachel.Game):
    compiled, actions = False, 3

    def start(self, chance):
        return 0, 0

    def move(self, state, action, chance):
        return (state[0] + chance.integer(6), state[1] + action), -1, False


def benchmark_solve(label: str, game: list[str], small: list[str], large: list[str], baseline: str | None) -> None:
    """`small` and `large` are options of `game`. The small game fills the compile cache."""

    def measure(**variables: str) -> tuple[float, float]:
        measure_command([*RACHEL_COMMAND, "solve", *game, *(f"--set={option}" for option in small)], **variables)
        return measure_command([*RACHEL_COMMAND, "solve", *game, *(f"--set={option}" for option in large)], **variables)

    seconds, memory = measure()
    peer_times = {"the other release": measure(PYTHONPATH=baseline)[0]} if baseline else None
    print_row(f"`rachel solve`, {label}", seconds, peer_times, f"{memory:,.0f} MB")


def benchmark_refusal() -> None:
    start_time = time.perf_counter()
    try:
        rachel.solve(UnboundedWalk())
    except UnsolvableError:
        print_row("Refusing an unbounded uncompiled game", time.perf_counter() - start_time)


def benchmark_threads(label: str, function: Callable[[], object], repeats: int) -> None:
    times, results = [], []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            times.append(measure_seconds(lambda: results.append(function()), repeats))
    note = "the same result" if all(result == results[0] for result in results) else "DIFFERENT RESULTS"
    print_row(f"{label}, on two cores", times[1], {"one core": times[0]}, note)


def analyze_fixed_sample(game: object, agent: object = None) -> object:
    """The budget is so long that the limits on games end each phase."""
    return rachel.analyze_game(game, agent, seconds=10_000).as_dict() | {"seconds": None}


def benchmark_sampling() -> None:
    agent = rachel.NeuralQ(seed=0).learn(Cards(4))
    benchmark_threads(
        "`evaluate`, a network on 300,000 card games", lambda: rachel.evaluate(agent, Cards(4), 300_000).as_dict(), 2
    )
    benchmark_threads(
        "`evaluate`, 200,000 random games of Connect Four",
        lambda: rachel.evaluate("random", ConnectFour(), 100_000).as_dict(),
        2,
    )
    benchmark_threads(
        "`analyze`, Connect Four with a given player", lambda: analyze_fixed_sample(ConnectFour(), "random"), 1
    )
    benchmark_threads("`analyze`, tic-tac-toe", lambda: analyze_fixed_sample("tictactoe"), 1)


if __name__ == "__main__":
    baseline_directory = sys.argv[1] if len(sys.argv) > 1 else None
    benchmark_solve("Pig for two: 961,000 states", [PIG], ["goal=20"], ["goal=100"], baseline_directory)
    sides = ["width=40", "height=40"], ["width=1030", "height=1030"]
    benchmark_solve("a grid of a million states", GRID, *sides, baseline_directory)
    benchmark_solve("10 cards: a million states and 42 million transitions", ["cards"], ["hand=5"], ["hand=10"], None)
    benchmark_solve("Pig to 275: 20 million states", [PIG], ["goal=20"], ["goal=275"], None)
    benchmark_refusal()
    benchmark_sampling()
