"""The main job, beside tuned Stable-Baselines3."""

import sys
import tempfile
import time
from statistics import median

import rachel
from benchmarks.harness import RACHEL_COMMAND, measure_command, measure_warm_command, print_row
from benchmarks.tuned_dqn import train_dqn
from rachel.games import Cards

SOLUTION = rachel.solve(Cards(4))


def compute_gap_percent(policy) -> float:
    return 100 * (SOLUTION.grade(policy).length / SOLUTION.length - 1)


def measure_time_to_one_percent(train, budgets: list[int]) -> tuple[float, int]:
    """The median time of the smallest budget with which at least two of three seeds come within 1%."""
    train(1000, 0)
    for steps in budgets:
        times, gaps = [], []
        for seed in range(100, 103):
            start_time = time.perf_counter()
            policy = train(steps, seed)
            times.append(time.perf_counter() - start_time)
            gaps.append(compute_gap_percent(policy))
        if median(gaps) <= 1:
            return median(times), steps
    raise RuntimeError("No budget was enough.")


def train_peer(steps: int, seed: int):
    model = train_dqn(4, steps, seed)
    return lambda observation: int(model.predict(observation, deterministic=True)[0])


def measure_once(function) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


BUDGETS = [4000, 6000, 9000, 13_000, 20_000, 30_000, 50_000, 75_000, 110_000, 170_000, 250_000, 400_000]
peer_time, peer_steps = measure_time_to_one_percent(train_peer, BUDGETS[4:])
for name, options in (
    ("4 cards to 1% of optimal", {}),
    ("The same with the paper's 16-50-50-4 network", {"hidden": (50, 50), "slots": False}),
):
    rachel_time, steps = measure_time_to_one_percent(
        lambda steps, seed, options=options: rachel.NeuralQ(seed=seed, **options).learn(Cards(4), steps), BUDGETS
    )
    print_row(name, rachel_time, {"SB3 DQN": peer_time}, f"{steps:,} steps against {peer_steps:,}")
print_row(
    "4 cards with the automatic budget",
    median(measure_once(lambda s=s: rachel.NeuralQ(seed=s).learn(Cards(4))) for s in range(5)),
    {"SB3 DQN": peer_time},
)

(rachel_time, memory), (peer_time, peer_memory) = map(
    measure_warm_command, ([*RACHEL_COMMAND, "train", "cards"], [sys.executable, "-m", "benchmarks.tuned_dqn"])
)
print_row(
    "`rachel train cards`, warm",
    rachel_time,
    {"SB3's script": peer_time},
    f"{memory:.0f} MB against {peer_memory:.0f} MB",
)
first_runs = []
for _ in range(2):
    with tempfile.TemporaryDirectory() as cache_directory:
        first_runs.append(measure_command([*RACHEL_COMMAND, "train", "cards"], RACHEL_CACHE_DIR=cache_directory))
rachel_time, memory = min(first_runs)
print_row("The same, with an empty compile cache", rachel_time, {"SB3's script": peer_time}, f"{memory:.0f} MB")
