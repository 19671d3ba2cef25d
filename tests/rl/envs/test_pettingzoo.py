import sys
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rachel
from rachel.rl.envs.factory import make_from_spec, resolve_env

pettingzoo = pytest.importorskip("pettingzoo", reason="it has no current release for Python 3.15")


class EliminationEnv(pettingzoo.ParallelEnv):
    """Three agents observe the round and gain 1 per round. "a" terminates in round 1 and "b" in round 2, when "c"
    is truncated. Only the first round has a mask. It defines no optional attribute unless one is passed."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.round = ["a", "b", "c"], 0
        return dict.fromkeys(self.agents, 0), {agent: {"action_mask": np.int8([1, 0])} for agent in self.agents}

    def step(self, actions):
        self.round += 1
        agents = self.agents
        terminated = {agent: agent == "ab"[self.round - 1] for agent in agents}
        truncated = {agent: self.round == 2 and not terminated[agent] for agent in agents}
        self.agents = [agent for agent in agents if not terminated[agent] and not truncated[agent]]
        infos = {agent: {} for agent in agents}
        return dict.fromkeys(agents, self.round), dict.fromkeys(agents, 1), terminated, truncated, infos


@pytest.mark.parametrize("env", [EliminationEnv, EliminationEnv(), EliminationEnv(possible_agents=["a", "b", "c"])])
def test_parallel_env_with_eliminated_agents(env):
    batch, turns = resolve_env(env).create_batch(1, 0, episodes=1), []
    batch.restart()
    while batch.buffers.active[0]:
        turns.append((batch.buffers.player[0], batch.buffers.legal[0].sum()))
        batch.advance()
    assert turns == [(0, 1), (1, 1), (2, 1), (1, 2), (2, 2)]
    assert batch.statistics.logged_returns.tolist() == [[1, 2, 2]]
    assert batch.buffers.last_player[0] == 2  # the truncated agent


def test_undeclared_agent_is_rejected():
    with pytest.raises(rachel.RachelError, match="possible_agents"):
        rachel.evaluate("random", EliminationEnv(possible_agents=["a", "b"]), 1)


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/tictactoe_v3", "classic/tictactoe"])
def test_registered_id_is_resolved(name):
    env_factory = make_from_spec(resolve_env(name).env_spec)
    assert (env_factory.name, env_factory.env_spec["name"]) == ("tictactoe_v3", "classic/tictactoe-v3")


def test_model_file_names_parallel_env(monkeypatch, tmp_path):
    spec = pettingzoo.EnvSpec("test/elimination-v0", partial(EliminationEnv, metadata={"name": "elimination"}))
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    rachel.QLearning(seed=0).learn("test/elimination", 100).save(tmp_path / "agent")
    assert make_from_spec(rachel.load(tmp_path / "agent").env_spec).name == "elimination"


def test_env_spec_cannot_import_module():
    with pytest.raises(rachel.RachelError, match="registered id"):
        make_from_spec({"name": "this:classic/tictactoe-v3", "options": {}})
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("classic/tictacto-v3", {}, "classic/tictactoe-v3"), ("classic/tictactoe-v3", {"size": 4}, "Cannot make")],
)
def test_invalid_id_or_option(name, options, message):
    with pytest.raises(rachel.RachelError, match=message):
        resolve_env(name, options)
