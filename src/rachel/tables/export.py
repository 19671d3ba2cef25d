"""A table model, with its preprocessing, as an ONNX graph. It mirrors `FittedTable.predict`."""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper
from sklearn.utils.validation import check_is_fitted

from rachel.core.onnx_graph import Graph
from rachel.tables.automl import encoding
from rachel.tables.automl.encoding import Encoder, Feature, group_labels_by_column
from rachel.tables.automl.fitted import FittedTable, Scope
from rachel.tables.automl.model import TableModel
from rachel.tables.automl.predictor import Predictor
from rachel.tables.automl.trees import BoostedTrees
from rachel.tables.io.options import NO_VALUE
from rachel.tables.schema.columns import CATEGORY, Column

_MISSING, _UNKNOWN = -2, -1


class Input(NamedTuple):
    value: str  # a number, or an index of `labels`
    is_missing: str
    labels: dict[str, int]


def build_table_graph(estimator: TableModel) -> Graph:
    check_is_fitted(estimator)
    graph, model = Graph(), estimator.fitted_
    inputs = {column.name: _add_input(graph, model, column) for column in model.inputs}
    results = []
    for predictor in model.predictors:
        outputs = _add_predictor(graph, predictor, inputs, len(model.labels))
        weights = predictor.class_weights
        results.append((outputs, outputs if weights is None else graph("Mul", outputs, weights)))
    outputs, decision_scores = results[0]
    if model.scope:
        in_scope = graph("Unsqueeze", _add_scope(graph, model.scope, inputs), [1])
        outputs, decision_scores = (
            graph("Where", in_scope, inside, other) for other, inside in zip(*results, strict=True)
        )
    if not model.labels:
        graph.add_output("prediction", graph("Reshape", outputs, [-1]), np.float64)
        return graph
    labels, indices = np.array(model.labels), graph("ArgMax", decision_scores, axis=1, keepdims=0)
    graph.add_output("prediction", graph("Gather", labels, indices), labels.dtype)
    graph.add_output("probabilities", outputs, np.float64, len(labels))
    return graph


def _add_input(graph: Graph, model: FittedTable, column: Column) -> Input:
    """A category is a string. Any other column is float64, with NaN for a missing value."""
    name = graph.add_input(column.name, object if column.kind == CATEGORY else np.float64)
    if column.kind != CATEGORY:
        is_missing = graph("IsNaN", name)
        for marker in model.missing:
            if marker.lstrip("+-").replace(".", "", 1).isdecimal():
                is_missing = graph("Or", is_missing, graph("Equal", name, np.float64(marker)))
        return Input(name, is_missing, {})
    labels = [*column.labels, *(model.scope.keys if model.scope and model.scope.columns == [column.name] else ())]
    for predictor in model.predictors:
        labels += group_labels_by_column(predictor.encoder.features).get(column.name, ())
    indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    # ONNX cannot fold letter case portably, so the common spellings are listed. A label's own spelling has priority.
    variable = ({} if column.case_sensitive else indices) | dict.fromkeys(sorted([*NO_VALUE, *model.missing]), _MISSING)
    spellings = {
        spelling: index
        for text, index in variable.items()
        for spelling in (text, text.lower(), text.upper(), text.title())
    }
    spellings |= {"NaN": _MISSING} | indices
    mapping = {"keys_strings": list(spellings), "values_int64s": list(spellings.values())}
    value = graph("LabelEncoder", name, default_int64=_UNKNOWN, **mapping)
    return Input(value, graph("Equal", value, _MISSING), indices)


def _add_scope(graph: Graph, scope: Scope, inputs: dict[str, Input]) -> str:
    column = inputs[scope.columns[0]]
    if scope.coefficients:
        terms = zip(scope.columns, scope.coefficients, strict=True)
        time = reduce(partial(graph, "Add"), (graph("Mul", inputs[name].value, np.float64(c)) for name, c in terms))
        first, last = map(np.float64, scope.keys)
        return graph("And", graph("GreaterOrEqual", time, first), graph("LessOrEqual", time, last))
    if column.labels:
        is_known = np.isin(np.arange(len(column.labels) + 2), [column.labels[key] for key in scope.keys])
        return graph("Gather", is_known, column.value)  # the negative indices select the last two, which are False
    matches = graph("Equal", graph("Unsqueeze", column.value, [1]), np.array(scope.keys))
    return graph.add_cast(graph("ReduceMax", graph.add_cast(matches, np.uint8), axes=[1], keepdims=0), bool)


def _add_predictor(graph: Graph, predictor: Predictor, inputs: dict[str, Input], class_count: int) -> str:
    encoder = predictor.encoder
    features = [_add_feature(graph, feature, inputs[feature.column]) for feature in encoder.features]
    matrix = graph("Concat", *(graph("Unsqueeze", feature, [1]) for feature in features), axis=1)
    matrix = graph("Div", graph("Sub", matrix, encoder.shift), encoder.scale)
    matrix = _add_clip(graph, matrix, *encoder.get_clip_bounds())
    bases = dict.fromkeys(member.basis for member in predictor.members)
    expanded, terms = {basis: _add_basis(graph, encoder, matrix, basis) for basis in bases}, []
    for model, basis, weight in predictor.members:
        if isinstance(model, BoostedTrees):
            scores = _add_trees(graph, model, expanded[basis])
        else:
            scores = graph.add_layers(expanded[basis], model.layers, model.activation)
            scores = graph("Exp", scores) if model.has_log_link else scores
        if class_count:
            outputs = graph("MatMul", graph("Softmax", scores, axis=1), np.eye(class_count)[model.classes_])
        else:
            outputs = _add_clip(graph, scores, *map(np.float64, predictor.get_output_bounds()))
        terms.append(graph("Mul", outputs, np.float64(weight)))
    return reduce(partial(graph, "Add"), terms)


def _add_clip(graph: Graph, value: str, low: object, high: object) -> str:
    return graph("Min", graph("Max", value, low), high)


def _add_feature(graph: Graph, feature: Feature, column: Input) -> str:
    value = column.value
    if feature.transform == "missing":
        return graph.add_cast(column.is_missing, np.float64)
    if feature.transform == "label":
        return graph.add_cast(graph("Equal", value, column.labels[feature.argument]), np.float64)
    if feature.transform == "weekday":
        days = graph.add_cast(graph("Floor", graph("Where", column.is_missing, np.float64(0), value)), np.int64)
        value = graph.add_cast(graph("Equal", graph("Mod", graph("Add", days, 3), 7), feature.argument), np.float64)
    elif feature.transform != "value":
        phase = np.float64(math.pi / 2 if feature.transform == "cos" else 0)
        value = graph("Sin", graph("Add", graph("Mul", value, np.float64(math.tau / feature.argument)), phase))
    return graph("Where", column.is_missing, np.float64(feature.fill), value)


def _add_basis(graph: Graph, encoder: Encoder, matrix: str, basis: str) -> str:
    if basis == encoding.POLYNOMIAL and encoder.terms:
        # Terms are padded to the same degree with the index -1, which selects an added column of ones.
        factors = graph("Pad", _add_clip(graph, matrix, encoder.low, encoder.high), [0, 0, 0, 1], np.float64(1))
        degree = max(map(len, encoder.terms))
        indices = np.array([[*term, *[-1] * degree][:degree] for term in encoder.terms]).T
        products = reduce(partial(graph, "Mul"), (graph("Gather", factors, row, axis=1) for row in indices))
        return graph("Concat", matrix, graph("Div", products, encoder.term_scale), axis=1)
    if basis == encoding.ROUNDED:
        rounded = graph("Round", graph("Mul", matrix, np.float64(encoding.WAVE_RESOLUTION)))
        return graph("Where", encoder.get_mask("sin", "cos"), rounded, matrix)
    features = matrix
    if basis in (encoding.ROBUST, encoding.ROBUST_SPLINE):
        scaled = graph("Div", graph("Sub", matrix, encoder.medians), encoder.robust_scale)
        squares = graph("Div", graph("Mul", scaled, scaled), np.float64(encoding.SQUASH_LIMIT**2))
        features = graph("Div", scaled, graph("Sqrt", graph("Add", squares, np.float64(1))))
    if basis in (encoding.SPLINE, encoding.ROBUST_SPLINE) and encoder.bin_features:
        bins = _add_clip(graph, graph("Gather", matrix, encoder.bin_features, axis=1), *encoder.knots)
        return graph("Concat", features, bins, axis=1)
    return features


def _add_trees(graph: Graph, model: BoostedTrees, matrix: str) -> str:
    """The operator compares in float64, and returns its sums in float32."""
    if not len(model.trees):
        return graph("Add", graph("MatMul", matrix, np.zeros((model.n_features_in_, 1))), model.intercepts)
    nodes, roots = np.arange(len(model.values)), model.trees[:, 0].astype(int)
    tree_ids = np.searchsorted(roots, nodes, "right") - 1
    node_ids, is_leaf = nodes - roots[tree_ids], model.children[:, 0] == nodes
    children = np.where(is_leaf, 0, model.children.T - roots[tree_ids])
    sums = graph(
        "TreeEnsembleRegressor",
        matrix,
        n_targets=len(model.intercepts),
        nodes_treeids=tree_ids.tolist(),
        nodes_nodeids=node_ids.tolist(),
        nodes_featureids=model.features.tolist(),
        nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_values_as_tensor=numpy_helper.from_array(model.values),
        nodes_truenodeids=children[0].tolist(),
        nodes_falsenodeids=children[1].tolist(),
        target_treeids=tree_ids[is_leaf].tolist(),
        target_nodeids=node_ids[is_leaf].tolist(),
        target_ids=model.trees[tree_ids[is_leaf], 1].tolist(),
        target_weights_as_tensor=numpy_helper.from_array(model.values[is_leaf]),
    )
    return graph("Add", graph("Mul", graph.add_cast(sums, np.float64), np.float64(model.scale)), model.intercepts)
