import pytest

import rachel
from rachel.games.game import Optimum
from rachel.rl.envs.factory import resolve_env
from rachel.rl.evaluation.report import create_evaluation_report

NO_BETTER = "no better than at random"


class Betting(rachel.Game):
    """Each player bets once. Action 1 wins 20 with probability 1/4 and else loses 1. Action 0 wins 1 or loses 9."""

    compiled, players, actions = False, 2, 2

    def start(self, chance):
        return 0

    def turn(self, state):
        return state

    def move(self, state, action, chance):
        gain = [(-9, 1), (20, -1)][action][chance.integer(4) > 0]
        return 1, (-gain, gain) if state else (gain, -gain), state == 1


@pytest.mark.parametrize(("action", "expected_return"), [(1, 2.875), (0, -2.875)])
def test_multiplayer_verdict_uses_return(action, expected_return):
    report = create_evaluation_report(lambda _: action, resolve_env(Betting()), 600, opponents={"random": "random"})
    result, (header, rows) = report.as_dict(), report.format_table()
    assert result["beats_random"] == (action == 1) == (NO_BETTER not in " ".join(report.format_conclusions()))
    for seat, row in zip(result["against"]["random"]["seats"], rows, strict=True):
        assert (seat["wins"] < seat["losses"]) == (action == 1)
        assert seat["mean_return"] == pytest.approx(expected_return, abs=1.2)
        assert float(row[header.index("Return")].split()[0]) == pytest.approx(seat["mean_return"], abs=0.05)


def test_gain_within_interval_does_not_beat_random():
    reports = [
        create_evaluation_report(lambda _: 1, resolve_env(Betting()), 3, seed, {"random": "random"})
        for seed in range(6)
    ]
    assert any(
        report.evaluation.mean_return > report.random.mean_return and not report.beats_random for report in reports
    )


class Choice(rachel.Game):
    compiled, actions, rewards = False, 3, (0, 0, 0)

    def start(self, chance):
        return 0

    def move(self, state, action, chance):
        return state, self.rewards[action], True


@pytest.mark.parametrize("rewards", [(1e-15, 2e-15, 0), (1, 2, -1e12), (1e12, 1e12 + 1, 0), (-1e-15, 0, -1)])
def test_optimality_verdict_is_scale_invariant(rewards):
    for action in 0, 1:
        report = create_evaluation_report(lambda _, action=action: action, resolve_env(Choice(rewards=rewards)), 5)
        assert ("It plays optimally." in report.format_conclusions()) == (action == 1)


def test_gap_is_unknown_if_every_episode_is_cut_off():
    class Waiting(Choice):
        def move(self, state, action, chance):
            return state, float(action == 0), action == 0

        def optimum(self):
            return Optimum(1.0, 1.0)

    conclusions = create_evaluation_report(lambda _: 1, resolve_env(Waiting()), 1).format_conclusions()
    assert conclusions[0] == "The gap to optimal is unknown, because every episode was cut off before its end."
