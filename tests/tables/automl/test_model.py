import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import rachel
from rachel.tables.automl.scores import compute_row_losses


@pytest.fixture(scope="module")
def houses():
    """The noise grows with the area. The first 400 rows are for training."""
    rng, count = np.random.default_rng(0), 3400
    table = pd.DataFrame({"area": rng.uniform(30, 200, count), "beds": pd.array(rng.integers(1, 6, count), "Int64")})
    table["town"] = pd.Categorical(rng.choice(["10", "20", "NA"], count))
    table["sold"] = pd.Timestamp("2020-01-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(99, size=count), "D")
    table["delay"] = pd.to_timedelta(rng.integers(1, 999, count), "ms")
    table["price"] = 1000 * table.area * rng.normal(1, 0.1, count) + 30_000 * (table.town == "NA")
    table["price"] += 40_000 * table.delay.dt.total_seconds() + 5000 * (6 - table.beds.astype(int))
    table.loc[::17, "beds"] = pd.NA
    return table


@pytest.fixture(scope="module")
def regressor(houses):
    return rachel.TableRegressor().fit(houses[:400].drop(columns="price"), houses.price[:400])


def test_dtypes_are_trusted(regressor):
    kinds = {"area": "number", "beds": "number", "town": "category", "sold": "date", "delay": "number"}
    assert regressor.report_["columns"] == kinds
    assert list(regressor.report_["importance"])[:3] == ["area", "town", "delay"]


def test_reported_interval_covers_new_score(regressor, houses):
    low, high = regressor.report_["test"]["r2_interval"]
    assert high - 0.05 < low < regressor.score(houses[400:], houses.price[400:]) < high


@pytest.mark.parametrize("coverage", [0.7, 0.9])
def test_prediction_intervals_cover_new_rows(regressor, houses, coverage):
    lower, upper = regressor.predict_interval(houses[400:], coverage).T
    assert houses.price[400:].between(lower, upper).mean() == pytest.approx(coverage, abs=0.2 * (1.1 - coverage))
    widths, area = upper - lower, houses.area[400:]
    assert widths[area > 170].mean() > 1.3 * widths[area < 60].mean()


def test_polars_and_pandas_agree_after_save_and_pickle(regressor, houses, tmp_path):
    rows = houses[:20]
    frame = pl.DataFrame(
        {name: [None if pd.isna(cell) else cell for cell in rows[name]] for name in rows.columns[::-1]}
    )
    regressor.save(tmp_path / "model")
    for model in rachel.load(tmp_path / "model"), pickle.loads(pickle.dumps(regressor)), copy.deepcopy(regressor):
        assert type(model) is rachel.TableRegressor
        assert model.report_["test"] == regressor.report_["test"]
        np.testing.assert_allclose(model.predict_interval(frame), regressor.predict_interval(rows))


@pytest.mark.parametrize("kind", ["linear", "polynomial", "network", "trees"])
def test_extreme_inputs_give_bounded_predictions_and_warnings(houses, kind):
    model = rachel.TableRegressor(model=kind).fit(houses[:100], "price")
    rows = houses[1:6].astype({"town": str}).reset_index(drop=True)
    rows.loc[0, "beds"], rows.loc[1, "area"], rows.loc[2, "area"] = 50, 1e300, -1e9
    rows.loc[3, ["area", "town"]] = np.nan, "30"
    assert (model.predict(rows) > 0).all()
    assert (model.predict(rows) < 1.25 * houses.price.max()).all()
    expected = ["beds: out of range", "area: out of range", "area: out of range", "area: missing; town: unseen", ""]
    assert model.get_warnings(rows) == expected


@pytest.mark.parametrize("labels", [["a", "A", " NA"], [3, 1, 2], [0.5, 1.0], [True, False], [2**60, 2**60 + 1]])
def test_classes_keep_values_and_type(labels):
    X = np.arange(60.0)[:, None] % len(labels) + np.random.default_rng(0).normal(0, 0.01, (60, 1))
    y = pd.Series(labels * (60 // len(labels)))
    model = pickle.loads(pickle.dumps(rachel.TableClassifier(model="linear").fit(X, y)))
    assert model.classes_.tolist() == sorted(labels)
    assert [(type(label), label) for label in model.predict(X).tolist()] == [(type(label), label) for label in y]
    assert (model.classes_[model.predict_proba(X).argmax(axis=1)] == y).all()


def test_scikit_learn_tools_accept_estimator(houses):
    model = clone(rachel.TableRegressor(model="linear", ignore=["sold"]))
    assert cross_val_score(model, houses[:200].drop(columns="price"), houses.price[:200], cv=2).min() > 0.8
    assert repr(pickle.loads(pickle.dumps(model))) == "TableRegressor(ignore=['sold'], model='linear')"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "twn"}, "group='twn' names no column"),
        ({"time": "town"}, "must hold dates or numbers"),
        ({"metric": "auc"}, "regression metric"),
        ({"degree": 2, "model": "network"}, "degree"),
        ({"model": "trees", "model_params": {"num_leaves": 1}}, "num_leaves"),
        ({"kinds": {"town": "date"}}, "kinds"),
    ],
)
def test_errors_name_parameters(houses, options, message):
    with pytest.raises(rachel.RachelError, match=message) as error:
        rachel.TableRegressor(**options).fit(houses[:60], "price")
    assert "--" not in str(error.value)


def generate_imbalanced(row_count=4000):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    return table.assign(y=np.where(rng.logistic(size=row_count) + 1.5 * table.a > 4, "rare", "common"))


@pytest.mark.parametrize(("metric", "gain"), [("balanced_accuracy", 0.15), ("f1", 0.05)])
def test_metric_tunes_threshold(metric, gain):
    table = generate_imbalanced(12_000)
    scorer = metrics.make_scorer(metrics.f1_score, pos_label="rare") if metric == "f1" else metrics.get_scorer(metric)
    default, tuned = (rachel.TableClassifier(model="linear", metric=m).fit(table[:4000], "y") for m in (None, metric))
    assert scorer(tuned, table[4000:], table.y[4000:]) > scorer(default, table[4000:], table.y[4000:]) + gain
    is_rare = tuned.predict_proba(table)[:, 1] > tuned.report_["threshold"]
    assert ((tuned.predict(table) == "rare") == is_rare).all()


def test_auc_row_losses_match_scikit_learn():
    rng = np.random.default_rng(0)
    outputs, y = rng.dirichlet(np.ones(3), 200), rng.integers(3, size=200)
    assert 1 - compute_row_losses(outputs, y, "auc").mean() == pytest.approx(
        metrics.roc_auc_score(y, outputs, multi_class="ovr")
    )


def test_evaluate_matches_scikit_learn(run_cli):
    (table := generate_imbalanced(3000)).to_csv("t.csv", index=False)
    run_cli("fit", "t.csv", "--target", "y", "--model", "linear", "--metric", "auc", "--out", "model")
    model, scores = rachel.load("model"), run_cli("evaluate", "model", "--data", "t.csv", "--json").json["test"]
    predicted, probabilities = model.predict(table), model.predict_proba(table)
    expected = {
        "accuracy": metrics.accuracy_score(table.y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(table.y, predicted),
        "auc": metrics.roc_auc_score(table.y, probabilities[:, 1]),
        "log_loss": metrics.log_loss(table.y, probabilities),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    precision, recall, f1, count = (
        each[1] for each in metrics.precision_recall_fscore_support(table.y, predicted, average=None)
    )
    assert scores["classes"]["rare"] == pytest.approx(
        {"precision": precision, "recall": recall, "f1": f1, "rows": count}
    )
    table.replace("rare", "other").to_csv("other.csv", index=False)
    output = run_cli("evaluate", "model", "--data", "other.csv").out
    assert "does not know these classes: 'other'" in output
    assert "say nothing about them: 'rare'" in output


def test_weights_and_mae_change_prediction(run_cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=400), "y": np.tile([0, 0, 0, 10], 100) + rng.normal(0, 0.1, 400)})
    table.assign(w=np.tile([1, 1, 1, 9], 100)).to_csv("t.csv", index=False)
    for options, expected in ("--ignore w", 2.5), ("--weight w", 7.5), ("--ignore w --metric mae", 0):
        assert run_cli("fit", "t.csv", "--target", "y", "--model", "trees", "--out", "model", *options.split())[0] == 0
        assert np.median(rachel.load("model").predict(table)) == pytest.approx(expected, abs=0.6)
    assert "at least 0" in run_cli("fit", "t.csv", "--target", "y", "--weight", "x").err


@pytest.mark.parametrize(("is_ordered", "task"), [(True, "regression"), (False, "classification")])
def test_ratings_are_regression_and_codes_are_classes(run_cli, is_ordered, task):
    rng = np.random.default_rng(0)
    y = rng.choice(5, 300, p=[0.25, 0.1, 0.1, 0.15, 0.4])
    centers = np.outer(y, np.ones(5)) if is_ordered else 3 * np.eye(5)[y]
    pd.DataFrame(centers + rng.normal(size=(300, 5)), columns=list("abcde")).assign(y=y + 1).to_csv(
        "t.csv", index=False
    )
    assert run_cli("fit", "t.csv", "--target", "y", "--model", "linear", "--json").json["task"] == task


def test_predict_writes_intervals_and_warnings(run_cli, regressor, houses):
    regressor.save("model")
    Path("new.csv").write_text("area,beds,town,sold,delay\n100,2,NA,2020-02-01,0.5\n100,20,30,2020-02-01,\n")
    assert run_cli("predict", "model", "new.csv", "--out", "out.csv", "--keep", "town").status == 0
    output = pd.read_csv("out.csv", keep_default_na=False)
    assert output.columns.tolist() == ["prediction", "lower", "upper", "line", "warning", "town"]
    assert output.lower[0] < output.prediction[0] == pytest.approx(170_000, rel=0.05)
    assert output.warning.tolist() == ["", "beds: out of range; town: unseen; delay: missing"]


def test_tree_update_learns_new_range_and_keeps_old(run_cli):
    x = np.random.default_rng(0).uniform(0, 4, 900)
    table = pd.DataFrame({"x": x, "y": np.sin(2 * x) + x})
    table[x < 2].to_csv("first.csv", index=False)
    table[x >= 2].to_csv("more.csv", index=False)
    run_cli("fit", "first.csv", "--target", "y", "--model", "trees", "--out", "model")
    assert rachel.load("model").score(table, table.y) < 0
    assert run_cli("fit", "more.csv", "--update", "model").status == 0
    assert rachel.load("model").score(table, table.y) > 0.9
