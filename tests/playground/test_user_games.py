"""The Games tab with the game that `--env` names, without a browser."""

import base64
import json
import re

import pytest

import rachel
from rachel.core.serialization.model_file import to_bytes
from rachel.games.scene import Board, Cell, Hand
from rachel.playground.scenes import encode_fields, encode_scene
from rachel.playground.user_game import UserGame
from rachel.rl.envs.factory import resolve_env

COUNTDOWN = """import rachel

class Countdown(rachel.Game):
    actions, players, compiled = 2, 2, False

    def start(self, chance):
        return [4, 0]

    def turn(self, state):
        return state[1]

    def move(self, state, action, chance):
        remaining = state[0] - 1 - action
        return [remaining, 1 - state[1]], [int(remaining <= 0 and state[1] == each) for each in (0, 1)], remaining <= 0

    def show(self, state):
        return f"{state[0]} left"
"""


class Duel(rachel.Game):
    """Each seat has two secret cards, plays one face down, and then the other. The higher first card wins."""

    actions, players, compiled = 2, 2, False

    def start(self, chance):
        deck = chance.sample(["ant", "bee", "cod", "doe", "elk"], 4)
        return {"hands": [deck[:2], deck[2:]], "played": []}

    def turn(self, state):
        return len(state["played"]) % 2

    def observe(self, state):
        return {"hand": state["hands"][self.turn(state)], "turn": len(state["played"])}

    def move(self, state, action, chance):
        played = state["played"]
        played.append(state["hands"][self.turn(state)][action])
        payoff = 0 if len(played) < 2 else 1 if played[0] > played[1] else -1
        return state, [payoff, -payoff], len(played) == 4

    def name_action(self, state, action):
        return f"play {state['hands'][self.turn(state)][action]}"


class DuelWithFullShow(Duel):
    def show(self, state):
        return f"All hands: {state['hands']}"


class DuelWithFullScene(Duel):
    def get_scene(self, state):
        return [Hand(hand) for hand in state["hands"]]


class DuelWithRevealingNames(Duel):
    def name_action(self, state, action):
        own, other = state["hands"][self.turn(state)], state["hands"][1 - self.turn(state)]
        return f"play {own[0]}" if action == 0 else f"play {own[1]} against {other[1]}"


class DuelWithSeatShow(Duel):
    def show(self, state, player):
        return " ".join(state["hands"][player])


class Throws(rachel.SimultaneousGame):
    actions, action_names, compiled = 2, ("odd", "even"), False

    def start(self, chance):
        return 0

    def move(self, state, actions, chance):
        return 1, (1, -1) if actions[0] == actions[1] else (-1, 1), True

    def show(self, state):
        return f"round {state}"


class RareOutlier(rachel.Game):
    """The observation is None once, later than the steps from which its encoding is inferred."""

    actions, max_steps, compiled = 2, 410, False

    def start(self, chance):
        return 0

    def observe(self, state):
        return None if state == 400 else state

    def move(self, state, action, chance):
        return state + 1, 1, False


@pytest.fixture
def open_game(open_session, monkeypatch):
    seeds = iter(range(10**6))
    monkeypatch.setattr("rachel.playground.episode.secrets.randbits", lambda _: next(seeds))
    monkeypatch.setattr("rachel.playground.games._MOVE_INTERVAL", 0)
    return lambda env, **settings: open_session("games", UserGame(lambda: resolve_env(env)), **settings)


@pytest.fixture
def countdown(tmp_path):
    path = tmp_path / "countdown.py"
    path.write_text(COUNTDOWN)
    return path


def assert_hides_other_hand(games):
    episode, message = games.view.episode, json.dumps(games.frame)
    hands = episode.state["hands"]
    assert set(re.findall(r"\b(?:ant|bee|cod|doe|elk)\b", message)) == set(hands[episode.seat])


@pytest.mark.parametrize("game", [Duel, DuelWithFullShow, DuelWithFullScene, DuelWithRevealingNames, DuelWithSeatShow])
@pytest.mark.parametrize("seat", [0, 1])
def test_frames_hide_other_hand_until_end(open_game, game, seat):
    games = open_game(game, seat=seat)
    for _ in range(2):
        assert_hides_other_hand(games)
        assert games.frame["returns"] == ""
        frame = games.execute("move", action=1)
    assert all(card in json.dumps(frame["scene"]) for hand in games.view.episode.state["hands"] for card in hand)
    assert (len(frame["log"]), frame["error"]) == (4, "")
    assert ("takes no player" in frame["notice"]) == (game in (DuelWithFullShow, DuelWithFullScene))


def test_only_revealing_action_name_is_withheld(open_game):
    games = open_game(DuelWithRevealingNames)
    assert games.frame["actions"] == [(0, f"play {games.view.episode.state['hands'][0][0]}"), (1, "action 1")]


def test_watching_hints_and_undo_hide_other_hand(open_game):
    games = open_game(Duel, seat=1, seconds=1)
    frame = games.run_until(lambda frame: frame["summary"])
    assert "CFR" in frame["description"]
    assert sum(int(hint["text"].rstrip("%")) for hint in frame["hints"].values()) == pytest.approx(100, abs=1)
    games.execute("watch")
    games.session.advance()
    assert games.frame["moveCount"] == 1
    assert_hides_other_hand(games)
    games.execute("deal")
    games.execute("move", action=0)
    episode = games.view.episode
    games.set(seat=0)
    assert games.view.episode is not episode
    games.execute("undo")
    games.set(game="tictactoe")
    games.set(seat=0)
    assert games.set(game="user")["settings"]["seat"] == "1"
    assert games.view.episode is episode
    assert_hides_other_hand(games)


def test_seed_does_not_determine_hidden_deal(open_session):
    games, deals = open_session("games", game="kuhn"), set()
    for _ in range(20):
        games.set(seed=1)
        games.set(seed=0)
        deals.add(str(games.view.episode.state))
    assert len(deals) > 1  # fails with probability 6 ** -19


def test_pending_simultaneous_action_is_hidden(open_game):
    games = open_game(Throws, seat=1)
    frames = {}
    for _ in range(12):
        frames[games.view.episode.state[1][0]] = games.frame
        games.execute("deal")
    assert frames[0] == frames[1]
    assert frames[0]["scene"][0]["text"] == "round 0"


@pytest.mark.parametrize(
    "name",
    ["crazy_eights:CrazyEights", "kalah:Kalah", "leduc:Leduc", "lost_sales:LostSales", "pig:Pig"],
)
def test_shared_game_plays_to_end(open_game, shared_data, name):
    games = open_game(str(shared_data.parent / "games" / name.replace(":", ".py:")), seat=1)
    frame = games.frame
    while frame["actions"]:
        frame = games.execute("move", action=frame["actions"][-1][0])
    assert (frame["error"], games.view.episode.done) == ("", True)
    assert frame["returns"] or frame["status"] == "A draw"


def test_training_widens_observation_encoding(open_game):
    frame = open_game(RareOutlier, seconds=1).run_until(lambda frame: frame["summary"] or frame["error"])
    assert (frame["error"], frame["summary"][:17]) == ("", "Its return is 410")


def test_solution_file_opens_as_agent(open_game):
    content = base64.b64encode(to_bytes(rachel.solve(Throws())))
    frame = open_game(Throws).execute("upload", name="solution", content=content)
    assert [hint["text"] for hint in frame["hints"].values()] == ["50%", "50%"]


def test_reload_applies_edit_and_keeps_agent(open_game, countdown):
    games = open_game(f"{countdown}:Countdown")
    agent = rachel.QLearning(seed=0).learn(f"{countdown}:Countdown", 500, keep_best=False)
    games.execute("upload", name="agent", content=base64.b64encode(to_bytes(agent)))
    countdown.write_text(COUNTDOWN.replace("[4, 0]", "[7, 0]"))
    frame = games.execute("reload")
    assert (frame["scene"][0]["text"], frame["steps"]) == ("7 left", agent.steps)
    countdown.write_text(COUNTDOWN.replace("= 2, 2, False", "= 3, 2, False"))
    frame = games.execute("reload")
    assert (len(frame["actions"]), frame["hasAgent"]) == (3, False)
    assert games.execute("undo")["scene"][0]["text"] == "7 left"


def test_error_shows_line_and_reload_clears_it(open_game, countdown):
    games = open_game(f"{countdown}:Countdown")
    countdown.write_text(COUNTDOWN.replace("def turn(self, state):", "def turn(self, state)"))
    frame = games.execute("reload")
    assert ("line 9" in frame["error"], frame["scene"][0]["text"]) == (True, "4 left")
    countdown.write_text(f"{COUNTDOWN}\n    def __init__(self):\n        self.size = unknown\n")
    assert "line 20: self.size = unknown" in games.execute("reload")["error"]
    countdown.write_text(COUNTDOWN.replace("- 1 - action", "- 1 // (1 - action)"))
    assert games.execute("reload")["error"] == ""
    expected = "line 13: remaining = state[0] - 1 // (1 - action)"
    assert expected in games.execute("move", action=1)["error"]
    games.execute("deal")
    assert expected in games.execute("toggle")["error"]
    countdown.write_text(COUNTDOWN)
    assert games.execute("reload")["error"] == ""


def test_page_cannot_name_a_file(open_game, open_session, countdown):
    marker = countdown.with_name("marker")
    countdown.write_text(f"open({str(marker)!r}, 'w').close()\n{COUNTDOWN}")
    reference, agent = f"{countdown}:Countdown", rachel.NeuralQ(seed=0).prepare("cards")
    agent.env_spec = {"name": reference, "options": {}}
    commands = [
        ("set", {"settings": {"game": reference}}),
        ("open", {"settings": {"game": reference}}),
        ("reload", {"env": reference}),
        ("upload", {"name": reference, "content": base64.b64encode(to_bytes(agent))}),
    ]
    for games in open_game(Throws), open_session("games"):
        assert all(games.session.execute(name, dict(arguments)) for name, arguments in commands)
    assert not marker.exists()


def test_command_rejects_invalid_env(run_cli):
    assert "There is no file missing.py" in run_cli("playground", "--env", "missing.py:Game").err
    assert "plays a rachel.Game" in run_cli("playground", "--env", "CartPole-v1").err
    assert "needs --env" in run_cli("playground", "--set", "size=3").err


def test_ragged_board_is_padded_with_gaps():
    [board] = encode_scene(Board([[1], [Cell("x", 2, "red"), None, 0.5]]))
    assert [cell and cell["text"] for cell in board["cells"]] == ["1", None, None, "x", None, "0.5"]
    assert board["columnCount"] == 3


def test_observation_fields_are_formatted():
    observation = {"flags": [False, True, False, True], "grid": [[1, 2], [3, 4]], "pile": []}
    expected = [["flags", "true at 1, 3 (of 4)"], ["grid", "1, 2\n3, 4"], ["pile", "none"]]
    assert encode_fields(observation, "")["rows"] == expected
