import rachel


class TabularGame(rachel.Game):
    """`transitions[state][action]` lists equally likely (next state or None, reward).

    With `acting_players` it has several players, and a scalar reward r stands for (r, -r).
    """

    compiled = False

    def __init__(self, transitions, acting_players=None, players=2):
        self.transitions, self.acting_players = transitions, acting_players
        self.actions, self.players = max(map(len, transitions)), players if acting_players else 1

    def start(self, chance):
        return 0

    def turn(self, state):
        return self.acting_players[state] if self.acting_players else 0

    def legal(self, state, action):
        return action < len(self.transitions[state])

    def move(self, state, action, chance):
        outcomes = self.transitions[state][action]
        next_state, reward = outcomes[chance.integer(len(outcomes))]
        if self.acting_players and not isinstance(reward, tuple):
            reward = reward, -reward
        return next_state or 0, reward, next_state is None
