import pytest
from joblib import parallel_config

import rachel

pytestmark = pytest.mark.slow

RULES = """
import rachel

class Coin(rachel.Game):
    players, actions, compiled, odds = 2, 2, False, 5
    action_names = "<b>call</b>", "resign"

    def start(self, chance):
        return 10 // self.odds

    def move(self, state, action, chance):
        return state, (1, 0) if action == 0 and chance.integer(10) < self.odds else (0, 1), True
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "coin.py").write_text(RULES)
    return "coin.py:Coin"


def test_json_and_report(run_cli, env, tmp_path):
    result = run_cli("analyze", env, "--set", "odds=7", "--seconds", 0.2, "--json", "--report", "r.html").json
    assert [seat["win_rate"] for seat in result["seats"]] == pytest.approx([0.7, 0.3], abs=0.3)
    assert [seat["mean_return"] for seat in result["seats"]] == pytest.approx([0.7, 0.3])
    assert (result["balanced"], result["seats"][0]["mean_return_exact"]) == (False, True)
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;call" in page) == (4, False, True)


def test_variants_are_side_by_side(run_cli, env):
    with parallel_config("sequential"):
        variants = run_cli("analyze", env, "--set", "odds=5,7", "--seconds", 0.2, "--json").json["variants"]
    assert [(each["options"], each["balanced"]) for each in variants] == [({"odds": 5}, True), ({"odds": 7}, False)]


def test_agent_file_is_the_strong_player(run_cli):
    rachel.QLearning(seed=0).learn("tictactoe", 100).save("agent.rachel")
    result = run_cli("analyze", "tictactoe", "--agent", "agent.rachel", "--seconds", 0.2)
    assert "Strong player: the supplied agent." in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "odds=1..5"], "odds=5,7"),
        (["--set", "ods=1,2"], "no option 'ods'"),
        (["--set", "odds=0"], "ZeroDivisionError"),
        (["--report", "coin.py"], "Will not write"),
    ],
)
def test_bad_input_is_reported(run_cli, env, arguments, message):
    result = run_cli("analyze", env, *arguments)
    assert (result.status != 0, message in result.err) == (True, True), result.err
