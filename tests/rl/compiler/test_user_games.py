import random
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import rachel
from rachel.errors import RulesError
from rachel.rl.compiler import translator
from rachel.rl.compiler.checks import check_rules
from rachel.rl.envs.factory import resolve_env

STRIDES = [1, 2]


def clamp(position, length):
    return min(position, length)


class Walk(rachel.Game):
    """Stride 1 is certain, and stride 2 may slip. The subclasses keep the same game in other types of state."""

    length = 6
    actions = 2

    def pack(self, position, fatigue):
        return position, fatigue

    def unpack(self, state):
        return state[0], state[1]

    def start(self, chance):
        return self.pack(0, 0)

    def move(self, state, action, chance):
        position, fatigue = self.unpack(state)
        stride = 0 if action == 1 and chance.flip(0.25) else STRIDES[action]
        position = clamp(position + stride, self.length)
        return self.pack(position, 0.5 * action), -1 - fatigue / 10, position == self.length

    def observe(self, state):
        return self.unpack(state)


class Position(NamedTuple):
    position: int
    fatigue: float


@dataclass
class Walker:
    position: int
    fatigue: float


class NamedTupleWalk(Walk):
    def pack(self, position, fatigue):
        return Position(position, fatigue)


class DictWalk(Walk):
    def pack(self, position, fatigue):
        return {"position": position, "fatigue": fatigue}

    def unpack(self, state):
        return state["position"], state["fatigue"]


class DataclassWalk(Walk):
    def pack(self, position, fatigue):
        return Walker(len(f"{position}") if self.length < 0 else position, fatigue)

    def unpack(self, state):
        return state.position, state.fatigue


class SuperWalk(DataclassWalk):
    def pack(self, position, fatigue):
        return Walker(position, fatigue)

    def move(self, state, action, chance):
        return super().move(state, action, chance)


def assert_same_episodes(game, reference):
    actual, expected = (rachel.evaluate("random", each, 200) for each in (game, reference))
    np.testing.assert_array_equal(actual.returns, expected.returns)
    np.testing.assert_array_equal(actual.lengths, expected.lengths)


@pytest.mark.parametrize("game_class", [NamedTupleWalk, DictWalk, SuperWalk])
def test_state_types_compile_and_agree(game_class):
    env_factory = resolve_env(game_class())
    assert_same_episodes(env_factory, Walk(compiled=False))
    assert env_factory.compiled


def test_fallback_names_the_construct_and_line_and_is_cached(caplog, monkeypatch):
    assert not resolve_env(DataclassWalk()).compiled
    assert (
        "an f-string does not compile; build text in show(), not in the rules (test_user_games.py, line" in caplog.text
    )
    assert "return Walker(len(f" in caplog.text
    monkeypatch.setattr(translator, "_results", {})
    monkeypatch.setattr(translator.Translator, "_compile", None)
    runner = resolve_env(DataclassWalk()).runner
    assert (runner.compiled, "an f-string" in runner.fallback_reason) == (False, True)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("crazy_eights", "CrazyEights"),
        ("kalah", "Kalah"),
        ("kuhn", "Kuhn"),
        ("leduc", "Leduc"),
        ("lost_sales", "LostSales"),
        ("pig", "Pig"),
        ("rock_paper_scissors", "RockPaperScissors"),
    ],
)
def test_natural_games_compile_train_and_reload(name, class_name, shared_data, tmp_path):
    reference = f"{shared_data.parent}/games/{name}.py:{class_name}"
    env_factory, uncompiled = resolve_env(reference), resolve_env(reference, {"compiled": False})
    report = check_rules(env_factory.runner, games=3)
    assert (report.problems, report.compiled) == ([], name != "kuhn")
    rachel.NeuralQ(seed=0).learn(env_factory, 2000, keep_best=False).save(tmp_path / "agent.rachel")
    agent, game = rachel.load(tmp_path / "agent.rachel"), env_factory.game
    actual, expected = (rachel.evaluate(agent, each, 4, max_steps=100) for each in (env_factory, uncompiled))
    np.testing.assert_array_equal([actual.returns, actual.lengths], [expected.returns, expected.lengths])
    row, _ = game.reset(seed=0)
    np.testing.assert_array_equal(agent.q_values(game.observe(game.state)), agent.q_values(row))


class LateChange(rachel.Game):
    """Action 1 advances, and action 0 ends the game. Random play never gets as far as the change."""

    actions, mode = 2, 0

    def start(self, chance):
        return 0, False, [1]

    def observe(self, state):
        return state[0]

    def move(self, state, action, chance):
        depth, bonus, items = state
        if action == 0 or depth == 45:
            return state, bonus + sum(items), True
        if depth >= 40 and self.mode == 0:
            return (depth + 1, bonus + 1, items), 0, False
        if depth >= 40 and self.mode == 1:
            return (depth + 1, bonus, [*items, *items]), 0, False
        if depth >= 40:
            return (depth + 1, bonus, [items[0] / 2 + 1]), 0, False
        return (depth + 1, bonus, items), 0, False


@pytest.mark.parametrize(("mode", "expected", "stays_compiled"), [(0, 6, False), (1, 32, True), (2, 1.96875, False)])
def test_late_changes_of_type_or_length_give_pythons_result(mode, expected, stays_compiled, caplog):
    for get_value in lambda env: rachel.solve(env).value, lambda env: rachel.evaluate(lambda _: 1, env, 5).mean_return:
        caplog.clear()
        env_factory = resolve_env(LateChange(mode=mode))
        assert env_factory.compiled
        assert (get_value(env_factory), env_factory.compiled) == (expected, stays_compiled)
        assert caplog.text.count("runs uncompiled") == (not stays_compiled)


def test_training_is_unchanged_by_a_fallback_in_mid_run(tmp_path):
    agents = [rachel.QLearning(seed=0, curiosity=9).learn(LateChange(compiled=each), 20_000) for each in (True, False)]
    assert rachel.evaluate(agents[0], LateChange(), 1).mean_return == 6
    np.testing.assert_array_equal(*(agent.q_values(np.arange(46)[:, None]) for agent in agents))


class SharedList(rachel.Game):
    actions = 1

    def start(self, chance):
        return [[0] * 2] * 2

    def move(self, state, action, chance):
        state[0][0] += 1
        return state, state[1][0], state[0][0] == 3


def test_shared_references_in_a_state_are_preserved():
    assert rachel.evaluate("random", SharedList(), 2).mean_return == 1 + 2 + 3


def test_changed_constants_and_helpers_are_never_stale(monkeypatch):
    def get_length():
        return rachel.evaluate(lambda _: 0, Walk(), 1).mean_length

    assert get_length() == 6
    monkeypatch.setitem(globals(), "STRIDES", [2, 2])
    assert get_length() == 3
    monkeypatch.setitem(globals(), "clamp", lambda position, length: length)
    assert get_length() == 1


@pytest.mark.parametrize(
    ("module", "imports", "expression"),
    [
        ("wave", "import wave", "wave.Prize.get_value()"),
        ("prizes", "", "__import__('prizes').Prize.get_value()"),
        ("package/inner", "import package.inner", "package.inner.Prize().value"),
    ],
)
def test_edited_modules_are_never_stale(module, imports, expression, tmp_path):
    (tmp_path / "package").mkdir()
    for prize in 1, 2:
        (tmp_path / f"{module}.py").write_text(
            textwrap.dedent(f"""
            from typing import NamedTuple
            class Prize(NamedTuple):
                value: int = {prize}
                @staticmethod
                def get_value():
                    return {prize}
            """)
        )
        (tmp_path / "game.py").write_text(
            textwrap.dedent(f"""
            import rachel
            {imports}
            class Once(rachel.Game):
                actions = 1
                def start(self, chance):
                    return 0
                def move(self, state, action, chance):
                    return 0, {expression}, True
            """)
        )
        env_factory = resolve_env(f"{tmp_path}/game.py:Once")
        assert (rachel.evaluate("random", env_factory, 1).mean_return, env_factory.compiled) == (prize, bool(imports))


class Overrun(rachel.Game):
    actions = 2

    def start(self, chance):
        return np.zeros(3, np.int64)

    def move(self, state, action, chance):
        state[chance.integer(3) if chance.flip(0.9999) else 10**9] = action
        return state, 0, False


@pytest.mark.parametrize("compiled", [True, False])
def test_index_error_gives_the_line_and_a_seed(compiled, caplog):
    seed, messages = 5, []
    for _ in range(2):
        with pytest.raises(RulesError, match=r"IndexError[^$]*line \d+: state\[chance") as caught:
            rachel.QLearning(seed=seed).learn(Overrun(compiled=compiled), 10**6)
        messages.append(str(caught.value))
        seed = int(messages[0].split("--seed ")[1].split(")")[0])
    assert (messages[0], "uncompiled" in caplog.text) == (messages[1], False)


def create_broken_game(**rules):
    return type("Broken", (Walk,), {"compiled": False} | rules)()


def count_moves(self, state, action, chance):
    self.count = getattr(self, "count", 0) + 1
    return state, 0, True


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"move": lambda self, state, action, chance: (state, random.Random().random(), True)}, "two results for the"),
        ({"move": count_moves}, "changes self.count"),
        ({"move": lambda self, state, action, chance: (state, float("nan"), True)}, "the reward is"),
        ({"move": lambda self, state, action, chance: (state, 0)}, "three values"),
        ({"legal": lambda self, state, action: state[0] < 3}, "no move is legal"),
        ({"observations": 3, "observe": lambda self, state: state[0]}, "is not in Discrete(3)"),
        ({"observations": (9,), "observe": lambda self, state: [0] * (1 + state[0])}, "wrong number of values"),
        ({"turn": lambda self, state: 1}, "turn() must return"),
    ],
)
def test_check_finds_broken_rules(rules, message):
    assert message in check_rules(resolve_env(create_broken_game(**rules)).runner).problems[0]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "move",
    [
        lambda self, state, action, chance: (state, random.random() if state[0] > 99 else 0, True),
        lambda self, state, action, chance: (state, np.random.rand() if state[0] > 99 else 0, True),  # noqa: NPY002
        lambda self, state, action, chance: (state, GENERATOR.random() if state[0] > 99 else 0, True),
        lambda self, state, action, chance: (state, self.np_random.random() if state[0] > 99 else 0, True),
        lambda self, state, action, chance: (state, np.random.default_rng().random(), True),
    ],
)
@pytest.mark.parametrize("compiled", [True, False])
def test_other_random_sources_are_refused_before_training(move, compiled):
    agent, game = rachel.QLearning(), create_broken_game(move=move, compiled=compiled, observations=(7, 7))
    with pytest.raises(RulesError, match="All chance must come from `chance`"):
        agent.learn(game, 100)
    assert agent.steps == 0


def test_random_setup_in_a_constructor_is_allowed():
    def initialize(self):
        self.length = random.choice([6])

    assert rachel.evaluate(lambda _: 0, create_broken_game(__init__=initialize), 1).mean_length == 6


def test_class_attributes_are_options():
    assert Walk(length=2).length == 2
    with pytest.raises(rachel.RachelError, match="Did you mean 'length'"):
        Walk(lenght=2)
