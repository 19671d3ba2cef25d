import rachel
from rachel.cli.rl.play import play_episode
from rachel.rl.envs.factory import resolve_env


class Guess(rachel.Game):
    compiled, players, actions, perfect_information = False, 2, 2, False

    def start(self, chance):
        return chance.integer(2)

    def observe(self, state):
        return 0

    def name_action(self, state, action):
        return "correct" if action == state else "mistaken"

    def move(self, state, action, chance):
        return state, (1, -1) if action == state else (-1, 1), True


def test_action_names_do_not_reveal_hidden_state(capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "0")
    env_factory = resolve_env(Guess())
    play_episode(rachel.QLearning(seed=0).learn(env_factory, 20), env_factory, True, 1, 1.0, 0)
    during_play, after_play = capsys.readouterr().out.split("The moves were:")
    assert "action 1" in during_play
    assert not any(name in during_play for name in ("correct", "mistaken"))
    assert any(name in after_play for name in ("correct", "mistaken"))
