"""Export of an estimator as an ONNX graph. The arithmetic is in float64."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from rachel.core.nn.network import get_layer_matrices
from rachel.core.onnx_graph import Graph
from rachel.errors import RachelError
from rachel.estimators.base import Estimator
from rachel.estimators.kmeans import KMeans
from rachel.estimators.neural.network import NetworkEstimator
from rachel.estimators.neural.sgd import SGDClassifier
from rachel.estimators.pca import PCA
from rachel.estimators.precision import MAX_OFFSET_RATIO


def build_estimator_graph(model: object) -> Graph:
    if not isinstance(model, Estimator):
        raise RachelError(f"Only Rachel's models can be exported, not {type(model).__name__}.")
    check_is_fitted(model)
    graph = Graph()
    _add_estimator(
        graph, model, graph.add_cast(graph.add_input("X", _get_input_dtype(model), model.n_features_in_), np.float64)
    )
    return graph


def _get_input_dtype(model: Estimator) -> type[np.floating]:
    """Return float32, unless it cannot represent the training data precisely enough."""
    if isinstance(model, NetworkEstimator) and model._input_precision == "any":
        # The precision comes from the first call of partial_fit, but the scaling covers later calls too.
        params = model._network.params
        if np.abs(params.x_shift * params.x_scale).max() > 4 * MAX_OFFSET_RATIO:  # a range is about 4 deviations
            return np.float64
    return np.float64 if model._input_precision == "float64" else np.float32


def _add_estimator(graph: Graph, model: Estimator, rows: str) -> None:
    if isinstance(model, PCA):
        scores = graph("MatMul", graph("Sub", rows, model.mean_), model.components_.T / model._get_whitening_scale())
        return graph.add_output("scores", scores, np.float64, model.n_components_)
    if isinstance(model, KMeans):
        mean = model.cluster_centers_.mean(axis=0, dtype=np.float64)
        centers = model.cluster_centers_ - mean
        scores = graph("Sub", graph("MatMul", graph("Sub", rows, mean), centers.T), (centers**2).sum(axis=1) / 2)
        return graph.add_output("prediction", graph("ArgMax", scores, axis=1, keepdims=0), np.int64)
    scores, output_count = add_scores(graph, model, rows)
    if is_classifier(model):
        return _add_classifier_outputs(graph, model, scores, output_count)
    if output_count == 1 and np.ndim(getattr(model, "coef_", [])) == 1:
        return graph.add_output("prediction", graph("Reshape", scores, [-1]), np.float64)
    graph.add_output("prediction", scores, np.float64, output_count)


def add_class_scores(graph: Graph, model: Estimator, scores: str, output_count: int) -> str:
    """Add one score per class. A single output is the log-odds of the second class."""
    return graph("Mul", scores, np.array([0.0, 1.0])[: len(model.classes_)]) if output_count == 1 else scores


def add_scores(graph: Graph, model: Estimator, rows: str) -> tuple[str, int]:
    if not isinstance(model, NetworkEstimator):
        coef = np.atleast_2d(model.coef_).astype(np.float64)
        return graph("Add", graph("MatMul", rows, coef.T), np.asarray(model.intercept_, float)), len(coef)
    model._network.apply_edits()
    params = model._network.params
    scaled = graph("Mul", graph("Sub", rows, params.x_shift), params.x_scale)
    scores = graph.add_layers(scaled, get_layer_matrices(params.sizes, params.weights.astype(float)), params.activation)
    scores = graph("Exp", scores) if getattr(model, "loss", None) == "poisson" else scores
    return graph("Add", graph("Div", scores, params.y_scale), params.y_shift), params.sizes[-1]


def _add_classifier_outputs(graph: Graph, model: Estimator, scores: str, output_count: int) -> None:
    classes = np.array(model.classes_.tolist())
    if classes.dtype.kind not in "biufU" or model.classes_.dtype.kind in "Mm" or classes.dtype == np.longdouble:
        raise RachelError(f"ONNX has labels of numbers or text, but not of type {model.classes_.dtype}.")
    if getattr(model, "multilabel_", False):
        graph.add_output("prediction", graph.add_cast(graph("Greater", scores, 0.0), np.int64), np.int64, output_count)
        probabilities = graph("Sigmoid", scores)
    else:
        scores = add_class_scores(graph, model, scores, output_count)
        graph.add_output(
            "prediction", graph("Gather", classes, graph("ArgMax", scores, axis=1, keepdims=0)), classes.dtype
        )
        if isinstance(model, SGDClassifier) and output_count > 1:  # one-vs-rest: normalize the sigmoids
            softplus = graph("Log", graph("Add", graph("Exp", graph("Neg", graph("Abs", scores))), 1.0))
            scores = graph("Sub", graph("Min", scores, 0.0), softplus)
        probabilities = graph("Softmax", scores, axis=1)
    if hasattr(model, "predict_proba"):
        graph.add_output("probabilities", probabilities, np.float64, len(classes))
