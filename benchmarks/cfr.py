"""CFR against OpenSpiel's C++ CFR+, and the memory of a large tree.

Each solver runs to an exploitability of 0.001. Rachel's time is warm, and includes creating the game and building its
tree. OpenSpiel's includes creating its solver, and excludes measuring the exploitability and its last block of
iterations.
"""

import sys
import time
from functools import partial

import rachel
from benchmarks.harness import measure_command, measure_seconds, print_row
from examples.liars_dice import LiarsDice, State

TOLERANCE = 0.001
LARGE_NODE_COUNT = 9**2 * (2 * 4**8 - 1)


class LargeLiarsDice(LiarsDice):
    """Each die has one more face, which is blank."""

    def start(self, chance):
        return State([chance.integer(self.sides + 1) for _ in range(2)], [])


def measure_openspiel(name: str) -> float:
    import pyspiel

    start_time, game = time.perf_counter(), pyspiel.load_game(name)
    solver = pyspiel.CFRPlusSolver(game)
    elapsed, iterations = time.perf_counter() - start_time, 0
    while True:
        start_time, count = time.perf_counter(), max(iterations // 10, 10)
        for _ in range(count):
            solver.evaluate_and_update_policy()
        block_seconds = time.perf_counter() - start_time
        if pyspiel.exploitability(game, solver.average_policy()) <= TOLERANCE:
            return elapsed
        elapsed, iterations = elapsed + block_seconds, iterations + count


def solve_large_game() -> None:
    assert rachel.solve(LargeLiarsDice(8), tolerance=TOLERANCE).states == LARGE_NODE_COUNT


def main() -> None:
    for title, name, game in ("Leduc poker", "leduc_poker", "leduc"), ("Liar's Dice", "liars_dice", LiarsDice):
        seconds = measure_seconds(partial(rachel.solve, game, tolerance=TOLERANCE), 3)
        print_row(f"{title} to an exploitability of 0.001", seconds, {"OpenSpiel's CFR+": measure_openspiel(name)})
    seconds, megabytes = measure_command([sys.executable, "-m", "benchmarks.cfr", "large"])
    print_row(f"The same for a tree of {LARGE_NODE_COUNT:,} nodes", seconds, note=f"{megabytes:,.0f} MB")


if __name__ == "__main__":
    solve_large_game() if sys.argv[1:] == ["large"] else main()
