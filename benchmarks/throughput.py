"""Training steps on equal work: the same game, network, batch and updates for each step."""

import contextlib
import io
import time

import gymnasium
import gymnasium.envs.toy_text.frozen_lake
import jax
import jax.numpy as jnp
import numpy as np
import rejax
from bettermdptools.algorithms.rl import RL
from flax import linen, struct
from gymnax.environments import environment, spaces
from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

import rachel
from benchmarks.harness import measure_seconds, print_row
from rachel.games import Cards

STEPS = 2**19


@struct.dataclass
class Hand(environment.EnvState):
    suits: jax.Array


class JaxCards(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=10**6)
    num_actions = 4

    def reset_env(self, key, params):
        hand = Hand(time=0, suits=jax.random.randint(key, (4,), 0, 4))
        return self.get_obs(hand), hand

    def step_env(self, key, state, action, params):
        hand = Hand(time=state.time + 1, suits=state.suits.at[action].set(jax.random.randint(key, (), 0, 4)))
        won = jnp.all(hand.suits == hand.suits[0])
        return self.get_obs(hand), hand, won.astype(jnp.float32), won, {}

    def get_obs(self, state, params=None, key=None):
        return jax.nn.one_hot(state.suits, 4).ravel()

    def action_space(self, params=None):
        return spaces.Discrete(4)

    def observation_space(self, params):
        return spaces.Box(0, 1, (16,))


def measure_rejax_step(agent_class, hidden, **settings) -> float:
    common = {"total_timesteps": STEPS, "eval_freq": STEPS, "skip_initial_evaluation": True, "num_envs": 64}
    algorithm = agent_class.create(env=JaxCards(), **common, **settings).replace(eval_callback=lambda *_: 0.0)
    if agent_class is rejax.PQN:  # without its layer norm, so that the network is the same
        algorithm = algorithm.replace(agent=EpsilonGreedyPolicy(DiscreteQNetwork)(hidden, linen.relu, 4))
    train = jax.jit(algorithm.train)
    return measure_seconds(lambda: jax.block_until_ready(train(jax.random.PRNGKey(0))), 2) / STEPS


def measure_rachel_step(agent_class, env, steps: int = STEPS, **options) -> float:
    return measure_seconds(lambda: agent_class(seed=0, **options).learn(env, steps, keep_best=False), 3) / steps


for hidden in (50, 50), (64, 64):
    mlp_options, shape = {"hidden": hidden, "slots": False, "envs": 64}, "16-{}-{}-4".format(*hidden)
    peer = {
        "rejax PQN": min(
            measure_rejax_step(rejax.PQN, hidden, num_steps=n, num_minibatches=n, num_epochs=1) for n in (1, 16)
        )
    }
    updates = {"batch_size": 64, "update_every": 64}
    rachel_time = measure_rachel_step(
        rachel.NeuralQ, Cards(4), **mlp_options, **updates, stored_targets=True, replay_size=1024
    )
    print_row(
        f"A step of `NeuralQ`: cards, {shape}, one update of 64 for 64 steps",
        rachel_time,
        peer,
        "`stored_targets=True`, PQN's kind of target",
    )
    print_row(
        "... with its default targets",
        measure_rachel_step(rachel.NeuralQ, Cards(4), **mlp_options, **updates),
        peer,
        "double, from a target network: more work",
    )
    network = {"activation": "tanh", "hidden_layer_sizes": hidden}
    peer = {
        "rejax PPO": measure_rejax_step(
            rejax.PPO, hidden, num_steps=32, num_minibatches=16, num_epochs=3, agent_kwargs=network
        )
    }
    rachel_time = measure_rachel_step(
        rachel.PPO, Cards(4), **mlp_options, rollout_size=2048, batch_size=128, epochs=3, clip=100
    )  # no step is skipped
    print_row(f"A step of `PPO`: cards, {shape}, 3 epochs in batches of 128", rachel_time, peer)


class Lake(rachel.Game):
    """FrozenLake8x8-v1, as a user would write it."""

    actions, observations, max_steps = 4, 64, 200
    tiles = np.array(["FHG".find(tile) for tile in "".join(gymnasium.envs.toy_text.frozen_lake.MAPS["8x8"])])

    def start(self, chance):
        return 0

    def move(self, tile, action, chance):
        direction = (action + 3 + chance.integer(3)) % 4
        y = min(max(tile // 8 + (direction == 1) - (direction == 3), 0), 7)
        tile = 8 * y + min(max(tile % 8 + (direction == 2) - (direction == 0), 0), 7)
        return tile, 1.0 * (self.tiles[tile] == 2), self.tiles[tile] > 0


class StepCounter(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


def measure_bettermdptools(env) -> float:
    with contextlib.redirect_stderr(io.StringIO()):
        np.random.seed(0)  # noqa: NPY002
        start_time = time.perf_counter()
        RL(env).q_learning(n_episodes=2000, seed=0)
        return time.perf_counter() - start_time


assert abs(rachel.solve(Lake(), 0.99).value - rachel.solve("FrozenLake8x8-v1", 0.99).value) < 1e-9
measure_bettermdptools(counter := StepCounter(gymnasium.make("FrozenLake8x8-v1")))
peer = {
    "bettermdptools": min(measure_bettermdptools(gymnasium.make("FrozenLake8x8-v1")) for _ in range(2)) / counter.steps
}
print_row(
    "A step of `QLearning` on FrozenLake8x8-v1, by its id",
    measure_rachel_step(rachel.QLearning, "FrozenLake8x8-v1", 100_000),
    peer,
)
print_row(
    "The same on one env object",
    measure_rachel_step(rachel.QLearning, gymnasium.make("FrozenLake8x8-v1"), 100_000),
    peer,
)
print_row(
    "The same game written by a user, and compiled", measure_rachel_step(rachel.QLearning, Lake(), 4_000_000), peer
)
print_row(
    "The same game uncompiled",
    measure_rachel_step(rachel.QLearning, type("UncompiledLake", (Lake,), {"compiled": False})(), 100_000),
    peer,
)
