import pytest

import rachel
from rachel.rl.analysis import search, skill
from rachel.rl.analysis.players import Budget, StrongPlayer
from rachel.rl.analysis.sampling import Sampler
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.policies import RandomPolicy


@pytest.mark.parametrize(
    ("env", "is_perfect", "expected"),
    [
        ("tictactoe", False, ("search", None)),
        ("tictactoe", True, ("trained", "mcts:32")),
        ("kuhn", False, ("trained", None)),
    ],
)
def test_search_replaces_weaker_agents_only_with_perfect_information(env, is_perfect, expected, monkeypatch):
    monkeypatch.setattr(search, "_MAX_SIMULATIONS", 32)
    monkeypatch.setattr(skill, "_MAX_MATCH_GAMES", 100)
    env_factory = resolve_env(env)
    player = StrongPlayer("trained", "agents", [rachel.solve(env_factory) if is_perfect else RandomPolicy()])
    chosen, search_name, _ = search.challenge_with_search(Sampler(env_factory, 0, 100), player, Budget(1000))
    assert (chosen.method, search_name) == expected
