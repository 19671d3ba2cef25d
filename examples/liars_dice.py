"""Liar's Dice for two, with one hidden die each. Raise the bid on both dice, or call the last bid a lie.

rachel solve examples/liars_dice.py:LiarsDice
rachel train examples/liars_dice.py:LiarsDice --set sides=4
"""

from dataclasses import dataclass

import rachel


@dataclass
class State:
    dice: list[int]
    bids: list[int]  # bid b claims that at least 1 + b // sides dice show the face 1 + b % sides


class LiarsDice(rachel.Game):
    players = 2

    def __init__(self, sides=6):
        self.sides = sides  # the highest face is wild
        self.challenge = 2 * sides  # the action after the highest bid
        self.actions = self.challenge + 1

    def start(self, chance):
        return State([1 + chance.integer(self.sides) for _ in range(2)], [])

    def turn(self, state):
        return len(state.bids) % 2

    def legal(self, state, action):
        return action > state.bids[-1] if state.bids else action != self.challenge

    def observe(self, state, player):
        return {"die": state.dice[player], "bids": [bid in state.bids for bid in range(self.challenge)]}

    def move(self, state, action, chance):
        if action != self.challenge:
            state.bids.append(action)
            return state, [0, 0], False
        quantity, face = self.decode_bid(state.bids[-1])
        is_lie = sum(die in (face, self.sides) for die in state.dice) < quantity
        winner = self.turn(state) if is_lie else 1 - self.turn(state)
        return state, [1 if player == winner else -1 for player in range(2)], True

    def decode_bid(self, bid):
        return 1 + bid // self.sides, 1 + bid % self.sides

    def name_action(self, state, action):
        return "liar" if action == self.challenge else "{} x {}".format(*self.decode_bid(action))

    def show(self, state, player):
        bids = ", ".join(self.name_action(state, bid) for bid in state.bids)
        return f"Die: {state.dice[player]}. Bids: {bids or 'none'}."


if __name__ == "__main__":
    game = LiarsDice()
    solution = rachel.solve(game, tolerance=1e-4)
    print(f"Value for the first player: {solution.value:.3f}")
    print(f"Exploitability of the solution: {solution.exploitability:.4f}")
    print(f"Exploitability of random play: {rachel.compute_exploitability('random', game):.4f}")
