"""Any Gymnasium env, by its id. The same from the command line: rachel train CartPole-v1"""

import gymnasium

import rachel

agent = rachel.NeuralQ(seed=0).learn("CartPole-v1")
print(rachel.evaluate(agent, "CartPole-v1"))

env = gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=0)
steps, done = 0, False
while not done:
    observation, _, terminated, truncated, _ = env.step(agent.act(observation))
    steps, done = steps + 1, terminated or truncated
print(f"In a manual loop, the pole stayed up for {steps} steps.")
