"""Named sets of NeuralQ options."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    # The program of the 2017 paper. `output="sigmoid"`, `alpha` and `stored_targets` exist to reproduce it.
    "paper": {
        "gamma": 0.6,
        "hidden": (50, 50),
        "activation": "sigmoid",
        "output": "sigmoid",
        "slots": False,
        "optimiser": "sgd",
        "learning_rate": 1.0,
        "anneal": False,
        "alpha": 0.2,
        "epsilon": 0.05,
        "replay_size": 500,
        "batch_size": 500,
        "update_every": 30,
        "horizon": 1,
        "stored_targets": True,
        "envs": 1,
    },
}
