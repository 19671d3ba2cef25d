"""Pig, a dice game: roll to add to your pot, but a 1 loses it. Hold to bank it. Reach the goal in few turns.

rachel check examples/pig.py:Pig
rachel train examples/pig.py:Pig --set goal=30
"""

import rachel

ROLL, HOLD = 0, 1


class Pig(rachel.Game):
    goal = 50

    actions = 2
    action_names = ("roll", "hold")

    def start(self, chance):
        return 0, 0  # banked, and in the pot

    def legal(self, state, action):
        return action == ROLL or state[1] > 0

    def move(self, state, action, chance):
        banked, pot = state
        if action == HOLD:
            return (banked + pot, 0), -1, False  # each turn costs 1
        die = 1 + chance.integer(6)
        if die == 1:
            return (banked, 0), -1, False
        won = banked + pot + die >= self.goal
        return (banked, pot + die), -1 if won else 0, won

    def show(self, state):
        return f"{state[0]} banked, {state[1]} in the pot"


def hold_at_20(observation):
    return HOLD if observation[1] >= 20 else ROLL


if __name__ == "__main__":
    game = Pig()
    agent = rachel.QLearning(seed=0).learn(game)
    solution = rachel.solve(game)
    print(f"Fewest turns possible: {-solution.value:.3f}")
    print(f"The agent:             {-solution.grade(agent).value:.3f}")
    print(f"Holding at 20:         {-solution.grade(hold_at_20).value:.3f}")
