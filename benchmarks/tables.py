"""Table models on the public tables: accuracy and time against CatBoost, and the validity of scores and intervals.

    python -m benchmarks.tables [accuracy] [dependence] [confidence] [--splits N] [--peer-scores FILE]

accuracy    Test score and prediction interval coverage on random 80/20 splits, and the fit time on the first.
dependence  The reported score against the score on new groups or later rows.
confidence  How often the reported 95% interval covers the score on new data, for independent rows.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score

import rachel
from benchmarks.harness import DATA_DIRECTORY

# File name: target, whether it is a regression, dropped columns, options of pandas.read_csv
TABLES = {
    "penguins.csv": ("species", False, [], {}),
    "titanic.csv": ("Survived", False, ["PassengerId", "Name"], {}),
    "credit.csv": ("default", False, [], {}),
    "vowel.csv": ("Class", False, [], {}),
    "ENB2012_data.xlsx": ("Y1", True, ["Y2"], {}),
    "sacramento.csv": ("price", True, [], {}),
    "insurance.csv": ("charges", True, [], {}),
    "winequality-red.csv": ("quality", True, [], {"sep": ";"}),
    "life.csv": ("Life expectancy ", True, [], {}),
    "abalone.csv": ("8", True, [], {"header": None}),
    "SeoulBikeData.csv": ("Rented Bike Count", True, [], {"encoding": "cp1252", "parse_dates": [0], "dayfirst": True}),
    "mammography.csv": ("6", False, [], {"header": None}),
    "housing.csv": ("median_house_value", True, [], {}),
    "pollution.csv": ("pm2.5", True, ["No"], {}),
    "letter-recognition.data": ("0", False, [], {"header": None}),
}
type Dataset = tuple[pd.DataFrame, pd.Series]


def load_table(name: str) -> Dataset:
    target, _, dropped_columns, options = TABLES[name]
    frame = (
        pd.read_excel(DATA_DIRECTORY / name, engine="calamine")
        if name.endswith(".xlsx")
        else pd.read_csv(DATA_DIRECTORY / name, **options)
    )
    frame = frame.rename(columns=str).dropna(axis=1, how="all").dropna(subset=target).reset_index(drop=True)
    return frame.drop(columns=[target, *dropped_columns]), frame[target]


def draw_test_mask(row_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(row_count) < row_count // 5


def run_catboost(name: str, seed: int) -> tuple[float, float, float]:
    """Return the test score, and the elapsed and CPU seconds of the fit."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    (X, y), is_regression = load_table(name), TABLES[name][1]
    categories = list(X.select_dtypes(exclude=["number", "datetime"]))
    X = X.fillna(dict.fromkeys(categories, "missing")).astype(dict.fromkeys(X.select_dtypes("datetime"), "int64"))
    is_test = draw_test_mask(len(y), seed)
    model_class = CatBoostRegressor if is_regression else CatBoostClassifier
    model = model_class(cat_features=categories, verbose=0, allow_writing_files=False)
    seconds = measure_seconds(lambda: model.fit(X[~is_test], y[~is_test]))
    return (r2_score if is_regression else accuracy_score)(y[is_test], model.predict(X[is_test]).ravel()), *seconds


def run_rachel(name: str, seed: int) -> tuple[float, float, float, int, int]:
    """Return the test score, the elapsed and CPU seconds, and the counts of covered rows and of all intervals."""
    (X, y), is_regression = load_table(name), TABLES[name][1]
    is_test = draw_test_mask(len(y), seed)
    model = (rachel.TableRegressor if is_regression else rachel.TableClassifier)()
    seconds = measure_seconds(lambda: model.fit(X[~is_test], y[~is_test]))
    X, y = X[is_test], y[is_test]
    if not is_regression:
        return model.score(X, y), *seconds, 0, 0
    lower, upper = model.predict_interval(X).T
    return model.score(X, y), *seconds, int(y.between(lower, upper).sum()), len(y)


def measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - start, time.process_time() - cpu_start


def get_catboost_score(name: str, seed: int, path: Path | None) -> float:
    """CatBoost is deterministic, so its scores are kept in the JSON file at `path`."""
    scores = json.loads(path.read_text()) if path and path.exists() else {}
    if (key := f"{name} {seed}") not in scores:
        scores[key] = run_catboost(name, seed)[0]
        if path:
            path.write_text(json.dumps(scores, indent=1))
    return scores[key]


def measure_accuracy(args: argparse.Namespace, seeds: range) -> None:
    for name in "penguins.csv", "ENB2012_data.xlsx":  # imports and compilation are not timed
        run_rachel(name, 0)
    print("\n| Table | Rachel | CatBoost | Difference | Seconds (CPU) | CatBoost's | Coverage |\n" + "|---" * 7 + "|")

    def print_row(label: str, ours: np.ndarray, peer: np.ndarray) -> None:
        coverage = f"{ours[3] / ours[4]:.1%}" if ours[4] else ""
        print(
            f"| {label} | {ours[0]:.4f} | {peer[0]:.4f} | {ours[0] - peer[0]:+.4f} | {ours[1]:.1f} ({ours[2]:.1f}) "
            f"| {peer[1]:.1f} ({peer[2]:.1f}) | {coverage} |",
            flush=True,
        )

    our_rows, peer_rows = [], []
    for name in args.tables:
        runs = np.array([run_rachel(name, seed) for seed in seeds])
        our_rows.append(np.r_[runs[:, 0].mean(), runs[0, 1:3], runs[:, 3:].sum(axis=0)])
        first_score, *seconds = run_catboost(name, seeds[0])
        scores = [first_score, *(get_catboost_score(name, seed, args.peer_scores) for seed in seeds[1:])]
        peer_rows.append(np.r_[np.mean(scores), seconds])
        print_row(name, our_rows[-1], peer_rows[-1])
    ours, peer = np.sum(our_rows, axis=0), np.sum(peer_rows, axis=0)
    ours[0], peer[0] = ours[0] / len(our_rows), peer[0] / len(our_rows)
    print_row("Mean score, total time, pooled coverage", ours, peer)
    differences = np.array(our_rows)[:, 0] - np.array(peer_rows)[:, 0]
    print(
        f"\nAhead on {(differences > 0).sum()} of {len(differences)} tables. Worst difference: {differences.min():+.4f}"
        f". Time ratio: {ours[1] / peer[1]:.2f} elapsed, {ours[2] / peer[2]:.2f} CPU."
    )


def generate_customers(seed: int, customer_count: int = 2400) -> Dataset:
    """Six monthly rows for each customer. The label is constant within a customer."""
    rng = np.random.default_rng(seed)
    age, income = rng.integers(18, 80, customer_count), rng.lognormal(10, 0.5, customer_count).round()
    churn = (age - 49) / 18 - 2 * (np.log(income) - 10) + rng.normal(size=customer_count) > 0
    customers = pd.DataFrame({"customer": [f"C{index}" for index in range(customer_count)], "age": age})
    X = customers.assign(income=income).loc[customers.index.repeat(6)].reset_index(drop=True)
    return X.assign(month=X.index % 6 + 1, spend=rng.gamma(4, 20, len(X))), pd.Series(np.repeat(churn, 6))


def generate_dependent_cases(seed: int) -> Iterator[tuple[str, bool, Dataset, np.ndarray]]:
    """Yield a label, whether it is a regression, the data and the mask of its new rows."""
    rng = np.random.default_rng(seed)
    X, y = generate_customers(seed)
    yield "400 customers, new customers", False, (X, y), np.arange(len(y)) >= 2400
    for name, group in ("life.csv", "Country"), ("vowel.csv", "V1"):
        X, y = load_table(name)
        groups = rng.permutation(np.array(X[group].unique()))
        yield f"{name}, new {group}", TABLES[name][1], (X, y), X[group].isin(groups[: len(groups) // 5]).to_numpy()
    X, y = load_table("pollution.csv")
    time_columns = ["year", "month", "day", "hour"]
    X = X.drop(columns=time_columns).assign(date=pd.to_datetime(X[time_columns]))
    start = rng.integers(len(y) - 4000)
    rows = slice(start, start + 4000)
    yield "3,200 hours of pollution.csv, next 800", True, (X[rows], y[rows]), np.arange(4000) >= 3200


def fit_and_score(is_regression: bool, data: Dataset, is_new: np.ndarray) -> tuple[dict, str, float]:
    """Return the report, the key of its main score, and that score on the new rows."""
    X, y = data
    model = (rachel.TableRegressor if is_regression else rachel.TableClassifier)().fit(X[~is_new], y[~is_new])
    return model.report_, "r2" if is_regression else "accuracy", model.score(X[is_new], y[is_new])


def measure_dependence(args: argparse.Namespace, seeds: range) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {}
    for seed in seeds:
        for label, *case in generate_dependent_cases(seed):
            report, key, new_score = fit_and_score(*case)
            random_score = (report["random_test"] or report["test"])[key]
            results.setdefault(label, []).append((random_score, report["test"][key], new_score))
    print("\n| Case | Random split | Reported | On new data | Excess |\n" + "|---" * 5 + "|")
    for label, scores in results.items():
        random_score, reported, new_score = np.mean(scores, axis=0)
        print(f"| {label} | {random_score:.3f} | {reported:.3f} | {new_score:.3f} | {reported - new_score:+.3f} |")


def generate_independent_rows(seed: int, row_count: int, is_regression: bool) -> Dataset:
    """Friedman's first function, plus a category and noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((row_count, 6)), columns=list("abcdef"))
    region = rng.integers(12, size=row_count)
    y = 10 * np.sin(np.pi * X.a * X.b) + 20 * (X.c - 0.5) ** 2 + 10 * X.d + 5 * X.e + region % 3
    y += rng.normal(0, 2, row_count)
    return X.assign(region=[f"R{index}" for index in region]), y if is_regression else y > 15


def measure_confidence(args: argparse.Namespace, seeds: range) -> None:
    print("\n| Rows | Score | Intervals that cover the score on 20,000 new rows | Random splits |\n" + "|---" * 4 + "|")
    for row_count in 200, 800, 2500:
        for is_regression in True, False:
            covered, is_random = [], []
            for seed in range(2 * seeds.start, 2 * seeds.stop):
                data = generate_independent_rows(seed, row_count + 20_000, is_regression)
                report, key, new_score = fit_and_score(is_regression, data, np.arange(len(data[1])) >= row_count)
                low, high = report["test"][f"{key}_interval"]
                covered.append(low <= new_score <= high)
                is_random.append(report["split"]["kind"] == "random")
            print(f"| {row_count} | {key} | {sum(covered)} of {len(covered)} | {sum(is_random)} |", flush=True)


def main() -> None:
    sections = {"accuracy": measure_accuracy, "dependence": measure_dependence, "confidence": measure_confidence}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--splits", type=int, default=5, help="the number of seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES), metavar="NAME")
    parser.add_argument("--peer-scores", type=Path, help="a JSON file that keeps CatBoost's scores between runs")
    args = parser.parse_args()
    for name in args.sections or sections:
        sections[name](args, range(args.first_seed, args.first_seed + args.splits))


if __name__ == "__main__":
    main()
