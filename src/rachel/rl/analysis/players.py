"""Choosing the strongest player that a game and a time budget allow."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

from rachel.core.jit.blas import get_thread_limit
from rachel.core.jit.threads import map_on_threads
from rachel.core.random import derive_seed
from rachel.errors import UnsolvableError
from rachel.rl.agents.base import Agent
from rachel.rl.agents.registry import choose_agent, make_agent
from rachel.rl.analysis.exact import ExactPlayer
from rachel.rl.analysis.statistics import Measurement
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import Policy
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.cfr import EquilibriumSearch
from rachel.rl.game_tree.information import has_hidden_information
from rachel.rl.solvers.enumeration import LIMITS, REPORT_LIMITS, Limits, SizeLimits, TooLargeError
from rachel.rl.solvers.equilibrium import Equilibrium
from rachel.rl.solvers.solution import build_state_graph
from rachel.rl.solvers.timeout import limit_solver_time

# If training favors either of two seats at random, all agents favor the same one in 2 / 2**6 = 3% of runs.
AGENT_COUNT = 6
_TRAINING_FRACTION, _MIN_TRAINING_FRACTION = 0.4, 0.2  # of the remaining time, and of the whole budget
_MIN_TRAINING_STEPS, _MIN_SEARCH_TRAINING_STEPS = 20_000, 2000
_COMPILING_STEPS = 64
_FULL_LIMITS_SECONDS = 200, 50  # for compiled and uncompiled rules. A shorter budget scales the solver's limits down
_SOLVING_FRACTION = 0.5  # of the remaining time
_CFR_TOLERANCE, _EXACT_TOLERANCE = 1e-8, 1e-6  # exploitability, relative to the range of returns


@dataclass
class Budget:
    seconds: float
    start_time: float = field(default_factory=time.monotonic)
    extension: float = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining(self) -> float:
        return max(self.seconds + self.extension - self.elapsed, 0.0)

    def reserve(self, fraction: float) -> None:
        """Keep at least this fraction of the budget, in case an earlier phase overran."""
        self.extension = max(self.extension, self.elapsed - (1 - fraction) * self.seconds)

    @contextmanager
    def exclude(self) -> Iterator[None]:
        """Do not count the time within this context, which is for compiling."""
        start_time = time.monotonic()
        try:
            yield
        finally:
            self.start_time += time.monotonic() - start_time


@dataclass
class StrongPlayer:
    method: str
    description: str
    policies: list[Policy]  # one for each independent training run
    returns: list[Measurement] | None = None  # of each seat, if they are computed instead of sampled
    exact: ExactPlayer | None = None
    is_undertrained: bool = False
    notes: list[str] = field(default_factory=list)


def create_strong_player(env_factory: EnvFactory, supplied: Policy | None, budget: Budget, seed: int) -> StrongPlayer:
    is_hidden = has_hidden_information(env_factory)
    is_deterministic = isinstance(supplied, Agent) and not supplied.hidden_information
    if supplied and not (is_hidden and is_deterministic):
        return StrongPlayer("agent", "the supplied agent", [supplied])
    player = None
    with suppress(UnsolvableError):
        player = _run_cfr(env_factory, budget) if is_hidden else _solve_exactly(env_factory, budget)
    player = player or _train_agents(env_factory, budget, seed)
    if supplied:
        player.notes.append(
            "The supplied agent was not used: it never mixes its actions, and with hidden information such an "
            "agent's self-play does not show the game's balance. Train one with --agent cfr or --agent ppo."
        )
    return player


def _solve_exactly(env_factory: EnvFactory, budget: Budget) -> StrongPlayer | None:
    compiled, uncompiled = (
        Limits._make(
            max(int(min(budget.seconds / seconds, 1) * high), low) for high, low in zip(highs, lows, strict=True)
        )
        for highs, lows, seconds in zip(LIMITS[:2], REPORT_LIMITS[:2], _FULL_LIMITS_SECONDS, strict=True)
    )
    try:
        # A small game is always solved. With compiled rules, nearly all of that time is compiling.
        with budget.exclude() if env_factory.compiled else nullcontext():
            player = ExactPlayer(env_factory, build_state_graph(env_factory, REPORT_LIMITS))
    except TooLargeError:
        with limit_solver_time(_SOLVING_FRACTION * budget.remaining):
            player = ExactPlayer(env_factory, build_state_graph(env_factory, SizeLimits(compiled, uncompiled)))
    if player.upper_bound or not math.isfinite(player.value):
        return None
    returns = list(map(Measurement.from_exact, player.returns))
    return StrongPlayer("exact", f"perfect play, from all {player.states:,} states", [player], returns, player)


def _run_cfr(env_factory: EnvFactory, budget: Budget) -> StrongPlayer | None:
    tree = build_game_tree(env_factory)
    if not tree.is_constant_sum:  # CFR would select one equilibrium, which may favor a seat of a symmetric game
        return None
    search = EquilibriumSearch(tree, _CFR_TOLERANCE * tree.return_range)
    deadline = time.monotonic() + _get_training_seconds(budget)
    while not search.is_finished and time.monotonic() < deadline:
        search.advance()
    exploitability, returns = search.grade.exploitability, search.grade.returns.tolist()
    statistics = exploitability, tree.compute_length(search.policy), tree.node_count, search.iterations
    policy = Equilibrium(search.create_strategy(), env_factory.env_spec, returns, *statistics)
    # With two players, the game's value is within NashConv of these returns.
    margin = len(returns) * exploitability
    is_exact = exploitability <= _EXACT_TOLERANCE * tree.return_range
    notes = [message] if (message := search.describe_forgetting()) else []
    if len(returns) > 2:
        notes.append("With more than two players, other equilibria may give the seats other returns.")
    return StrongPlayer(
        "cfr",
        f"an equilibrium from CFR, with an exploitability of {exploitability:.2g}",
        [policy],
        [Measurement.from_exact(x) if is_exact else Measurement(x, x - margin, x + margin) for x in returns],
        notes=notes,
    )


def _train_agents(env_factory: EnvFactory, budget: Budget, seed: int) -> StrongPlayer:
    name, stop_event = choose_agent(env_factory)[0], threading.Event()
    name = "ppo" if name == "cfr" else name  # CFR's runs are not independent
    if env_factory.compiled:
        with budget.exclude():
            make_agent(name, {"seed": 0}).learn(env_factory, _COMPILING_STEPS, keep_best=False)
    thread_count = min(get_thread_limit(), AGENT_COUNT) if env_factory.compiled else 1
    seconds = _get_training_seconds(budget) / math.ceil(AGENT_COUNT / thread_count)

    def train_agent(index: int) -> Agent:
        agent = make_agent(name, {"seed": derive_seed(seed, index) % 2**31})
        try:
            return agent.learn(env_factory, seconds=seconds, callback=lambda _: not stop_event.is_set())
        except BaseException:
            stop_event.set()
            raise

    indices = range(AGENT_COUNT)
    agents = map_on_threads(train_agent, indices) if thread_count > 1 else list(map(train_agent, indices))
    description = f"{AGENT_COUNT} {type(agents[0]).__name__} agents, each trained for {seconds:.2g} s"
    min_steps = _MIN_SEARCH_TRAINING_STEPS if name == "alphazero" else _MIN_TRAINING_STEPS
    is_undertrained = min(agent.steps for agent in agents) < min_steps
    note = f"The agents trained for under {min_steps:,} steps, too few to judge the actions. Raise --seconds."
    return StrongPlayer(
        "trained", description, [*agents], None, None, is_undertrained, [note] if is_undertrained else []
    )


def _get_training_seconds(budget: Budget) -> float:
    return max(_TRAINING_FRACTION * budget.remaining, _MIN_TRAINING_FRACTION * budget.seconds)
