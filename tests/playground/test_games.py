import base64

import rachel
from rachel.core.serialization.model_file import to_bytes
from rachel.games import Cards, TicTacToe


def upload_agent(games, agent):
    return games.execute("upload", name="agent", content=base64.b64encode(to_bytes(agent)))


def test_each_game_keeps_its_agent(open_session, cards_agent):
    games = open_session("games")
    upload_agent(games, cards_agent)
    before = games.execute("move", action=0)
    assert games.set(game="connect4")["steps"] == games.set(game="cards", hand=5)["steps"] == 0
    assert games.set(hand=4) == before
    assert games.execute("toggle")["steps"] == 0
    assert games.execute("undo") == before | {"redo": "training again"}


def test_agent_that_rarely_wins_is_reported(open_session):
    frame = upload_agent(open_session("games"), rachel.NeuralQ(seed=0).prepare(Cards(8)))
    assert frame["summary"].startswith("It wins 0 of ")


def test_seconds_applies_to_running_training(open_session):
    games = open_session("games", game="connect4", seconds=600)
    progress = games.run_until(lambda frame: frame["steps"] > 1000)["progress"]
    games.set(seconds=1)
    frame = games.run_until(lambda frame: frame["steps"] > 3000 or frame["summary"])
    assert frame["summary"] or frame["progress"] > 100 * progress


def test_agent_moves_when_watching_stops_on_its_turn(open_session, monkeypatch):
    monkeypatch.setattr("rachel.playground.games._MOVE_INTERVAL", 0)
    games = open_session("games")
    upload_agent(games, rachel.QLearning(seed=0).learn(TicTacToe(), 2000, keep_best=False))
    games.execute("watch")
    games.session.advance()
    assert games.frame["moveCount"] == 1
    frame = games.execute("watch")
    assert (frame["moveCount"], frame["status"]) == (2, "Your move")


def test_symmetric_moves_are_marked_alike(open_session):
    frame = upload_agent(open_session("games"), rachel.QLearning(seed=0).learn(TicTacToe(), 5000, keep_best=False))
    best_actions = {action for action, hint in frame["hints"].items() if hint["best"]}
    assert best_actions in ({4}, {0, 2, 6, 8}, {1, 3, 5, 7})


def test_alphazero_searches(open_session):
    games = open_session("games")
    upload_agent(games, rachel.AlphaZero(hidden=8, seed=0).learn(TicTacToe(), 0))
    games.execute("move", action=0)
    assert 4 not in dict(games.frame["actions"])  # the center is the only reply that does not lose
