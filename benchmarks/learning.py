"""Print the tables of docs/agents.md: defaults and automatic budgets, on seeds that nothing was tuned on.

Name parts of the rows' labels to run only those: make bench-learning ONLY="cards Taxi"
A row must contain all parts that are joined by +, as in PPO+orchard. Seeds run in parallel, on one core each.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement, islice
from statistics import median
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import multinomial

import rachel
from benchmarks.harness import ROOT
from benchmarks.new_games import HighCard, KeyAndDoor, Orchard
from rachel.games import Cards
from tests.helpers import compute_blackjack_value, count_lost_positions

INVENTORY = f"{ROOT}/examples/inventory.py:Inventory"


class Trial(NamedTuple):
    label: str
    agent: Callable
    env: object
    measure: str
    score: Callable  # (agent, env) -> score
    goal: float
    maximize: bool = False  # whether `goal` is a minimum score, not a maximum
    seeds: int = 10
    budget: dict = {}  # noqa: RUF012


def compute_turn_gap(agent, game: Cards) -> float:
    if game.hand > 7:
        return 100 * (compute_expected_turns(agent, game.hand) / game.optimum().length - 1)
    solution = rachel.solve(game)
    return 100 * (solution.grade(agent).length / solution.length - 1)


def compute_expected_turns(agent, hand: int) -> float:
    """Exact for a network that shares weights across slots, because it is invariant to the order of the cards."""
    hands = list(combinations_with_replacement(range(4), hand))
    hand_indices, transitions = {suits: index for index, suits in enumerate(hands)}, np.zeros((len(hands), len(hands)))
    for suits, slot in zip(hands, agent.act(np.eye(4)[np.array(hands)].reshape(len(hands), -1)), strict=True):
        for drawn in range(4):
            next_hand = tuple(sorted((*suits[:slot], drawn, *suits[slot + 1 :])))
            transitions[hand_indices[suits], hand_indices[next_hand]] += (next_hand[0] != next_hand[-1]) / 4
    initial_probabilities = multinomial(hand, [0.25] * 4).pmf([np.bincount(suits, minlength=4) for suits in hands])
    return float(
        initial_probabilities @ np.linalg.solve(np.eye(len(hands)) - transitions * (1 - 1e-12), np.ones(len(hands)))
    )


def compare_with_rarest_suit(agent, _, hand: int) -> float:
    def select_rarest_suit(observation):
        cards = observation.reshape(-1, 4)
        return int((cards @ cards.sum(axis=0)).argmin())

    rachel_result, baseline = (
        rachel.evaluate(policy, Cards(hand), 20_000 // hand, max_steps=50_000) for policy in (agent, select_rarest_suit)
    )
    return 100 * (rachel_result.mean_length / baseline.mean_length - 1)


def compute_value_gap(agent, env, **objective) -> float:
    solution = rachel.solve(env, **objective)
    return 100 * (solution.value - solution.grade(agent).value) / abs(solution.value)


def compute_length_gap(agent, game) -> float:
    solution = rachel.solve(game)
    return 100 * (solution.grade(agent).length / solution.length - 1)


def compute_mean_return(agent, env) -> float:
    return rachel.evaluate(agent, env, 100).mean_return


def evaluate_connect_four(agent, env) -> tuple[float, float]:
    against_search = rachel.evaluate(agent, env, 200, opponent="lookahead:4")
    return 100 * np.mean([seat.wins.mean for seat in rachel.evaluate(agent, env, 5000).seats]), 50 * (
        1 + against_search.mean_return
    )


def find_minimum_budget(agent, env) -> float:
    """The smallest budget, in increments of 20%, that comes within 2%."""
    budgets = (int(2000 * 1.2**exponent) for exponent in range(30))
    return next(
        steps for steps in budgets if compute_value_gap(type(agent)(seed=agent.seed).learn(env, steps), env) <= 2
    )


NQ, QL, DQ, PPO = rachel.NeuralQ, rachel.QLearning, rachel.DynaQ, rachel.PPO
PAPER_AGENT = partial(NQ, hidden=(50, 50), slots=False)
TURN_GAP, VALUE_GAP = "% more turns than optimal", "% short of optimal"
GYMNASIUM = {"CartPole-v1": 475, "Acrobot-v1": -100, "LunarLander-v3": 200, "MountainCar-v0": -110}
CONTINUOUS = {
    "Pendulum-v1": -200,
    "MountainCarContinuous-v0": 90,
    "LunarLanderContinuous-v3": 200,
    "InvertedPendulum-v5": 950,
    "Reacher-v5": -3.75,
}
TRIALS = [
    *(
        Trial(f"`NeuralQ`, {hand} cards", NQ, Cards(hand), TURN_GAP, compute_turn_gap, 1 if hand < 5 else 2)
        for hand in (3, 4, 5, 7, 13)
    ),
    *(
        Trial(f"`NeuralQ`, {hand} cards, the paper's network", PAPER_AGENT, Cards(hand), TURN_GAP, compute_turn_gap, 1)
        for hand in (3, 4)
    ),
    *(
        Trial(
            f"`NeuralQ`, trained on 13 cards, playing {hand:,}",
            NQ,
            Cards(13),
            "% more turns than the rarest-suit rule",
            partial(compare_with_rarest_suit, hand=hand),
            10,
            seeds=4,
        )
        for hand in (100, 1000)
    ),
    Trial("`PPO`, 4 cards", PPO, Cards(4), TURN_GAP, compute_turn_gap, 1),
    *(
        Trial(
            f"`{agent_class.__name__}`, inventory",
            agent_class,
            INVENTORY,
            "% above the least cost",
            partial(compute_value_gap, average=True),
            3,
        )
        for agent_class in (NQ, QL, PPO)
    ),
    *(
        Trial(f"`QLearning`, {env}", QL, env, VALUE_GAP, compute_value_gap, 2)
        for env in ("FrozenLake-v1", "Taxi-v4", "CliffWalking-v1", "CliffWalkingSlippery-v1")
    ),
    *(Trial(f"`NeuralQ`, {env}", NQ, env, VALUE_GAP, compute_value_gap, 2) for env in ("FrozenLake-v1", "Taxi-v4")),
    Trial(
        "`QLearning`, Blackjack-v1",
        QL,
        "Blackjack-v1",
        "return short of optimal",
        lambda agent, _: compute_blackjack_value() - compute_blackjack_value(agent.act),
        0.01,
    ),
    *(
        Trial(
            f"`{agent_class.__name__}`, Taxi-v4",
            agent_class,
            "Taxi-v4",
            "steps to come within 2%",
            find_minimum_budget,
            np.inf,
            budget={"steps": 1},
        )
        for agent_class in (DQ, QL)
    ),
    Trial(
        "`DynaQ`, FrozenLake8x8-v1",
        DQ,
        "FrozenLake8x8-v1",
        VALUE_GAP + " at gamma 0.99",
        partial(compute_value_gap, gamma=0.99),
        2,
    ),
    *(
        Trial(f"`NeuralQ`, {env}", NQ, env, "return", compute_mean_return, goal, True)
        for env, goal in GYMNASIUM.items()
    ),
    *(
        Trial(f"`PPO`, {env}", PPO, env, "return", compute_mean_return, goal, True)
        for env, goal in (GYMNASIUM | CONTINUOUS).items()
    ),
    *(
        Trial(
            f"`{agent_class.__name__}`, tic-tac-toe",
            agent_class,
            "tictactoe",
            "positions lost to some opponent",
            lambda agent, _: count_lost_positions(agent),
            0,
        )
        for agent_class in (QL, NQ)
    ),
    Trial(
        "`NeuralQ`, Connect Four, 2 minutes",
        NQ,
        "connect4",
        "% won against random (% score against four-ply search)",
        evaluate_connect_four,
        97,
        True,
        3,
        {"seconds": 120},
    ),
    *(
        Trial(
            f"`{agent_class.__name__}`, new game: key and door",
            agent_class,
            KeyAndDoor(),
            "% more steps than optimal",
            compute_length_gap,
            5,
        )
        for agent_class in (QL, NQ, PPO)
    ),
    *(
        Trial(f"`{agent_class.__name__}`, new game: orchard", agent_class, Orchard(), VALUE_GAP, compute_value_gap, 3)
        for agent_class in (QL, NQ, PPO)
    ),
    *(
        Trial(
            f"`{agent_class.__name__}`, new game: high card",
            agent_class,
            HighCard(),
            "gain against two random players",
            lambda agent, env: rachel.evaluate(agent, env).mean_return,
            0.5,
            True,
        )
        for agent_class in (QL, NQ, PPO)
    ),
]


def run_trial(trial: Trial, seed: int) -> tuple[tuple[float, ...], int, float]:
    """Return the scores, the training steps and the CPU seconds of training."""
    warnings.simplefilter("ignore")
    start_time = time.process_time()
    agent = trial.agent(seed=seed).learn(trial.env, **trial.budget)
    seconds = time.process_time() - start_time
    return tuple(np.ravel(trial.score(agent, trial.env))), agent.steps, seconds


def matches_filter(trial: Trial, label_filter: str) -> bool:
    return all(part in trial.label for part in label_filter.split("+"))


def format_score(value: float) -> str:
    return f"{round(value, 3) + 0.0:,.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def benchmark_games(filters: list[str]) -> None:
    print("| Agent and env | Measure | Median | Worst | Goal: seeds that reach it | Steps | Seconds |")
    print("|---" * 7 + "|")
    trials = [trial for trial in TRIALS if any(matches_filter(trial, text) for text in filters or [""])]
    jobs = [delayed(run_trial)(trial, seed) for trial in trials for seed in range(trial.seeds)]
    results = Parallel(-1, return_as="generator", batch_size=1)(jobs)
    for trial in trials:
        scores, steps, seconds = zip(*islice(results, trial.seeds), strict=True)
        primary, *others = zip(*scores, strict=True)
        reached = sum(score >= trial.goal if trial.maximize else score <= trial.goal + 1e-9 for score in primary)
        median_text = format_score(median(primary)) + "".join(f" ({format_score(median(other))})" for other in others)
        worst_text = format_score(min(primary) if trial.maximize else max(primary))
        goal_text = (
            f"{trial.goal:g}: {reached} of {trial.seeds} | {median(steps):,.0f}" if np.isfinite(trial.goal) else "|"
        )
        print(
            f"| {trial.label} | {trial.measure} | {median_text} | {worst_text} | {goal_text} | {median(seconds):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    benchmark_games(sys.argv[1:])
