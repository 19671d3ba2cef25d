"""Rachel learns small games and small data sets in seconds on a CPU, and says how good the result is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rachel.errors import RachelError as RachelError

if TYPE_CHECKING:
    from rachel import games as games
    from rachel._export import export as export
    from rachel.core.serialization.model_file import load as load
    from rachel.estimators.kmeans import KMeans as KMeans
    from rachel.estimators.linear.least_squares import LinearRegression as LinearRegression
    from rachel.estimators.linear.least_squares import Ridge as Ridge
    from rachel.estimators.linear.logistic import LogisticRegression as LogisticRegression
    from rachel.estimators.neural.mlp import MLPClassifier as MLPClassifier
    from rachel.estimators.neural.mlp import MLPRegressor as MLPRegressor
    from rachel.estimators.neural.sgd import SGDClassifier as SGDClassifier
    from rachel.estimators.neural.sgd import SGDRegressor as SGDRegressor
    from rachel.estimators.pca import PCA as PCA
    from rachel.games.game import Game as Game
    from rachel.games.game import Slots as Slots
    from rachel.games.simultaneous import SimultaneousGame as SimultaneousGame
    from rachel.rl.agents.alphazero import AlphaZero as AlphaZero
    from rachel.rl.agents.cfr import CFR as CFR
    from rachel.rl.agents.dyna_q import DynaQ as DynaQ
    from rachel.rl.agents.neural_q import NeuralQ as NeuralQ
    from rachel.rl.agents.ppo import PPO as PPO
    from rachel.rl.agents.q_learning import QLearning as QLearning
    from rachel.rl.analysis.analysis import analyze_game as analyze_game
    from rachel.rl.evaluation.evaluation import evaluate as evaluate
    from rachel.rl.evaluation.exploitability import compute_exploitability as compute_exploitability
    from rachel.rl.search.mcts import MCTS as MCTS
    from rachel.rl.solvers.solution import solve as solve
    from rachel.rl.sweeps.sweep import sweep as sweep
    from rachel.rl.training.callbacks import TensorBoard as TensorBoard
    from rachel.tables.automl.model import TableClassifier as TableClassifier
    from rachel.tables.automl.model import TableRegressor as TableRegressor

__version__ = "0.4.0"

# Each name is imported on first use, so that `import rachel` loads no heavy library.
_MODULES = {
    "NeuralQ": "rl.agents.neural_q",
    "QLearning": "rl.agents.q_learning",
    "DynaQ": "rl.agents.dyna_q",
    "PPO": "rl.agents.ppo",
    "CFR": "rl.agents.cfr",
    "AlphaZero": "rl.agents.alphazero",
    "MCTS": "rl.search.mcts",
    "Game": "games.game",
    "SimultaneousGame": "games.simultaneous",
    "Slots": "games.game",
    "evaluate": "rl.evaluation.evaluation",
    "compute_exploitability": "rl.evaluation.exploitability",
    "solve": "rl.solvers.solution",
    "load": "core.serialization.model_file",
    "export": "_export",
    "analyze_game": "rl.analysis.analysis",
    "sweep": "rl.sweeps.sweep",
    "TensorBoard": "rl.training.callbacks",
    "LinearRegression": "estimators.linear.least_squares",
    "Ridge": "estimators.linear.least_squares",
    "LogisticRegression": "estimators.linear.logistic",
    "SGDRegressor": "estimators.neural.sgd",
    "SGDClassifier": "estimators.neural.sgd",
    "MLPRegressor": "estimators.neural.mlp",
    "MLPClassifier": "estimators.neural.mlp",
    "TableRegressor": "tables.automl.model",
    "TableClassifier": "tables.automl.model",
    "PCA": "estimators.pca",
    "KMeans": "estimators.kmeans",
}
__all__ = ["RachelError"]
__all__ += list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "games":
        return import_module("rachel.games")
    if name not in _MODULES:
        raise AttributeError(f"module 'rachel' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"rachel.{_MODULES[name]}"), name)
    return globals()[name]


def _unpickle_model(content: bytes) -> Any:
    """Pickles of fitted models refer to this function by name, so it must stay in this module."""
    return import_module("rachel.core.serialization.model_file").from_bytes(content, "The pickled model")


def __dir__() -> list[str]:
    return sorted(__all__)
