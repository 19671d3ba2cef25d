"""Estimators on data of other shapes: text, many columns, many targets, float32, and few dimensions."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import rachel
from benchmarks.estimators import PEERS, benchmark_fit, benchmark_kmeans, benchmark_logistic
from benchmarks.harness import measure_seconds, print_row

rng = np.random.default_rng(0)
TWO_EPOCHS = {"hidden_layer_sizes": (32,), "batch_size": 200, "max_iter": 2, "early_stopping": False}


def make_correlated(rows: int, columns: int):
    return rng.normal(size=(rows, 30)) @ rng.normal(size=(30, columns)) + rng.normal(size=(rows, columns))


def make_labels(X, count: int, noise: float):
    scores = X @ rng.normal(size=(X.shape[1], count))
    return (scores - scores.mean(axis=0) + noise * rng.normal(size=scores.shape)).argmax(axis=1)


def benchmark_inference(label: str, name: str, X, y=None, **options) -> None:
    models = [model_class(**options).fit(X, y) for model_class in (getattr(rachel, name), PEERS[name])]
    calls = [model.transform if name == "PCA" else model.predict for model in models]
    rachel_time, peer_time = (measure_seconds(lambda call=call: call(X)) for call in calls)
    print_row(label, rachel_time, {"scikit-learn": peer_time})


def benchmark_text() -> None:
    words = ((rng.zipf(1.2, 2_000_000) - 1) % 50_000).astype(np.int32)  # as in real text, most words are rare
    counts = sparse.csr_array((np.ones(len(words)), (np.arange(len(words), dtype=np.int32) // 100, words)))
    X = sparse.csr_array(TfidfTransformer().fit_transform(counts))
    topics, y = make_labels(X, 5, 0.3), X @ rng.normal(size=X.shape[1]) + rng.normal(0, 0.3, X.shape[0])
    benchmark_fit("Ridge on sparse tf-idf, 20,000 × 50,000", "Ridge", X, y)
    benchmark_inference("... `predict`", "Ridge", X, y)
    benchmark_logistic("Logistic regression, the same, 5 classes", X, topics, ("lbfgs", "newton-cg"))
    benchmark_fit("`SGDClassifier`, the same", "SGDClassifier", X, topics, random_state=0)
    benchmark_fit("`MLPClassifier`, the same, 2 epochs", "MLPClassifier", X, topics, repeats=1, note=" ", **TWO_EPOCHS)
    benchmark_fit("PCA, the same, 10 components", "PCA", X, n_components=10)
    benchmark_fit("k-means, the same, 20 clusters", "KMeans", X, n_clusters=20, max_iter=10, random_state=0)


def benchmark_wide_data() -> None:
    X = rng.normal(size=(500, 10_000))
    benchmark_fit("Ridge, 500 × 10,000", "Ridge", X, rng.normal(size=500))
    benchmark_fit("PCA, the same, 10 components", "PCA", X, n_components=10, note="the peer's answer is approximate")
    X = make_correlated(10_000, 2000)
    benchmark_fit("Ridge, 10,000 × 2,000", "Ridge", X, X @ rng.normal(size=2000) + rng.normal(size=len(X)))
    benchmark_fit("PCA, the same, 10 components", "PCA", X, n_components=10, note="the peer's answer is approximate")
    X = make_correlated(2000, 4000)
    benchmark_logistic("Logistic regression, 2,000 × 4,000", X, make_labels(X, 2, 3), ("lbfgs", "newton-cg"))
    benchmark_fit(
        "Ridge, 20,000 × 100, 500 targets", "Ridge", make_correlated(20_000, 100), make_correlated(20_000, 500)
    )
    X = make_correlated(50_000, 500).astype(np.float32)
    benchmark_fit("Ridge, float32, 50,000 × 500", "Ridge", X, X[:, 0])
    benchmark_inference("... `predict`", "Ridge", X, X[:, 0])
    benchmark_fit("PCA, the same, 50 components", "PCA", X, n_components=50)
    benchmark_inference("... `transform`", "PCA", X, n_components=50)


def benchmark_clustering() -> None:
    benchmark_kmeans("k-means, 20,000 × 300, 200 clusters", rng.normal(size=(20_000, 300)).astype(np.float32), 200)
    X = rng.random((1_000_000, 3), np.float32)
    benchmark_kmeans("k-means, 1,000,000 × 3, 8 clusters", X, 8)
    benchmark_inference("... `predict`", "KMeans", X, n_clusters=8, max_iter=2)


if __name__ == "__main__":
    benchmark_text()
    benchmark_wide_data()
    benchmark_clustering()
