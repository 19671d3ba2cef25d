"""PettingZoo envs. PettingZoo is optional, so it is imported only to look up an id or to convert one of its envs."""

import sys
from collections.abc import Hashable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from rachel.errors import RachelError
from rachel.rl.envs.gymnasium_batch import EnvListBatch
from rachel.rl.envs.masks import write_mask
from rachel.rl.envs.spaces import ActionCodec, ObservationCodec, Spaces
from rachel.rl.kernels.step_buffers import CONTINUES, SKIPPED

if TYPE_CHECKING:
    from pettingzoo import AECEnv


def is_pettingzoo(env: object) -> bool:
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.AECEnv | module.ParallelEnv)


def convert_to_aec(env: Any) -> Any:
    """Return a parallel env as a turn-based one, which hides pending actions. Return any other env unchanged."""
    if not is_pettingzoo(env) or hasattr(env, "agent_iter"):
        return env
    from pettingzoo.utils import parallel_to_aec

    # The conversion reads both attributes, which a parallel env need not define.
    for name, default in ("metadata", {}), ("render_mode", None):
        if not hasattr(env, name):
            setattr(env, name, default)
    return parallel_to_aec(env)


def get_pettingzoo_registry() -> dict[str, Any]:
    """Return the registered specs by id, or none if PettingZoo is not installed."""
    if find_spec("pettingzoo") is None:
        return {}
    import pettingzoo

    return pettingzoo.parallel_registry | pettingzoo.aec_registry


def find_pettingzoo_id(name: str) -> str | None:
    """Return the registered id for `name`, which may omit its version or spell it `_v3`."""
    if not (registry := get_pettingzoo_registry()):
        return None
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError
    from pettingzoo.env_registry.helpers import find_spec

    try:
        return find_spec(registry, name).id
    except PettingZooRegistryError:
        return None


def make_pettingzoo_env(env_id: str, options: dict[str, Any]) -> object:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    try:
        return pettingzoo.make("aec" if env_id in pettingzoo.aec_registry else "parallel", env_id, **options)
    except (PettingZooRegistryError, ImportError, TypeError, ValueError, AssertionError) as error:
        raise RachelError(f"Cannot make {env_id}: {error}") from error


def get_pettingzoo_spaces(env: AECEnv) -> Spaces:
    if not hasattr(env, "possible_agents"):
        env.reset(seed=0)
    agents = _get_agents(env)
    first, *others = (
        Spaces(ObservationCodec(env.observation_space(agent)), ActionCodec(env.action_space(agent)), len(agents))
        for agent in agents
    )
    if not all(map(first.is_compatible, others)):
        raise RachelError("One agent plays every seat, so all players need the same observations and actions.")
    return first


def _get_agents(env: AECEnv) -> list[Hashable]:
    """`possible_agents` is optional. Without it, the players are the agents present after a reset."""
    return list(env.possible_agents if hasattr(env, "possible_agents") else env.agents)


class PettingZooBatch(EnvListBatch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._agents: dict[int, list[Hashable]] = {}  # for each env, in player order

    def step(self) -> None:
        buffers = self.buffers
        actions = self.spaces.action.decode(buffers.actions, buffers.continuous_actions)
        for env_index, env in enumerate(self.envs):
            buffers.outcome[env_index] = CONTINUES if buffers.active[env_index] else SKIPPED
            if not buffers.active[env_index]:
                continue
            env.step(actions[env_index].item() if np.ndim(actions[env_index]) == 0 else actions[env_index])
            buffers.rewards[env_index] = [env.rewards.get(agent, 0) for agent in self._agents[env_index]]
            self.step_counts[env_index] += 1
            terminated = all(env.terminations[agent] for agent in env.agents)
            done = all(env.terminations[agent] or env.truncations[agent] for agent in env.agents)
            while not done and (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
                env.step(None)  # PettingZoo removes a finished agent on its next turn
            done = done or self.step_counts[env_index] >= self.episode_state.max_steps
            if not terminated:  # on truncation the selected agent may be terminated, and another is bootstrapped
                agent = next(agent for agent in (env.agent_selection, *env.agents) if not env.terminations[agent])
                self._write_turn(env_index, agent, done)
            if done:
                self._end_episode(env_index, terminated)

    def _reset_env(self, env_index: int, seed: int | None) -> None:
        env = self.envs[env_index]
        env.reset(seed=seed)
        self.step_counts[env_index], self._agents[env_index] = 0, _get_agents(env)
        self._write_turn(env_index, env.agent_selection, False)

    def _write_turn(self, env_index: int, agent: Hashable, done: bool) -> None:
        env, agents = self.envs[env_index], self._agents[env_index]
        if len(agents) != self.spaces.players or agent not in agents:
            raise RachelError(
                f"The env first had {self.spaces.players} agents, and now has {env.agents}. "
                "List every agent that can appear in its possible_agents."
            )
        self.write_observation(env_index, observation := env.observe(agent))
        self.buffers.player[env_index] = agents.index(agent)
        if (mask := self.spaces.extract_mask(observation)) is None:
            mask = env.infos[agent].get("action_mask")
        self.has_masks |= mask is not None
        write_mask(self.buffers.legal[env_index], mask, self.spaces.action, done)
