"""Generated games give the same episodes compiled as in plain Python, whether or not they fall back."""

import random
import runpy

import numpy as np
import pytest

from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.policies import RandomPolicy

TEMPLATE = """
from collections import deque
from dataclasses import dataclass, field
from enum import Enum

import rachel

class Color(Enum):
    RED = 0
    BLUE = 1

@dataclass(frozen=True)
class Token:
    color: Color
    size: int

@dataclass
class State:
    pile: list[int]
    rows: list[list[Token]] = field(default_factory=lambda: [[], []])
    queue: deque[int] = field(default_factory=deque)
    held: Token | None = None
    count: int = 1
    score: float = 0.0
    flag: bool = False
    turn: int = 0

class Generated(rachel.Game):
    actions = 3

    def start(self, chance):
        return State(chance.sample(range(-3, 6), 4))

    def legal(self, state, action):
        return action == 0 or bool({legal})

    def observe(self, state):
        return state.pile[:3], state.held, state.rows[0][-2:], state.flag, state.count % 100

    def move(self, state, action, chance):
        state.turn += 1
{statements}
        return state, state.score + len(state.queue), state.turn == 12
"""
INTEGERS = (
    "action", "state.turn", "state.count % 7", "len(state.pile)", "sum(state.pile[::2]) % 9", "chance.integer(3)",
    "max(state.queue, default=-2)", "(state.held.size if state.held else -1)", "-state.turn // 3", "state.flag",
    "sum(each.size for row in state.rows for each in row if each.color is Color.RED) % 5",
)  # fmt: skip
CONDITIONS = (
    "{n} < {m}", "{n} in state.pile", "not state.flag", "state.held is None", "state.pile[1:] > state.pile[:-1]",
    "any(each % 2 == {n} for each in state.queue)", "Token(Color.RED, {n}) in state.rows[0]", "0 <= {n} <= {m}",
)  # fmt: skip
STATEMENTS = (
    "state.pile.append({n})", "state.pile.insert({n}, {m})", "state.pile = sorted(state.pile, reverse={c})[:6]",
    "state.pile[:1] = [{n}] * ({m} % 3)", "chance.shuffle(state.pile)", "state.queue.appendleft({n})",
    "state.queue.rotate({n})", "state.count += chance.draw(state.pile) if state.pile else {n}", "state.flag = {c}",
    "state.rows[{n} % 2].append(Token(Color({m} % 2), {n}))",
    "state.held = state.rows[0].pop() if state.rows[0] else None",
    "state.rows.reverse()", "state.score = state.score / 2 + {n} * 0.1", "state.score -= 2 ** -abs({n})",
    "state.count = state.count * 3 + {n}", "state.pile = [each - {n} for each in state.pile if each != {m}]",
)  # fmt: skip
# Compiled code cannot follow these, and must leave for Python.
HAZARDS = "state.count *= 10**10", "state.flag = state.flag + 2", "state.rows[1] = state.rows[0]"


def generate_game(seed, hazard):
    generator = random.Random(seed)

    def fill(template, integers=INTEGERS):
        numbers = {name: f"({generator.choice(integers)})" for name in "nm"}
        return template.format(**numbers, c=generator.choice(CONDITIONS).format(**numbers))

    lines = [f"if {fill('{c}')}: {fill(generator.choice(STATEMENTS))}" for _ in range(6)]
    lines += [fill(statement) for statement in generator.sample(STATEMENTS, 8)]
    generator.shuffle(lines)
    lines += [f"if state.turn > 9 and chance.integer(500) == 0: {hazard}; {hazard}"] if hazard else []
    legal = fill("{c}", [each for each in INTEGERS if "chance" not in each])
    return TEMPLATE.format(legal=legal, statements="\n".join(" " * 8 + line for line in lines))


def record_steps(env_factory):
    batch, steps = env_factory.create_batch(64, 0), []
    select_actions = RandomPolicy().bind(batch, batch.buffers, 0)
    batch.restart()
    for _ in range(240):
        select_actions()
        batch.advance()
        steps.append(np.column_stack([batch.buffers.observations, batch.buffers.legal, batch.buffers.rewards]))
    return np.array(steps)


@pytest.mark.parametrize(("seed", "hazard"), list(enumerate([None, *HAZARDS])))
def test_generated_game_matches_python(seed, hazard, tmp_path):
    (tmp_path / "generated.py").write_text(generate_game(seed, hazard))
    game_class = runpy.run_path(str(tmp_path / "generated.py"))["Generated"]
    compiled, uncompiled = (resolve_env(game_class(compiled=each)) for each in (True, False))
    assert compiled.compiled, compiled.runner.fallback_reason
    actual, expected = (each.run_with_widening(lambda each=each: record_steps(each)) for each in (compiled, uncompiled))
    np.testing.assert_array_equal(actual, expected)
    assert compiled.compiled == (hazard is None), compiled.runner.fallback_reason
