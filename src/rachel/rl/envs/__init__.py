"""One batched interface over games, Gymnasium envs, vector envs and PettingZoo envs."""
