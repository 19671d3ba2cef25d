"""Compiled code gives Python's result, or raises FallbackError. Python itself is the oracle."""

import copy
import dataclasses
import itertools
import math
import random
import runpy
import warnings
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

import numpy as np
import pytest

from rachel.games.observations import flatten_numbers
from rachel.rl.compiler.dependencies import Dependencies
from rachel.rl.compiler.errors import FallbackError
from rachel.rl.compiler.translator import Translator
from rachel.rl.compiler.type_inference import TypeRegistry


class Buffers(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray


class Subject:
    pass


def call_function(subject, buffers):
    results = subject.function(int(buffers.inputs[0]), int(buffers.inputs[1]), int(buffers.inputs[2]))
    for index, result in enumerate(results):
        buffers.outputs[index] = result
    return len(results)


def compile_function(function):
    subject, buffers = Subject(), Buffers(np.zeros(3, np.int64), np.zeros(500))
    subject.function = function
    dependencies = Dependencies(subject, ["function"], [call_function])
    translator = Translator(subject, dependencies, TypeRegistry(dependencies.assigned_attributes), dependencies.hash)
    call = translator.bind(call_function, buffers)

    def run(*inputs):
        buffers.inputs[:] = inputs
        return buffers.outputs[: call()].tolist()

    return run


class Suit(Enum):
    RED = "r"
    BLACK = "b"

    @property
    def opposite(self):
        return Suit.RED if self is Suit.BLACK else Suit.BLACK

    def get_points(self):
        return 2 if self is Suit.RED else 3


class Rank(IntEnum):
    LOW = 3
    HIGH = 10


@dataclass(frozen=True, order=True)
class Card:
    rank: int
    suit: Suit = field(default=Suit.RED, compare=False)


@dataclass
class Player:
    hand: list[Card] = field(default_factory=list)
    score: float = 0
    last: Card | None = None

    def __post_init__(self):
        self.score += 1

    def take(self, card, *, bonus=2):
        self.hand.append(card)
        self.score += card.rank * bonus
        self.last = card

    @property
    def size(self):
        return len(self.hand)

    @staticmethod
    def double(value):
        return 2 * value

    @classmethod
    def create(cls):
        return cls()


class Point(NamedTuple):
    x: int
    y: int = 4

    def get_norm(self):
        return abs(self.x) + abs(self.y)


POINTS = {Suit.RED: 1, Suit.BLACK: 5}
CONFIG = {"size": 3, "weights": [0.5, 1.5], "name": "a"}
LINES = [(0, 1, 2), (2, 1, 0), (1, 1, 1)]
TABLE = np.arange(6).reshape(2, 3)


def use_lists(a, b, c):
    items = [a, b, c, 5, a]
    copied = items.copy()
    items.insert(b, 9)
    items.remove(a)
    items.extend(x * 2 for x in copied if x)
    items += [c]
    items[1:3] = [7]
    del items[0]
    first, *middle, last = items
    items.sort(key=lambda x: abs(x - b), reverse=c > 0)
    copied.reverse()
    grid = [[] for _ in range(2)]
    grid[a % 2].append(b)
    grid[0].append(c)
    weights = [0] * 2
    weights[1] = 0.5
    queue = deque([a, b], maxlen=3)
    queue.append(c)
    queue.append(1)
    queue.appendleft(2)
    queue.rotate(a)
    return [
        *items, *copied[::-2], *copied[a:b], *middle, first, last, items.pop(), items.pop(0), items.count(a),
        copied.index(c), *sorted(copied), *grid[0], *weights, queue.popleft(), *queue, copied < items, copied == [a],
        *[i * x + y for i, (x, y) in enumerate(zip(items, reversed(copied), strict=False), 1)], *range(a, b, c or 1),
        b in range(a, 9, 2), c in copied, a not in (b, c), *(tuple(copied)[:2] + (a,)), len({a, b, c}),  # noqa: RUF005
    ]  # fmt: skip


def use_builtins(a, b, c):
    values, counts = [a, b, c], {}
    for value in values:
        counts[value] = counts.get(value, 0) + 1

    def shift(value):
        return value + c

    return [
        sum(x for x in values), sum([0.1] * 10), sum(x / 10 for x in values), min(values), max(a, b, 0.5),
        max(values, key=lambda x: -x), min((x for x in values if x > 2), default=-7), any(x > 1 for x in values),
        all(values), next((x for x in values if x < 0), 9), *divmod(a, 3), round(a / 2), int(-a / 2), abs(b),
        a < b <= c, (a or b) and c, 2**-abs(a), a // -2, b % -3, a / 4 % 0.75, a.bit_count(), math.floor(a / 3),
        math.sqrt(abs(a)), *counts.values(), max(Counter(values).values()), shift(a), CONFIG["size"],
        CONFIG["weights"][a % 2], CONFIG["name"] == "a", any(all(values[i] > 0 for i in line) for line in LINES),
        max((a, b), (b, c))[1], *[key * value for key, value in {x: x + 1 for x in values}.items()],
    ]  # fmt: skip


def use_records(a, b, c):
    player, suit = Player.create(), Suit("r" if a > 0 else "b")
    player.take(Card(a, suit))
    player.take(Card(b), bonus=c)
    clone = copy.deepcopy(player)
    clone.hand.clear()
    point, best = Point(a)._replace(y=b), None
    for card in player.hand:
        if best is None or card > best:
            best = card
    x, y = point
    match point, suit:
        case Point(0, y), _:
            matched = y
        case Point(x=1 | 2), Suit.RED if c > 0:
            matched = 20
        case _:
            matched = 30
    match [a, b, c]:
        case [first, *rest] if first < 0:
            matched += sum(rest)
    return [
        player.score, player.size, clone.size, Player.double(a), player.last == Card(b, Suit.BLACK), best.rank,
        dataclasses.replace(best, rank=c).rank, point.get_norm(), x + y, point == (a, b), POINTS[suit.opposite],
        suit.get_points(), suit.value == "r", Rank(3) + Rank.HIGH, [*Rank][a % 2].value, matched,
        sorted(player.hand)[0].rank, Card(c) in player.hand, len(Suit), *[each is suit for each in Suit],
    ]  # fmt: skip


def use_iterators(a, b, c):
    values, counts, held = [a, b, c], Counter([a, b, c, a]), {a, b}
    held |= {c}
    held.discard(b)
    frozen, top = frozenset(values) - {0}, Card(a) if b else None
    return [
        *map(abs, values), *filter(lambda x: x > 0, values), *[x * y for x, y in itertools.combinations(values, 2)],
        *[y - x for x, y in itertools.pairwise(values)], *[sum(each) for each in zip(*[values, [1, 2]])],  # noqa: B905
        *itertools.chain(values, [7]), len(list(itertools.product(values, range(a)))), *sorted(held ^ frozen),
        held <= frozen, held == {a, c}, max(counts, key=counts.get), counts.most_common(1)[0][1], dict(counts)[a],
        Point(*(a, b)).y, bool(values[a:] and b > 0), round(a / 8 + b / 200, 2), round(c * 1.005, 2), round(a, 1),
        1 if (found := top and top.rank > 0) else 2, found is None,
    ]  # fmt: skip


def use_arrays(a, b, c):
    board = np.zeros((2, 3), np.int8)
    board[0, :] = a
    board[1] = [a, b, c]
    board[:, 1] += 1
    scaled = np.array([a, b, c], np.float32) / 10
    return [
        *board.ravel(), *board.T.flatten(), board.sum(), (board == a).any(), np.all(board[:, 0] == a), *scaled,
        np.argmax(board[1]), board.max(), *np.concatenate((TABLE[0], TABLE[1, ::-1])), *np.where(board[1] > 0, 1, 2),
        *np.roll(TABLE[1], a), np.count_nonzero(board), *(~(b < TABLE)).flat, *np.arange(3) * c, board.shape[1],
    ]  # fmt: skip


@pytest.mark.parametrize("function", [use_lists, use_builtins, use_records, use_iterators, use_arrays])
def test_supported_constructs_match_python(function):
    compiled, generator = compile_function(function), random.Random(0)
    for _ in range(150):
        inputs = [generator.randint(-3, 4) for _ in range(3)]
        assert compiled(*inputs) == flatten_numbers(function(*inputs)), inputs


LEAVES = (
    "a",
    "b",
    "2",
    "-1",
    "0",
    "0.5",
    "63",
    "True",
    "(a > b)",
    "(a if b else 0.25)",
    "small[0]",
    "wide[1]",
    "flags[0]",
    "single[1]",
)
BINARY_OPERATORS = "+", "-", "*", "/", "//", "%", "<", "==", ">=", "and", "or"
UNARY_TEMPLATES = (
    "-{}",
    "abs({})",
    "int({})",
    "round({})",
    "float({})",
    "(not {})",
    "[4, 5, 6][int({})]",
    "math.sqrt({})",
    "~int({})",
)
BINARY_TEMPLATES = (
    "min({}, {})",
    "sum([{}, {}])",
    "(int({}) << int({}) % 70)",
    "(int({}) >> int({}))",
    "({} ** (int({}) % 70 - 3))",
    "(int({}) & int({}))",
)
EDGE_INPUTS = 0, 1, -1, 2, -7, 100, 127, 2**31, 2**53 + 1, -(2**53) - 1, 2**62, 2**63 - 1, -(2**63)


def generate_expression(generator, depth):
    if depth == 0:
        return generator.choice(LEAVES)
    left, right = generate_expression(generator, depth - 1), generate_expression(generator, generator.randrange(depth))
    templates = [f"({{}} {operator} {{}})" for operator in BINARY_OPERATORS] * 2
    return generator.choice([*templates, *UNARY_TEMPLATES, *BINARY_TEMPLATES]).format(left, right)


@pytest.mark.parametrize("seed", range(2))
def test_generated_arithmetic_matches_python_or_falls_back(seed, tmp_path):
    generator = random.Random(seed)
    expressions = [generate_expression(generator, generator.randint(1, 3)) for _ in range(60)]
    lines = ["import math", "import numpy as np"]
    for index, expression in enumerate(expressions):
        lines += [f"def f{index}(a, b, small, wide, flags, single):", f"    return split({expression})"]
    lines += ["def split(x):", "    return [float(int(x) % 1000), float(x) if abs(float(int(x) >> 20)) < 1e9 else 0.0]"]
    lines += ["def select(a, b, index):", "    wide = np.array([a, b])"]
    lines += ["    arrays = np.array([a % 128], np.int8), wide, wide > 0, np.array([a % 8, b % 8 / 4], np.float32)"]
    for index in range(len(expressions)):
        lines += [f"    if index == {index}:", f"        return f{index}(a, b, arrays[0], wide, arrays[2], arrays[3])"]
    (tmp_path / "generated.py").write_text("\n".join([*lines, "    return [0.0]"]))
    function = runpy.run_path(str(tmp_path / "generated.py"))["select"]
    compiled, agreed_count = compile_function(function), 0
    for index, expression in enumerate(expressions):
        for a, b in [generator.choices(EDGE_INPUTS, k=2) for _ in range(60)]:
            try:
                actual = compiled(a, b, index)
            except FallbackError:
                continue
            with warnings.catch_warnings(action="ignore"):
                assert actual == function(a, b, index), (expression, a, b)
            agreed_count += 1
    assert agreed_count > 0.5 * 60 * len(expressions)


def diverge_from_numba(a, b, case):
    """For a = 1 and b = 2, Numba alone would return another result than Python in each case, or not raise."""
    flags, narrow = np.array([a, b]) > 0, np.array([100 * a], np.int8)
    if case == 0:
        return [float(b ** (a - 2))]
    if case == 1:
        return [10 ** (a + 18) / 1e18]
    if case == 2:
        return [float(flags[0] + flags[1])]
    if case == 3:
        return [float(narrow[0] * b)]
    if case == 4:
        return [math.sqrt(-a)]
    if case == 5:
        return [float((2**53 + a if b else 0.5) % 2)]
    if case == 6:
        return [float(a << 64)]
    if case == 7:
        LINES.append((a, b, a))
    if case == 8:
        alias = numbers = [a, b]
        numbers[0] = 0.5
        return [float(alias[0])]
    if a > b:
        unbound = 1.0
    return [unbound]


def test_known_differences_fall_back():
    compiled = compile_function(diverge_from_numba)
    assert compiled(1, 0, 9) == [1.0]
    for case in range(10):
        with pytest.raises(FallbackError) as caught:
            compiled(1, 2, case)
        assert "test_python_semantics.py, line" in str(caught.value), case
