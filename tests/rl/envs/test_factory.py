"""The lifetime of envs, and their specs in model files."""

import gc

import gymnasium
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import Bandit, Corridor

import rachel
from rachel.rl.envs.factory import make_from_spec, resolve_env
from rachel.rl.envs.spaces import ActionCodec, ObservationCodec, Spaces


@pytest.mark.parametrize("vector", [False, True])
def test_only_created_envs_are_closed(vector):
    open_envs = set()

    class TrackedEnv(Bandit):
        def __init__(self):
            super().__init__()
            open_envs.add(self)

        def close(self):
            open_envs.remove(self)

    user_env = TrackedEnv()
    for env in user_env, (lambda: SyncVectorEnv([TrackedEnv] * 2)) if vector else TrackedEnv:
        rachel.evaluate("random", env, 8)
    gc.collect()
    assert open_envs == {user_env}


def test_constructor_returning_same_env_is_rejected():
    env = Bandit()
    with pytest.raises(rachel.RachelError, match="the same env"):
        rachel.evaluate("random", lambda: env, 8)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(
    ("env", "limit"),
    [
        ("CartPole", 500),
        ("gymnasium.envs:CartPole-v1", 500),
        (gymnasium.make("CartPole-v1", max_episode_steps=9), 9),
        (gymnasium.make("CartPole-v1", max_episode_steps=-1), None),
        (gymnasium.make("CartPole-v1").unwrapped, None),
    ],
)
def test_env_spec_round_trip(env, limit):
    spec = make_from_spec(resolve_env(env).env_spec).env.spec
    assert (spec.id, spec.max_episode_steps) == ("CartPole-v1", limit)


@pytest.mark.parametrize("shape", [3, [3], [1, 3]])
def test_multi_binary_actions_round_trip(shape):
    saved = Spaces(ObservationCodec(Corridor.observation_space), ActionCodec(spaces.MultiBinary(shape)))
    assert Spaces.from_state(saved.to_state()).is_compatible(saved)
