"""Small games with hidden information."""

import rachel


class Goofspiel(rachel.SimultaneousGame):
    """Prizes come in falling order. A player sees its own cards and who won each prize, but not the other's bids."""

    actions, compiled = 4, False

    def start(self, chance):
        return (), ()

    def legal(self, state, player, action):
        return action not in state[player]

    def observe(self, state, player):
        results = [(own > other) - (own < other) for own, other in zip(state[player], state[1 - player], strict=True)]
        return list(state[player]), results

    def move(self, state, actions, chance):
        state = (*state[0], actions[0]), (*state[1], actions[1])
        if len(state[0]) < self.actions:
            return state, (0, 0), False
        margin = sum((self.actions - index) * result for index, result in enumerate(self.observe(state, 0)[1]))
        result = (margin > 0) - (margin < 0)
        return state, (result, -result), True


class OpenGoofspiel(Goofspiel):
    """Both hands and the margin are public, and the order of earlier bids is forgotten."""

    def observe(self, state, player):
        results = super().observe(state, player)[1]
        margin = sum((self.actions - index) * result for index, result in enumerate(results))
        return [[card in state[seat] for card in range(self.actions)] for seat in (player, 1 - player)], margin

    def move(self, state, actions, chance):
        state = (*state[0], actions[0]), (*state[1], actions[1])
        margin, terminated = self.observe(state, 0)[1], len(state[0]) == self.actions
        result = (margin > 0) - (margin < 0) if terminated else 0
        return state, (result, -result), terminated


class Matrix(rachel.SimultaneousGame):
    """`payoffs` is indexed by each player's action in turn."""

    actions, compiled, payoffs = 2, False, (((2, -2), (-1, 1)), ((-1, 1), (1, -1)))

    def start(self, chance):
        return 0

    def move(self, state, actions, chance):
        rewards = self.payoffs
        for action in actions:
            rewards = rewards[action]
        return state, rewards, True


class Forgetful(rachel.Game):
    """The first player sees a coin, and must name it after the other's move, when it no longer sees it."""

    players, actions, compiled = 2, 2, False

    def start(self, chance):
        return chance.integer(2), 0

    def turn(self, state):
        return state[1] % 2

    def observe(self, state):
        return {"step": state[1], "coin": ("heads", "tails")[state[0]] if state[1] == 0 else "covered"}

    def move(self, state, action, chance):
        reward = int(state[1] == 2 and action == state[0])
        return (state[0], state[1] + 1), (reward, -reward), state[1] == 2
