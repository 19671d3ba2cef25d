"""Pig for two, with a tuple as its state, so that release 0.3.0 compiles it too."""

import rachel


class Pig(rachel.Game):
    goal, players, actions = 100, 2, 2

    def start(self, chance):
        return 0, 0, 0, 0  # the acting player's score, the other's score, the turn total and the acting player

    def turn(self, state):
        return state[3]

    def legal(self, state, action):
        return action == 0 or state[2] > 0

    def move(self, state, action, chance):
        score, other_score, total, player = state
        if action == 1:
            return (other_score, score + total, 0, 1 - player), (0.0, 0.0), False
        die = 1 + chance.integer(6)
        if die == 1:
            return (other_score, score, 0, 1 - player), (0.0, 0.0), False
        if score + total + die >= self.goal:
            return state, (1.0 - 2 * player, 2.0 * player - 1), True
        return (score, other_score, total + die, player), (0.0, 0.0), False
