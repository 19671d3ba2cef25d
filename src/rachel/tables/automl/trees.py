"""Gradient-boosted trees. LightGBM trains them; they are stored and evaluated as arrays, without importing it."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_float, validate_int
from rachel.tables.automl.arrays import Array, Dataset

# Parameters that a user may set. `n_estimators` fixes the number of rounds, and the others are LightGBM's.
PARAMETER_NAMES = (
    "n_estimators",
    "learning_rate",
    "num_leaves",
    "max_depth",
    "max_bin",
    "min_data_in_leaf",
    "feature_fraction_bynode",
    "lambda_l2",
    "extra_trees",
)
_MAX_NUMPY_LEAVES = 2_000_000  # rows × trees
_EARLY_STOPPING_ROUNDS = 25
_MIN_RELATIVE_GAIN = 0.003  # of the validation loss, within _EARLY_STOPPING_ROUNDS
_MIN_ABSOLUTE_GAIN = 0.0002  # as a fraction of the initial loss
_MIN_LOG_PRIOR = -10.0  # the initial score of a class without training rows


@dataclass
class BoostedTrees:
    """score = intercepts + scale * sum of leaf values. A classifier has a score for each class, and applies softmax."""

    n_features_in_: int
    intercepts: Array  # (outputs,). A regressor has one output
    scale: float
    parameters: dict[str, Any]  # for LightGBM, when training continues
    features: Array  # (nodes,) uint32
    values: Array  # (nodes,): the threshold of a split, or the value of a leaf
    children: Array  # (nodes, 2) uint32: for feature <= threshold, and otherwise. A leaf is its own child
    trees: Array  # (trees, 2) uint32: root and output. A tree's nodes are contiguous, and parents come first

    @classmethod
    def create(cls, data: Dataset, class_count: int, parameters: Mapping[str, Any]) -> Self:
        """Return a model without trees, which predicts the mean or the class frequencies."""
        if class_count:
            counts = np.bincount(data.y, data.weights, class_count)
            intercepts, scale = np.log(np.maximum(counts / counts.sum(), math.exp(_MIN_LOG_PRIOR))), 1.0
        else:
            center = np.median(data.y) if parameters.get("objective") == "l1" else data.y.mean()
            intercepts, scale = np.array([center]), float(data.y.std()) or 1.0
        nodes = np.zeros(0, np.uint32), np.zeros(0), np.zeros((0, 2), np.uint32), np.zeros((0, 2), np.uint32)
        return cls(data.features.shape[1], intercepts, scale, dict(parameters), *nodes)

    @property
    def classes_(self) -> Array:
        return np.arange(len(self.intercepts))

    @property
    def trees_per_round(self) -> int:
        return len(self.intercepts) if len(self.intercepts) > 2 else 1

    def compute_scores(self, X: Array) -> Array:
        """Return the predictions (rows, 1), or the logits (rows, classes)."""
        validate_int("The number of features", X.shape[1], self.n_features_in_, self.n_features_in_)
        if not len(self.trees) or (len(X) * len(self.trees) <= _MAX_NUMPY_LEAVES and "numba" not in sys.modules):
            return self.intercepts + self.scale * self._sum_leaf_values(X)
        from rachel.tables.automl.traversal import sum_leaf_values

        sums = sum_leaf_values(X, self.features, self.values, self.children, self.trees, len(self.intercepts))
        return self.intercepts + self.scale * sums

    def _sum_leaf_values(self, X: Array) -> Array:
        """Return the result of `traversal.sum_leaf_values`. For few rows this takes less time than importing Numba."""
        rows, roots, outputs = np.arange(len(X))[:, None], *self.trees.T
        nodes = np.tile(roots, (len(X), 1))
        while (self.children.take(2 * nodes) != nodes).any():
            is_right = X[rows, self.features[nodes]] > self.values[nodes]
            nodes = self.children.take(2 * nodes + is_right)
        sums = np.zeros((len(X), len(self.intercepts)))
        np.add.at(sums, (rows, outputs), self.values[nodes])
        return sums

    def add_classes(self, class_count: int) -> None:
        added_count = class_count - len(self.intercepts)
        self.intercepts = np.r_[self.intercepts, np.full(added_count, _MIN_LOG_PRIOR)]

    def boost(self, data: Dataset, round_count: int, seed: int, validation: Dataset | None = None) -> int:
        """Add up to `round_count` rounds of trees. Return the number of rounds with the lowest validation loss.

        Early stopping leaves the rounds after the best one in the model: see `truncate`.
        """
        import lightgbm

        from rachel.core.jit.blas import get_thread_limit

        output_count = len(self.intercepts)
        parameters: dict[str, Any] = {"objective": "l2", "max_depth": 12}
        if output_count > 1:
            objective = "binary" if output_count == 2 else "multiclass"
            parameters |= {"objective": objective, "num_class": self.trees_per_round, "max_delta_step": 5}
        parameters |= self.parameters
        parameters |= {"seed": seed % 2**31, "deterministic": True, "force_col_wise": True, "verbosity": -1}
        # Several models train concurrently, so only a large one on many cores gets threads of its own.
        parameters["num_threads"] = max(get_thread_limit() // 4, 1) if len(data.y) > 100_000 else 1

        def convert(rows: Dataset, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
            scores = self.compute_scores(rows.features)
            if output_count == 1:  # LightGBM's labels are float32, so it gets standardized residuals
                label, scores = (rows.y - scores[:, 0]) / self.scale, np.zeros(len(scores))
            else:
                label, scores = rows.y, scores[:, 1] - scores[:, 0] if output_count == 2 else scores
            options = {"weight": rows.weights, "init_score": scores, "reference": reference, "params": parameters}
            return lightgbm.Dataset(rows.features, label, **options)  # type: ignore[arg-type]

        training_set = convert(data)
        booster = lightgbm.Booster(parameters, training_set)
        if validation:
            booster.add_valid(convert(validation, training_set), "validation")
        losses = [booster.eval_valid()[0][2]] if validation else []
        reference_round = 0
        for round_index in range(1, round_count + 1):
            if booster.update():  # no split is left
                break
            if validation:
                losses.append(booster.eval_valid()[0][2])
                min_gain = max(_MIN_RELATIVE_GAIN * losses[reference_round], _MIN_ABSOLUTE_GAIN * losses[0])
                if losses[-1] < losses[reference_round] - min_gain:
                    reference_round = round_index
                if round_index - reference_round >= _EARLY_STOPPING_ROUNDS:
                    break
        self._append_trees(booster.model_to_string())
        return int(np.argmin(losses)) if validation else round_count

    def _append_trees(self, model_text: str) -> None:
        """Parse LightGBM's text format, in which a negative child c is the leaf ~c. Splits precede leaves."""
        keys = "split_feature", "threshold", "left_child", "right_child", "leaf_value"
        fields = [re.findall(rf"\n{key}=(.*)", model_text) for key in keys]
        features, values, children, trees = [self.features], [self.values], [self.children], []
        root = len(self.values)
        for index, lines in enumerate(zip(*fields, strict=True)):
            split_features, thresholds, left, right, leaf_values = (np.fromstring(line, sep=" ") for line in lines)
            split_count, leaves = len(left), np.arange(len(leaf_values))
            pairs = np.column_stack([left, right])
            pairs = np.where(pairs < 0, split_count - pairs - 1, pairs)
            features += [split_features, np.zeros(len(leaves))]
            values += [thresholds, leaf_values]
            children += [root + pairs, np.repeat(root + split_count + leaves, 2).reshape(-1, 2)]
            trees.append((root, 1 if len(self.intercepts) == 2 else index % self.trees_per_round))
            root += split_count + len(leaves)
        self.features, self.values = np.concatenate(features).astype(np.uint32), np.concatenate(values)
        self.children = np.concatenate(children).astype(np.uint32)
        self.trees = np.vstack([self.trees, np.reshape(trees, (-1, 2))]).astype(np.uint32)

    def truncate(self, tree_count: int) -> None:
        if tree_count < len(self.trees):
            end, self.trees = self.trees[tree_count, 0], self.trees[:tree_count]
            self.features, self.values, self.children = self.features[:end], self.values[:end], self.children[:end]

    def to_state(self) -> dict[str, Any]:
        return {
            "feature_count": self.n_features_in_,
            "intercepts": self.intercepts,
            "scale": self.scale,
            "parameters": self.parameters,
            "features": self.features,
            "values": self.values,
            "children": self.children,
            "roots": self.trees[:, 0],
            "outputs": self.trees[:, 1],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Validate every index, because the kernel does not. Allow no LightGBM parameter that names a file or host."""
        validate_int("feature_count", state["feature_count"])
        validate_float("scale", state["scale"], 0, exclusive_minimum=True)
        intercepts = validate_array(state["intercepts"], "intercepts", (None,), np.float64)
        values = validate_array(state["values"], "values", (None,), np.float64)
        features = validate_array(state["features"], "features", values.shape, np.uint32)
        children = validate_array(state["children"], "children", (len(values), 2), np.uint32)
        roots = validate_array(state["roots"], "roots", (None,), np.uint32)
        outputs = validate_array(state["outputs"], "outputs", roots.shape, np.uint32)
        nodes = np.arange(len(values))
        is_split, tree_indices = (children != nodes[:, None]).any(axis=1), np.searchsorted(roots, nodes, "right")
        is_valid = (
            np.array_equal(np.sort(np.r_[roots, children[is_split].ravel()]), nodes)  # one parent for each node
            and (children[is_split] > nodes[is_split, None]).all()
            and (roots[1:] > roots[:-1]).all()
            and (tree_indices[children] == tree_indices[:, None]).all()
            and (features < state["feature_count"]).all()
            and (outputs < len(intercepts)).all()
            and np.isfinite(np.r_[values, intercepts]).all()
        )
        if not is_valid:
            raise ValueError("a tree has an invalid node")
        for name, value in state["parameters"].items():
            if (name, value) != ("objective", "l1") and not (
                name in PARAMETER_NAMES and isinstance(value, int | float)
            ):
                raise ValueError(f"the tree parameter {name!r} is invalid")
        trees = np.column_stack([roots, outputs])
        return cls(
            state["feature_count"], intercepts, state["scale"], state["parameters"], features, values, children, trees
        )
