"""Small envs and reference implementations that several test files use."""

import gymnasium
import numpy as np
from gymnasium import spaces

from rachel.games import Chance, TicTacToe


class Bandit(gymnasium.Env):
    """One step. The context is 0, 1 or 2, and the action with the same index is rewarded."""

    def __init__(self, space=None, show=None, actions=None, prize=1.0):
        self.observation_space, self.show = space or spaces.Discrete(3), show or (lambda context: context)
        self.action_space, self.prize = actions or spaces.Discrete(3), prize

    def reset(self, *, seed=None, options=None):
        assert seed is None or type(seed) is int
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(3))
        return self.show(self.context), {}

    def step(self, action):
        assert self.action_space.contains(action)
        action_index = np.sum(action - self.action_space.start)
        return self.show(self.context), self.prize * (action_index == self.context), True, False, {}


class Corridor(gymnasium.Env):
    """State 0 leads to state 1, which has reward 1 at every step. At gamma 0.5 their values are 1 and 2."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(1)

    def __init__(self, ending=(False, True)):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 1, float(self.steps > 1), *(self.ending if self.steps == 2 else (False, False)), {}


def count_lost_positions(agent):
    """Count the agent's losses against every sequence of opponent moves, as the first and as the second player."""
    game, visited = TicTacToe(), set()

    def count_losses(state, player):
        if (key := (state[0].tobytes(), player)) in visited:
            return 0
        visited.add(key)
        legal = state[0].ravel() == 0
        actions = [agent.act(game.observe(state), legal)] if state[1] % 2 == player else np.flatnonzero(legal)
        results = [game.move((state[0].copy(), state[1]), action, None) for action in actions]
        return sum(
            rewards[player] < 0 if terminated else count_losses(next_state, player)
            for next_state, rewards, terminated in results
        )

    return sum(count_losses(game.start(Chance()), player) for player in (0, 1))


def compute_blackjack_value(policy=None):
    """The expected return of Blackjack-v1 under `policy(observation)`, or under the optimal policy."""
    from functools import cache

    cards = [*range(1, 10), 10, 10, 10, 10]

    def compute_total(hard, ace):
        return hard + 10 if ace and hard <= 11 else hard

    @cache
    def compute_stick_value(player_total, hard, ace):
        if compute_total(hard, ace) >= 17:
            return 1.0 if hard > 21 else float(np.sign(player_total - compute_total(hard, ace)))
        return np.mean([compute_stick_value(player_total, hard + card, ace or card == 1) for card in cards])

    @cache
    def compute_value(hard, ace, dealer_card, natural):
        if hard > 21:
            return -1.0
        stick = np.mean(
            [
                1.0
                if natural and {dealer_card, hole} != {1, 10}
                else compute_stick_value(compute_total(hard, ace), dealer_card + hole, 1 in (dealer_card, hole))
                for hole in cards
            ]
        )
        hit = np.mean([compute_value(hard + card, ace or card == 1, dealer_card, False) for card in cards])
        observation = compute_total(hard, ace), dealer_card, int(compute_total(hard, ace) != hard)
        return max(stick, hit) if policy is None else (stick, hit)[policy(observation)]

    return np.mean(
        [
            compute_value(a + b, 1 in (a, b), dealer_card, {a, b} == {1, 10})
            for a in cards
            for b in cards
            for dealer_card in cards
        ]
    )


def compute_numerical_gradient(function, values, step=1e-6):
    """Central differences of `function()` in each of `values`, which are modified in place and restored."""
    gradient = np.empty(len(values))
    for index, original in enumerate(values.copy()):
        values[index] = original + step
        upper_value = function()
        values[index] = original - step
        gradient[index], values[index] = (upper_value - function()) / (2 * step), original
    return gradient
