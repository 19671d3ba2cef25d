"""The paper's grid world (section 2.3): find the goal, and keep out of the traps."""

from copy import copy
from typing import Any

import numpy as np

from rachel.core.validation import validate_float, validate_int
from rachel.errors import RachelError
from rachel.games.chance import Chance
from rachel.games.game import Game

EMPTY, TRAP, GOAL, START, _WALL = range(5)
SYMBOLS = ".XGS"
OFFSETS = ((0, -1), (1, 0), (0, 1), (-1, 0))  # the column and row offsets of each action
MAX_SIDE = 2000


class GridWorld(Game):
    """The state is the tile and the score. The agent sees the tile, numbered row by row from the top left.

    The game restarts when the score reaches `to_win` or `to_lose`. That is its end only where the goal or a
    trap decides it alone. Otherwise it is a cut-off, since the agent cannot see the score.

    `map` replaces the random layout that `seed` draws: rows of `.`, `X` (trap), `G` (goal) and `S` (start),
    separated by line breaks or `/`.
    """

    actions = 4
    action_names = ("up", "right", "down", "left")

    def __init__(
        self,
        width: int = 9,
        height: int = 6,
        trap_chance: float = 0.1,
        reward_rng: float = 0.0,
        to_win: float = 100.0,
        to_lose: float = -100.0,
        trap_punish: float = 200.0,
        goal_reward: float = 200.0,
        move_punish: float = 1.0,
        seed: int = 0,
        map: str | None = None,
    ) -> None:
        validate_float("trap_chance", trap_chance, 0, 1)
        validate_float("reward_rng", reward_rng, 0)
        validate_float("to_win", to_win, 0, exclusive_minimum=True)
        validate_float("to_lose", to_lose)
        if to_lose >= 0:
            raise RachelError(f"to_lose must be below 0, where the score starts, not {to_lose!r}.")
        for name, points in (("trap_punish", trap_punish), ("goal_reward", goal_reward), ("move_punish", move_punish)):
            validate_float(name, points)
        validate_int("seed", seed, 0)
        self.trap_chance, self.seed, self.map = trap_chance, seed, map
        self.reward_rng, self.to_win, self.to_lose = float(reward_rng), float(to_win), float(to_lose)
        self.trap_punish, self.goal_reward = float(trap_punish), float(goal_reward)
        self.move_punish = float(move_punish)
        grid = generate_grid(width, height, trap_chance, seed) if map is None else parse_map(map)
        self.height, self.width = grid.shape
        self.tiles = grid.ravel()
        self.origin = int(np.flatnonzero(self.tiles == START)[0])
        self.observations = grid.size
        self.keeps_score = True

    def start(self, chance: Chance) -> tuple[int, float]:
        return self.origin, 0.0

    def move(self, state: Any, action: int, chance: Chance) -> tuple[tuple[int, float], float, bool]:
        tile = self.get_next_tile(state[0], action)
        reward = -self.move_punish
        if self.tiles[tile] == TRAP:
            reward -= self.trap_punish
        elif self.tiles[tile] == GOAL:
            reward += self.goal_reward
        if self.reward_rng > 0:
            reward += chance.normal(0.0, self.reward_rng)
        return (tile, state[1] + reward if self.keeps_score else 0.0), reward, self.is_terminal_tile(tile)

    def get_next_tile(self, tile: int, action: int) -> int:
        column_offset, row_offset = OFFSETS[action]
        column = min(max(tile % self.width + column_offset, 0), self.width - 1)
        row = min(max(tile // self.width + row_offset, 0), self.height - 1)
        return row * self.width + column

    def is_terminal_tile(self, tile: int) -> bool:
        if self.tiles[tile] == GOAL:
            return self.goal_reward >= self.to_win
        return self.tiles[tile] == TRAP and -self.trap_punish <= self.to_lose

    def cut_off(self, state: Any) -> bool:
        return not self.to_lose < state[1] < self.to_win

    def observe(self, state: Any) -> int:
        return state[0]

    def get_solver_variant(self) -> GridWorld:
        without_score = copy(self)
        without_score.keeps_score, without_score.reward_rng = False, 0.0
        return without_score

    def compute_goal_distance(self) -> int | None:
        """The length of the shortest path to a goal that no trap ends, if there is one."""
        tiles = np.pad(self.tiles.reshape(-1, self.width), 1, constant_values=_WALL).ravel()
        offsets = np.array([column + row * (self.width + 2) for column, row in OFFSETS])
        is_open = (tiles != _WALL) & ((tiles != TRAP) | (-self.trap_punish > self.to_lose))
        frontier, steps = np.flatnonzero(tiles == START), 0
        while len(frontier):
            is_open[frontier], steps = False, steps + 1
            neighbors = (frontier[:, None] + offsets).ravel()
            frontier = np.unique(neighbors[is_open[neighbors]])
            if (tiles[frontier] == GOAL).any():
                return steps
        return None

    def get_warnings(self) -> list[str]:
        steps = self.compute_goal_distance()
        if steps is None:
            return ["No path reaches the goal: traps block every way. Lower trap_chance, or change the seed."]
        if -(steps - 1) * self.move_punish <= self.to_lose:
            return [f"The goal is {steps} steps away, and the score reaches to_lose sooner. Lower to_lose."]
        return []

    def show(self, state: Any) -> str:
        symbols = np.array(list(SYMBOLS))[self.tiles]
        symbols[state[0]] = "@"
        return "\n".join([*(" ".join(row) for row in symbols.reshape(-1, self.width)), f"Score: {state[1]:g}"])


def generate_grid(width: int, height: int, trap_chance: float, seed: int) -> Any:
    """The start is the top left corner, and the goal lies in the far half of the longer side."""
    validate_int("width", width, 1, MAX_SIDE)
    validate_int("height", height, 1 if width > 1 else 2, MAX_SIDE)
    random = np.random.default_rng(seed)
    grid = np.where(random.random((height, width)) < trap_chance, TRAP, EMPTY)
    nearest = (0, (width + 1) // 2) if width >= height else ((height + 1) // 2, 0)
    grid[tuple(random.integers(nearest, (height, width)))] = GOAL
    grid[0, 0] = START
    return grid


def format_map(grid: Any) -> str:
    return "/".join("".join(SYMBOLS[tile] for tile in row) for row in grid.tolist())


def parse_map(text: str) -> Any:
    if not isinstance(text, str):
        raise RachelError(f"map must be text, such as 'S.X/..G', not {text!r}.")
    rows = ["".join(line.split()).upper() for line in text.replace("/", "\n").splitlines() if line.strip()]
    for number, row in enumerate(rows, 1):
        if unknown := set(row) - set(SYMBOLS):
            raise RachelError(
                f"Row {number} of the map has {min(unknown)!r}. Use . (empty), X (trap), G (goal) and S (start)."
            )
        if len(row) != len(rows[0]):
            raise RachelError(f"Row {number} of the map has {len(row)} tiles, but row 1 has {len(rows[0])}.")
    if "".join(rows).count("S") != 1 or "G" not in "".join(rows):
        raise RachelError("The map needs exactly one start (S) and at least one goal (G).")
    return np.array([[SYMBOLS.index(symbol) for symbol in row] for row in rows])
