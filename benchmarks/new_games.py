"""Three games of different kinds, for evaluating the default hyperparameters."""

import rachel


class KeyAndDoor(rachel.Game):
    """A sparse reward: fetch the key from one corner of a walled room, and carry it to the door in another."""

    size = 9
    actions, max_steps = 4, 300

    def start(self, chance):
        return 0, chance.integer(self.size), 0

    def move(self, state, action, chance):
        x, y, has_key = state
        next_x = min(max(x + (action == 1) - (action == 3), 0), self.size - 1)
        next_y = min(max(y + (action == 2) - (action == 0), 0), self.size - 1)
        if next_x != self.size // 2 or next_y == 1:  # the wall has one gap
            x, y = next_x, next_y
        has_key = max(has_key, int(x == y == self.size - 1))
        opened = has_key == 1 and x == 0 and y == self.size - 1
        return (x, y, has_key), 1.0 * opened, opened


class Orchard(rachel.Game):
    """A long horizon: over 300 days, plant trees that pay off slowly and may die, pick their fruit, or fell them."""

    days = 300
    actions = 3

    def start(self, chance):
        return 0, 0  # the day, and the trees

    def move(self, state, action, chance):
        day, trees = state
        reward = -2.0 if action == 0 else 0.1 * trees if action == 1 else 1.0 * min(trees, 1)
        trees = min(trees + 1, 20) if action == 0 else trees if action == 1 else max(trees - 1, 0)
        trees -= chance.flip(trees / 200)
        return (day + 1, trees), reward, day + 1 == self.days


class HighCard(rachel.Game):
    """Three players with hidden cards. Each has paid 1 in, and in turn folds or pays 2 more. The highest card
    still in takes the pot."""

    players, actions, observations = 3, 2, (10, 3, 4)

    def start(self, chance):
        return (
            (chance.integer(10), chance.integer(10), chance.integer(10)),
            0,
            0,
        )  # cards, current player, bit mask of active players

    def turn(self, state):
        return state[1]

    def observe(self, state):
        return state[0][state[1]], state[1], state[2]

    def move(self, state, action, chance):
        cards, turn, active_mask = state
        active_mask += action << turn
        if turn < 2:
            return (cards, turn + 1, active_mask), [0.0, 0.0, 0.0], False
        stakes = [1.0 + 2 * (active_mask >> player & 1) for player in range(3)]
        ranks = [cards[player] * (active_mask >> player & 1) + stakes[player] for player in range(3)]
        winners = [1.0 * (rank == max(ranks)) for rank in ranks]
        return state, [sum(stakes) * winners[player] / sum(winners) - stakes[player] for player in range(3)], True
