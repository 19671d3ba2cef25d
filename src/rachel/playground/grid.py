"""The Grid world tab: one agent learns in an editable grid."""

import base64
import time
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.validation import get_option_names, validate_choice, validate_int
from rachel.errors import RachelError, UnsolvableError
from rachel.games.grid_world import EMPTY, GOAL, START, TRAP, GridWorld, format_map, parse_map
from rachel.playground.controls import Control, Settings
from rachel.playground.view import FRAME_SECONDS, Curve, Frame, View
from rachel.rl.agents.base import ValueAgent
from rachel.rl.agents.registry import make_agent
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.kernels.step_buffers import CONTINUES, TERMINATED
from rachel.rl.solvers.solution import solve

_SPEEDS = {str(speed): f"{speed:,} / s" for speed in (1, 2, 5, 10, 30, 100, 1000, 10_000)} | {"max": "Flat out"}
_AGENTS = {"q-learning": "Q-table", "dyna-q": "Dyna-Q", "neural-q": "Network"}
_Q_LEARNING, _TABULAR = {"agent": ["q-learning"]}, {"agent": ["q-learning", "dyna-q"]}
# One-step targets, as in the formula on the page.
_NETWORK_OPTIONS = {"horizon": 1, "update_every": 16}
_UNLIMITED_STEPS = 10**15
_MAX_SIDE = 60
_MAX_STEPWISE_SPEED = 10  # up to this speed, each update's formula is shown
_ADAPTATION_STEPS_PER_TILE = 100


class _Run:
    """An agent that trains in one fixed world with fixed options. A change of either starts a new run."""

    def __init__(self, world: GridWorld, agent: ValueAgent, previous: _Run | None = None) -> None:
        self.world, self.agent = world, agent
        self.curve: Curve = deepcopy(previous.curve) if previous else Curve()
        self.env_factory = resolve_env(world)
        self.trainer = agent.create_trainer(self.env_factory, _UNLIMITED_STEPS, keep_best=False)
        self.trainer.advance(0)
        assert isinstance(self.trainer.batch, GameBatch)
        self.batch: GameBatch = self.trainer.batch
        if previous:  # the agent's history has the episode statistics only up to its last point
            self.batch.statistics.totals[:] = previous.batch.statistics.totals
        self.first_step = agent.steps
        self.last_update: dict[str, Any] | None = None
        self._last_change = self.get_q_values(), self.trainer.get_progress().episodes

    def get_q_values(self) -> Array:
        return self.agent.q_values(np.arange(self.world.tiles.size))

    def train(self, max_steps: int) -> None:
        """Take at least one step and at most `max_steps`, and add a point to the curve."""
        self.trainer.advance(min(max_steps, self.agent.steps // 50 + 1))
        self.curve.add(self.agent.steps, self.trainer.get_progress().running_return)
        self.last_update = None

    def count_unchanged_episodes(self, values: Array) -> int:
        """Return how many episodes have ended since a call last saw Q-values other than `values`."""
        episodes = self.trainer.get_progress().episodes
        if not np.array_equal(values, self._last_change[0]):
            self._last_change = values, episodes
        return episodes - self._last_change[1]

    def trace_path(self, policy: Callable[[int], Any]) -> list[int]:
        """Return the tiles that `policy` visits from the start, up to a terminal or repeated one."""
        path, visited = [self.world.origin], set()
        while path[-1] not in visited and not self.world.is_terminal_tile(path[-1]):
            visited.add(path[-1])
            path.append(self.world.get_next_tile(path[-1], int(policy(path[-1]))))
        return path

    @cached_property
    def optimal_path(self) -> list[int]:
        """Empty if the return is unbounded."""
        try:
            return self.trace_path(solve(self.env_factory, self.agent.gamma).act)
        except UnsolvableError:
            return []

    def reaches_goal(self, path: list[int]) -> bool:
        return GOAL in self.world.tiles[path]

    def describe_path(self, path: list[int]) -> str:
        tiles, is_terminal = self.world.tiles[path].tolist(), self.world.is_terminal_tile(path[-1])
        ending = "ends in a trap" if is_terminal else "goes in a circle"
        if GOAL not in tiles:
            return ending
        step_count = tiles.index(GOAL)
        text = f"{step_count} step{'' if step_count == 1 else 's'} to the goal"
        if is_terminal and tiles[-1] == GOAL:
            return text
        return f"{text}, and on from there (Goal reward is below To win, so the goal does not end the game)"


class GridView(View):
    controls: ClassVar = [
        Control("speed", "Speed", "5", choices=_SPEEDS, group="World"),
        Control("width", "Width", 9, 2, _MAX_SIDE, group="World"),
        Control("height", "Height", 6, 1, _MAX_SIDE, group="World"),
        Control("trap_chance", "Trap chance", 0.1, 0, 1, 0.01, group="World"),
        Control("seed", "Seed", 0, 0, 999_999, group="World"),
        Control("optimal", "Show the optimal path", False, group="World"),
        Control("goal_reward", "Goal reward", 200.0, -1e6, 1e6, 10, group="Rewards"),
        Control("trap_punish", "Trap punish", 200.0, -1e6, 1e6, 10, group="Rewards"),
        Control("move_punish", "Move punish", 1.0, -1e6, 1e6, 0.5, group="Rewards"),
        Control("reward_rng", "Reward RNG", 0.0, 0, 1e6, 0.5, group="Rewards"),
        Control("to_win", "To win", 100.0, 1, 1e9, 10, group="Rewards"),
        Control("to_lose", "To lose", -100.0, -1e9, -1, 10, group="Rewards"),
        Control("agent", "Agent", "q-learning", choices=_AGENTS, group="Learning"),
        Control("learning_rate", "Learning rate", 1.0, 0.01, 1, 0.05, group="Learning", when=_Q_LEARNING),
        Control("gamma", "Discount", 1.0, 0.01, 1, 0.01, group="Learning"),
        Control("curiosity", "Curiosity", 1.0, -1e6, 1e6, 10, group="Learning", when=_TABULAR),
        Control("epsilon", "Epsilon", 0.0, 0, 1, 0.05, group="Learning"),
        Control("first_reward", "Start at first reward", False, group="Learning", when=_Q_LEARNING),
        Control("expected", "Expected SARSA", False, group="Learning", when={"agent": ["q-learning", "neural-q"]}),
        Control("carry_back", "Carry changes back", False, group="Learning", when=_Q_LEARNING),
        Control("planning_steps", "Planning steps", 20, 1, 1000, 5, group="Learning", when={"agent": ["dyna-q"]}),
        Control("map", "the map", "", high=_MAX_SIDE * (_MAX_SIDE + 1)),  # "" for the seed's random map
    ]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.due_steps, self.last_time = 0.0, 0.0
        self._start_run(None)

    @classmethod
    def get_dependent_defaults(cls, settings: Settings) -> Settings:
        """A network has no optimistic initial values to explore with, and needs a discount to converge."""
        return {"gamma": 0.9, "epsilon": 0.5} if settings["agent"] == "neural-q" else {"gamma": 1.0, "epsilon": 0.0}

    @classmethod
    def validate_settings(cls, settings: Settings) -> None:
        if settings["map"]:
            for side, length in zip(("height", "width"), parse_map(settings["map"]).shape, strict=True):
                validate_int(f"The map's {side}", length, 1, _MAX_SIDE)

    @property
    def has_work(self) -> bool:
        return bool(self.run.agent.steps or self.run.world.map)

    def get_agent(self) -> ValueAgent | None:
        return self.run.agent if self.run.agent.steps else None

    def apply_settings(self, changed: set[str]) -> None:
        """Keep the agent unless its table's shape, its initial values or the whole map change."""
        discarding = {"agent", "curiosity", "first_reward", "width", "height", "trap_chance", "map"}
        if not self.settings["map"]:
            discarding.add("seed")
        elif "trap_chance" in changed:
            self.settings["map"] = ""
        elif changed & {"width", "height"} and "map" not in changed:
            self.settings["map"] = _resize_map(self.settings["map"], self.settings["width"], self.settings["height"])
        if self.settings["agent"] == "dyna-q":  # it updates values by differences, which assume a fixed discount
            discarding.add("gamma")
        if changed & discarding:
            self.do_reset()
        elif changed - {"speed", "optimal"}:
            self._start_run(self.run)
            self.is_world_changed |= bool(changed & {*get_option_names(GridWorld)}) and self.run.agent.steps > 0

    def _start_run(self, previous: _Run | None) -> None:
        """Apply the settings to a new agent, or to a copy of the `previous` run's."""
        settings = self.settings
        world_options = {name: settings[name] for name in get_option_names(GridWorld) if name != "map"}
        world = GridWorld(**world_options, map=settings["map"] or None)
        self.settings = settings | {"width": world.width, "height": world.height}
        names = {
            control.name for control in self.controls if control.group == "Learning" and control.applies_to(settings)
        }
        options = {name: settings[name] for name in names - {"agent", "first_reward"} | {"seed"}}
        if "first_reward" in names and settings["first_reward"]:
            options["curiosity"] = "first"
        if previous and previous.agent.steps:
            agent = deepcopy(previous.agent)
            for name, value in options.items():
                setattr(agent, name, value)
            self.run: _Run = _Run(world, agent, previous)
            return
        if settings["agent"] == "neural-q":
            options |= _NETWORK_OPTIONS
        # One env at every speed: the result then depends only on the number of steps.
        new_agent = make_agent(settings["agent"], options | {"envs": 1})
        assert isinstance(new_agent, ValueAgent)
        self.run, self.is_world_changed = _Run(world, new_agent), False

    def do_reset(self) -> None:
        if self.has_work:
            self.undo_label = "Reset"
        self._start_run(None)

    def do_toggle(self) -> None:
        self.running, self.due_steps, self.last_time = not self.running, 1.0, time.monotonic()

    def do_step(self) -> None:
        self.running = False
        self._take_step()

    def do_place(self, tile: int, tile_type: str) -> None:
        """Toggle a trap on `tile`, or move the goal there. The agent keeps its values."""
        world = self.run.world
        validate_int("tile", tile, 0, world.tiles.size - 1)
        validate_choice("tile_type", tile_type, ("trap", "goal"))
        tiles = world.tiles.copy()
        if tiles[tile] in (START, GOAL):
            raise RachelError("The start and the goal cannot be covered.")
        if tile_type == "goal":
            tiles[tiles == GOAL] = EMPTY
            tiles[tile] = GOAL
        else:
            tiles[tile] = EMPTY if tiles[tile] == TRAP else TRAP
        self.settings = self.settings | {"map": format_map(tiles.reshape(world.height, -1))}
        self._start_run(self.run)
        self.undo_label, self.is_world_changed = "editing the map", self.run.agent.steps > 0

    def advance(self) -> bool:
        now, agent = time.monotonic(), self.run.agent
        speed = _UNLIMITED_STEPS if self.settings["speed"] == "max" else int(self.settings["speed"])
        self.due_steps, self.last_time = min(self.due_steps + speed * (now - self.last_time), speed / 5 + 1), now
        first_step = agent.steps
        with limit_blas_threads():
            if speed > _MAX_STEPWISE_SPEED:
                while (
                    count := int(self.due_steps) - agent.steps + first_step
                ) and time.monotonic() < now + FRAME_SECONDS:
                    self.run.train(count)
            elif self.due_steps >= 1:
                self._take_step()
        self.due_steps -= agent.steps - first_step
        return agent.steps > first_step

    def _take_step(self) -> None:
        """Take one step, and record the terms of its update."""
        run, settings, buffers = self.run, self.settings, self.run.batch.buffers
        tile, before = int(buffers.observations[0, 0]), run.get_q_values()
        run.train(1)
        action, outcome, reward = int(buffers.actions[0]), buffers.outcome[0], float(buffers.rewards[0, 0])
        if settings["agent"] == "q-learning" and settings["first_reward"] and run.agent.steps == 1:
            before[:] = reward
        next_tile, after = run.world.get_next_tile(tile, action), run.get_q_values()
        epsilon = settings["epsilon"] if settings["expected"] and settings["agent"] != "dyna-q" else 0
        next_value = (1 - epsilon) * before[next_tile].max() + epsilon * before[next_tile].mean()
        run.last_update = {
            "tile": tile,
            "action": action,
            "nextTile": next_tile,
            "done": bool(outcome != CONTINUES),
            "terminated": bool(outcome == TERMINATED),
            "reward": reward,
            "oldValue": float(before[tile, action]),
            "nextValue": 0.0 if outcome == TERMINATED else float(next_value),
            "newValue": float(after[tile, action]),
        }

    def _diagnose_stall(self, values: Array, greedy_path: list[int]) -> dict[str, Any] | None:
        """If the agent has stopped finding a goal that the optimal policy reaches, return the cause and a remedy."""
        run, settings = self.run, self.settings
        unchanged_episodes = run.count_unchanged_episodes(values)
        if run.reaches_goal(greedy_path):
            return None
        if unchanged_episodes >= 2 and settings["epsilon"] == 0:
            cause = "Every other move looks worse than this path, and with Epsilon 0 it never tries one again."
        elif self.is_world_changed and run.agent.steps - run.first_step > _ADAPTATION_STEPS_PER_TILE * len(values):
            cause = "Its values come from the world before your change, and it corrects them only slowly."
        else:
            return None
        if not run.optimal_path or not run.reaches_goal(run.optimal_path):
            return None
        if settings["agent"] == "neural-q":
            remedy, label = self.get_dependent_defaults(settings), "Learn again, exploring"
        else:
            remedy = {"curiosity": max(settings["curiosity"], settings["goal_reward"]), "first_reward": False}
            label = f"Learn again with Curiosity {remedy['curiosity']:g}"
        return {"text": f"The agent is stuck. {cause}", "label": label, "settings": remedy}

    def render(self) -> Frame:
        run = self.run
        values, warnings = run.get_q_values(), _get_warnings(run.world)
        greedy_path = run.trace_path(values.argmax(axis=1).__getitem__)
        stall = None if warnings else self._diagnose_stall(values, greedy_path)
        optimal_path = run.optimal_path if self.settings["optimal"] else []
        if self.settings["optimal"] and not optimal_path:
            warnings.append("There is no optimal path: with these rewards, the total has no limit.")
        tile, score = run.batch.get_state(0)
        return {
            "tiles": run.world.tiles.tolist(),
            "terminalTypes": [kind for kind in (TRAP, GOAL) if _is_terminal_type(run.world, kind)],
            "values": base64.b64encode(values.astype("<f4").tobytes()).decode(),
            "tile": tile,
            "score": score,
            "steps": run.agent.steps,
            "games": run.trainer.get_progress().episodes,
            "greedyPath": greedy_path,
            "greedyText": run.describe_path(greedy_path) if run.agent.steps else "nothing is learned yet",
            "optimalPath": optimal_path,
            "optimalText": run.describe_path(optimal_path) if optimal_path else "",
            "update": run.last_update,
            "warnings": warnings,
            "stall": stall,
            "curve": run.curve.points,
        }


def _get_warnings(world: GridWorld) -> list[str]:
    """Return the world's warnings, in the page's terms."""
    if world.compute_goal_distance() is None:
        return ["No path reaches the goal: traps block every way. Click a trap to remove it."]
    return [text.replace("to_lose", "To lose") for text in world.get_warnings()]


def _is_terminal_type(world: GridWorld, tile_type: int) -> bool:
    return any(map(world.is_terminal_tile, np.flatnonzero(world.tiles == tile_type)[:1]))


def _resize_map(text: str, width: int, height: int) -> str:
    """Crop the map, or pad it with empty tiles, at the right and the bottom."""
    grid = np.pad(parse_map(text), ((0, height), (0, width)), constant_values=EMPTY)[:height, :width]
    if GOAL not in grid or START not in grid:
        name = "start" if GOAL in grid else "goal"
        raise RachelError(f"A size of {width} × {height} would cut the {name} off your map.")
    return format_map(grid)
