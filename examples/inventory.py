"""How much should a shop order each day, when goods take two days to arrive and unmet demand is lost?

rachel solve examples/inventory.py:Inventory --average
rachel train examples/inventory.py:Inventory
"""

import rachel


class Inventory(rachel.Game):
    demand = 5.0  # the mean of a day's Poisson demand
    holding_cost = 1.0  # for each item left at the end of a day
    penalty = 4.0  # for each sale lost
    shelf = 40

    actions = 13  # order 0 to 12 items
    max_steps = 200  # the shop never closes, so episodes are truncated
    step_name = "day"

    def start(self, chance):
        return 5, 5  # in stock, and arriving tomorrow

    def move(self, state, order, chance):
        stock, arriving = state
        demand = chance.poisson(self.demand)
        remaining, lost = max(stock - demand, 0), max(demand - stock, 0)
        cost = self.holding_cost * remaining + self.penalty * lost
        return (min(remaining + arriving, self.shelf), order), -cost, False

    def name_action(self, state, order):
        return f"order {order}"


def order_up_to_16(observation):
    """A base-stock policy: order up to 16 items, in stock and in transit."""
    return int(min(max(16 - observation.sum(), 0), 12))


if __name__ == "__main__":
    shop = Inventory()
    solution = rachel.solve(shop, average=True)
    agent = rachel.NeuralQ(seed=0).learn(shop)
    print(f"Least possible cost: {-solution.value:.4f} a day")
    print(f"The agent's:         {-solution.grade(agent).value:.4f}")
    print(f"The rule of thumb's: {-solution.grade(order_up_to_16).value:.4f}")
    gain = rachel.evaluate(agent, shop, 300).gain_over(rachel.evaluate(order_up_to_16, shop, 300))
    print(f"Over the same 200 days, the agent saves {gain}")
