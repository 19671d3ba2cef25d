"""Each estimator beside the fastest solver of its peers that reaches the same quality."""

import time
import tracemalloc

import faiss
import glum
import numpy as np
import pandas as pd
from sklearn import cluster, decomposition, linear_model, neural_network
from sklearn.datasets import make_blobs, make_classification
from sklearn.metrics import log_loss

import rachel
from benchmarks.harness import DATA_DIRECTORY, format_duration, measure_seconds, print_row

PEERS = {
    name: getattr(module, name)
    for module in (cluster, decomposition, linear_model, neural_network)
    for name in module.__all__
}


def measure_peer_fit(model, X, y, repeats: int = 3) -> float:
    """A peer compiles nothing, so a fit of over a second is timed once, without a warm-up."""
    start_time = time.perf_counter()
    model.fit(X, y)
    elapsed = time.perf_counter() - start_time
    return elapsed if elapsed > 1 else measure_seconds(lambda: model.fit(X, y), repeats)


def benchmark_fit(
    label: str, name: str, X, y=None, solvers=({},), note: str = "", repeats: int = 3, **options
) -> float:
    models = [
        getattr(rachel, name)(**options),
        *(PEERS[name](**options, **solver_options) for solver_options in solvers),
    ]
    rachel_time = measure_seconds(lambda: models[0].fit(X, y), repeats)
    peer_time = [measure_peer_fit(model, X, y, repeats) for model in models[1:]]
    if hasattr(models[0], "predict") and y is not None and not note:
        note = f"score {models[0].score(X, y):.3f} against {models[1 + np.argmin(peer_time)].score(X, y):.3f}"
    print_row(label, rachel_time, {"scikit-learn": min(peer_time)}, note)
    return rachel_time


def benchmark_logistic(label: str, X, y, solvers: tuple[str, ...]) -> float:
    """Time each peer at the loosest tolerance that brings its objective within 1e-6 of Rachel's."""

    def compute_objective(model) -> float:
        probabilities = model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)
        return log_loss(y, probabilities) + np.sum(model.coef_**2) / (2 * len(y))

    model, peer_times = rachel.LogisticRegression(), {}
    rachel_time, target_objective = measure_seconds(lambda: model.fit(X, y), 3), compute_objective(model)
    for solver in solvers:
        for tolerance in 1e-3, 1e-4, 1e-5, 1e-6, 1e-8:
            peer = linear_model.LogisticRegression(solver=solver, tol=tolerance, max_iter=5000)
            if solver == "glum":
                peer = glum.GeneralizedLinearRegressor(family="binomial", alpha=1 / len(y), gradient_tol=tolerance)
            if compute_objective(peer.fit(X, y)) < target_objective + 1e-6:
                name = "glum" if solver == "glum" else "scikit-learn"
                peer_times[name] = min(peer_times.get(name, np.inf), measure_peer_fit(peer, X, y, 2))
                break
    print_row(label, rachel_time, peer_times)
    return rachel_time


def benchmark_kmeans(label: str, X, clusters: int) -> float:
    initial_centers = X[:clusters].copy()
    models = [
        model_class(clusters, init=initial_centers, n_init=1, max_iter=20, tol=0)
        for model_class in (rachel.KMeans, cluster.KMeans)
    ]
    rachel_time, peer_time = (measure_seconds(lambda model=model: model.fit(X), 3) for model in models)
    faiss_model = faiss.Kmeans(X.shape[1], clusters, niter=20, max_points_per_centroid=len(X))
    peer_times = {
        "scikit-learn": peer_time,
        "faiss": measure_seconds(lambda: faiss_model.train(X, init_centroids=initial_centers), 1),
    }
    print_row(
        label,
        rachel_time,
        peer_times,
        f"{models[0].n_iter_} rounds, inertia {models[0].inertia_ / models[1].inertia_:.4f} of scikit-learn's",
    )
    return rachel_time


def main() -> None:
    rng = np.random.default_rng(0)
    X, classes = make_classification(200_000, 50, n_informative=30, n_redundant=0, class_sep=0.7, random_state=0)
    X = np.ascontiguousarray(X)
    y, points = (
        X @ rng.normal(size=50) + rng.normal(size=len(X)),
        rng.normal(size=X.shape).astype(np.float32),
    )
    gram_note = f"XᵀX alone: {format_duration(measure_seconds(lambda: X.T @ X))}"
    times = {
        "LinearRegression": benchmark_fit("Least squares, 200,000 × 50", "LinearRegression", X, y),
        "Ridge": benchmark_fit("Ridge", "Ridge", X, y, [{"solver": "cholesky"}, {"solver": "lsqr"}], gram_note),
        "PCA": benchmark_fit("PCA", "PCA", X, note=gram_note),
        "LogisticRegression": benchmark_logistic(
            "Logistic regression", X, classes, ("lbfgs", "newton-cholesky", "glum")
        ),
        "KMeans": benchmark_kmeans("k-means, 16 clusters, float32 noise", points, 16),
    }
    blobs = make_blobs(200_000, 50, centers=16, cluster_std=4, random_state=0)[0]
    benchmark_kmeans("The same on clustered data", blobs.astype(np.float32), 16)
    benchmark_fit(
        "k-means with k-means++, float64",
        "KMeans",
        make_blobs(200_000, 50, centers=16, random_state=0)[0],
        n_clusters=16,
        random_state=0,
    )
    benchmark_fit(
        "Least squares with collinear columns",
        "LinearRegression",
        np.c_[X[:, :45], np.eye(5)[rng.integers(5, size=len(X))]],
        y,
    )
    benchmark_fit("Least squares on a data frame", "LinearRegression", pd.DataFrame(X), y)
    benchmark_fit("`SGDClassifier`", "SGDClassifier", X, classes, repeats=1)
    benchmark_fit("`SGDRegressor`", "SGDRegressor", X, y, repeats=1)

    scaled_fits = {
        "LinearRegression": (rachel.LinearRegression(), X, y),
        "LogisticRegression": (rachel.LogisticRegression(), X, classes),
        "KMeans": (rachel.KMeans(16, init=points[:16], max_iter=20, tol=0), points, y),
    }
    for name, (model, rows, targets) in scaled_fits.items():
        data = np.tile(rows, (10, 1)), np.tile(targets, 10)
        rachel_time = measure_seconds(lambda model=model, data=data: model.fit(*data), 1)
        tracemalloc.start()
        model.fit(*data)
        memory = tracemalloc.get_traced_memory()[1] / data[0].nbytes
        tracemalloc.stop()
        print_row(
            f"`{name}` on ten times the rows",
            rachel_time,
            note=f"{rachel_time / times[name]:.1f} times as long, and {memory:.0%} of the data's memory more",
        )
    del data

    benchmark_logistic(
        "Logistic regression, 5,000 × 40, 50 classes",
        *make_blobs(5000, 40, centers=50, cluster_std=8, random_state=0),
        ("lbfgs", "newton-cg"),
    )

    small_X = X[:500, :10].copy()
    for name in (
        "LinearRegression",
        "Ridge",
        "LogisticRegression",
        "SGDRegressor",
        "SGDClassifier",
        "MLPRegressor",
        "MLPClassifier",
        "PCA",
        "KMeans",
    ):
        targets = (
            classes[:500]
            if "Class" in name or "Logistic" in name
            else None
            if name in ("PCA", "KMeans")
            else small_X @ X[0, :10] + X[:500, 20]
        )
        seed_options = {} if name == "LinearRegression" else {"random_state": 0}
        benchmark_fit(
            f"`{name}`, 500 × 10", name, small_X, targets, note=" ", repeats=3 if "MLP" in name else 30, **seed_options
        )

    if DATA_DIRECTORY.is_dir():
        benchmark_letters()


def benchmark_letters() -> None:
    table = np.loadtxt(DATA_DIRECTORY / "letter-recognition.data", str, delimiter=",")
    X, y = table[:, 1:].astype(float), table[:, 0]
    models = [model_class(random_state=0) for model_class in (rachel.MLPClassifier, neural_network.MLPClassifier)]
    rachel_time = measure_seconds(lambda: models[0].fit(X[:16_000], y[:16_000]), 1)
    peer_time = measure_peer_fit(models[1], X[:16_000], y[:16_000])
    accuracy = "accuracy {:.4f} against {:.4f}".format(*(model.score(X[16_000:], y[16_000:]) for model in models))
    print_row("Default `MLPClassifier` on the letter data", rachel_time, {"scikit-learn": peer_time}, accuracy)
    models[0] = rachel.MLPClassifier((100,), max_iter=6).fit(X, y)  # from here on, the same network as the peer's
    calls = {
        "`predict`, one row": lambda model: model.predict(X[:1]),
        "`predict`, 20,000 rows": lambda model: model.predict(X),
        "`partial_fit`, one row": lambda model: model.partial_fit(X[:1], y[:1]),
    }
    for label, call in calls.items():
        rachel_time, peer_time = (
            measure_seconds(lambda model=model, call=call: call(model), calls=200 if "one" in label else 3)
            for model in models
        )
        print_row(label, rachel_time, {"scikit-learn": peer_time}, "16-100-26")


if __name__ == "__main__":
    main()
