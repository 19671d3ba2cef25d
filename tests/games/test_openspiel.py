import pickle
import runpy
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import rachel
from rachel.core.chance import advance_enumeration
from rachel.errors import RachelError
from rachel.games import Chance, KuhnPoker, LeducPoker
from rachel.rl.compiler.runner import to_hashable
from rachel.rl.envs.factory import make_from_spec, resolve_env

LiarsDice = runpy.run_path(str(Path(__file__).parents[2] / "examples/liars_dice.py"))["LiarsDice"]


@pytest.fixture
def pyspiel():
    return pytest.importorskip("pyspiel")


def iter_outcomes(function):
    chance = Chance(enumerating=True)
    while True:
        chance.path_probability[0] = 1.0
        yield function(chance), chance.path_probability[0]
        if not advance_enumeration(chance.chance_state):
            return


def enumerate_game(game):
    """Return the chance probability of each (actions, returns) pair, and the information set count."""
    terminals, information_sets = Counter(), set()

    def visit(state, probability, actions, returns):
        player = game.turn(state)
        information_sets.add((player, to_hashable(game.observe(state, player))))
        for action in (action for action in range(game.actions) if game.legal(state, action)):
            outcomes = iter_outcomes(lambda chance, action=action: game.move(deepcopy(state), action, chance))
            for (next_state, rewards, terminated), weight in outcomes:
                if terminated:
                    terminals[(*actions, action), tuple(returns + rewards)] += probability * weight
                else:
                    visit(next_state, probability * weight, (*actions, action), returns + rewards)

    for state, probability in iter_outcomes(game.start):
        visit(state, probability, (), np.zeros(game.players))
    return terminals, len(information_sets)


def enumerate_pyspiel_game(game):
    terminals = Counter()

    def visit(state, probability, actions):
        if state.is_terminal():
            terminals[actions, tuple(state.returns())] += probability
        elif state.is_chance_node():
            for outcome, weight in state.chance_outcomes():
                visit(state.child(outcome), probability * weight, actions)
        else:
            for action in state.legal_actions():
                visit(state.child(action), probability, (*actions, action))

    visit(game.new_initial_state(), 1.0, ())
    return terminals


@pytest.mark.parametrize(
    ("game", "name", "information_set_count"),
    [
        (KuhnPoker(), "kuhn_poker", 12),
        (LeducPoker(), "leduc_poker", 288),
        (LiarsDice(sides=3), "liars_dice(dice_sides=3)", 192),
        (None, "leduc_poker", 936),
        (None, "goofspiel(num_cards=4,imp_info=True,points_order=descending)", 162),
        (None, "cliff_walking(height=3,width=3,horizon=3)", None),
    ],
)
def test_game_tree_matches_openspiel(pyspiel, game, name, information_set_count):
    terminals, count = enumerate_game(game or resolve_env(f"openspiel:{name}").game)
    assert terminals == pytest.approx(enumerate_pyspiel_game(pyspiel.load_game_as_turn_based(name)))
    assert information_set_count in (count, None)


@pytest.mark.parametrize("game", [KuhnPoker(), LeducPoker()], ids=["kuhn", "leduc"])
def test_poker_compiles_and_hides_opponent_card(game):
    state = game.start(Chance(0))
    other = deepcopy(state)
    other.hands[1] = type(state.hands[1])((state.hands[1] + 1) % 3)
    for view in game.observe, game.show:
        assert view(state, 0) == view(other, 0)
        assert view(state, 1) != view(other, 1)
    assert resolve_env(game).compiled


def test_pending_simultaneous_action_is_hidden(pyspiel):
    game = resolve_env("openspiel:matrix_rps").game
    rock, paper = (game.move(game.start(Chance()), action, Chance())[0] for action in (0, 1))
    assert (game.observe(rock, 1), game.show(rock, 1)) == (game.observe(paper, 1), game.show(paper, 1))
    assert to_hashable(rock) != to_hashable(paper)
    assert pickle.loads(pickle.dumps(rock)) == rock != paper
    assert game.move(rock, 1, Chance())[1:] == ([-1, 1], True)


def test_pyspiel_game_trains_and_reloads(pyspiel, tmp_path):
    game = pyspiel.load_game("catch", {"rows": 4, "columns": 3})
    rachel.QLearning(seed=0).learn(game, 3000).save(tmp_path / "agent")
    agent = rachel.load(tmp_path / "agent")
    env_factory = make_from_spec(agent.env_spec)
    assert env_factory.name == "openspiel:catch(columns=3,rows=4)"
    assert rachel.solve(env_factory).grade(agent).value == pytest.approx(1)


def test_options_override_parameters(pyspiel):
    assert resolve_env("openspiel:kuhn_poker(players=4)", {"players": 3}).spaces.players == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kuhn_pokr", "Did you mean 'kuhn_poker'"),
        ("", "no game ''"),
        ("kuhn_poker(cards=3)", "Unknown parameter 'cards'"),
        ("kuhn_poker(players=two)", "Wrong type for parameter players"),
        ("kuhn_poker(", "Cannot load"),
        ("mfg_garnet", "mean-field"),
        ("negotiation", "samples its own chance"),
    ],
)
def test_invalid_name_raises(pyspiel, name, message):
    with pytest.raises(RachelError, match=message):
        resolve_env(f"openspiel:{name}")


@pytest.mark.parametrize("name", ["efg_game(filename=game.efg)", "misere(game=efg_game(filename=game.efg))"])
def test_env_spec_cannot_read_file(pyspiel, name):
    with pytest.raises(RachelError, match="reads a file"):
        make_from_spec({"name": f"openspiel:{name}", "options": {}})


def test_missing_extra_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    with pytest.raises(RachelError, match=r"\[openspiel\]"):
        resolve_env("openspiel:kuhn_poker")
