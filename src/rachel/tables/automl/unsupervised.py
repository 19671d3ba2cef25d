"""Clusters and principal components of a table, with standardized numbers and one-hot labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from rachel.errors import RachelError
from rachel.estimators.kmeans import KMeans
from rachel.estimators.pca import PCA
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.encoding import Encoder
from rachel.tables.automl.search import suppress_convergence_warnings
from rachel.tables.schema.columns import CATEGORY, NUMBER
from rachel.tables.schema.table import Table

_MAX_SUGGESTED_CLUSTERS = 10
_TUNING_ROWS, _SILHOUETTE_ROWS = 20_000, 1500


@dataclass
class Clustering:
    table: Table
    matrix: Array
    labels: Array  # numbered from 1, by decreasing cluster size
    silhouettes: dict[int, float]  # the mean silhouette coefficient for each k
    suggested: int

    @property
    def k(self) -> int:
        return int(self.labels.max())

    @property
    def verdict(self) -> str:
        best = self.silhouettes[self.suggested]
        suggestion = f"The suggested k is {self.suggested}, with a silhouette of {best:.2f}."
        if self.k == self.suggested:
            return f"{suggestion} {_describe_silhouette(best)}"
        if (score := self.silhouettes.get(self.k)) is None:
            return f"The rows are in {self.k} cluster{'s' if self.k > 1 else ''}. {suggestion}"
        description = _describe_silhouette(score)
        return f"{self.k} clusters, as requested, with a silhouette of {score:.2f}. {description} {suggestion}"

    def compute_profiles(self) -> list[dict[str, Any]]:
        """Return each cluster's size, and its mean or most frequent label in each column."""
        profiles = []
        kinds = {column.name: column.kind for column in self.table.inputs if column.kind in (NUMBER, CATEGORY)}
        for cluster in range(1, self.k + 1):
            rows = self.table.values.filter(self.labels == cluster)
            typical = {
                name: rows[name].mean() if kind == NUMBER else rows[name].drop_nulls().mode().min()
                for name, kind in kinds.items()
            }
            profiles.append({"cluster": cluster, "rows": rows.height, "typical": typical})
        return profiles

    def to_dict(self) -> dict[str, object]:
        fields = {"k": self.k, "suggested_k": self.suggested, "silhouettes": self.silhouettes}
        return _describe_table(self.table) | fields | {"clusters": self.compute_profiles()}


@dataclass
class Components:
    table: Table
    names: list[str]  # of the features
    pca: PCA  # with all components
    count: int
    scores: Array  # (rows, max(count, 2)), if two components exist

    def get_largest_weights(self, component: int, count: int = 4) -> dict[str, float]:
        weights = self.pca.components_[component]
        return {self.names[index]: float(weights[index]) for index in np.argsort(-np.abs(weights))[:count]}

    def to_dict(self) -> dict[str, object]:
        weights = [self.get_largest_weights(component, len(self.names)) for component in range(self.count)]
        fields = {"components": self.count, "explained_variance_ratio": self.pca.explained_variance_ratio_}
        return _describe_table(self.table) | fields | {"weights": weights}


def _describe_table(table: Table) -> dict[str, object]:
    kinds = {column.name: column.kind for column in table.columns}
    return {"rows": table.values.height, "columns": kinds, "notes": table.notes}


def _describe_silhouette(score: float) -> str:
    if score > 0.25:
        return f"Those clusters are {'distinct' if score > 0.5 else 'real but overlapping'}."
    return "Those clusters are faint: the rows may form no groups at all."


def cluster_table(table: Table, k: int | None = None, seed: int = 0) -> Clustering:
    matrix = Encoder.fit(table.inputs, table.values).transform(table.values)
    sample = matrix[np.random.default_rng(seed).permutation(len(matrix))[:_TUNING_ROWS]]
    distinct_count = len(np.unique(sample[: max(k or 0, 1000) * 10], axis=0))
    if distinct_count < max(k or 0, 3):
        raise RachelError(f"The table has only {distinct_count} different rows, too few for {k or 'any'} clusters.")
    distances = cdist(sample[:_SILHOUETTE_ROWS], sample[:_SILHOUETTE_ROWS])
    counts = range(2, min(_MAX_SUGGESTED_CLUSTERS, distinct_count - 1) + 1)
    with suppress_convergence_warnings():
        models = {count: KMeans(count, n_init=4, random_state=seed).fit(sample) for count in {*counts, k or 2}}
        silhouettes = {
            count: _compute_silhouette(distances, models[count].labels_) for count in sorted(models) if count > 1
        }
        suggested = max(counts, key=silhouettes.__getitem__)
        centers = models[k or suggested].cluster_centers_
        labels = KMeans(len(centers), init=centers).fit(matrix).labels_
    size_ranks = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    return Clustering(table, matrix, size_ranks[labels] + 1, silhouettes, suggested)


def _compute_silhouette(distances: Array, labels: Array) -> float:
    """Return the mean silhouette of the first `len(distances)` rows, or 0 where it is undefined."""
    labels = labels[: len(distances)]
    return silhouette_score(distances, labels, metric="precomputed") if 1 < len(set(labels)) < len(labels) else 0.0


def compute_components(table: Table, count: int | None = None) -> Components:
    encoder = Encoder.fit(table.inputs, table.values)
    matrix = encoder.transform(table.values)
    pca = PCA().fit(matrix)
    if count is not None and count > pca.n_components_:
        raise RachelError(f"The table has only {pca.n_components_} components, not {count}.")
    count = count or min(int(pca.explained_variance_ratio_.cumsum().searchsorted(0.95)) + 1, pca.n_components_)
    scores = (matrix - pca.mean_) @ pca.components_[: max(count, 2)].T
    return Components(table, [feature.name for feature in encoder.features], pca, count, scores)
