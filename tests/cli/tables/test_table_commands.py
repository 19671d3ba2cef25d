import base64
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rachel
from rachel.tables.schema.table import read_table


@pytest.fixture
def houses(run_cli):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": range(300), "area": random.uniform(30, 200, 300).round(1), "town": random.choice(["Ayr", "Bath"], 300)}
    )
    table["sold"] = (pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(100, size=300), "D")).strftime(
        "%d/%m/%Y"
    )
    table["price"] = (1000 * table.area + 20_000 * (table.town == "Bath") + random.normal(0, 2000, 300)).round()
    table.to_csv("houses.csv", index=False)
    return table


def test_fit_reports_schema_and_unscaled_coefficients(run_cli, houses):
    result = run_cli("fit", "houses.csv", "--target", "PRICE", "--json").json
    assert (result["rows"], result["task"], result["model"]["kind"]) == (300, "regression", "linear")
    assert result["columns"] == {"id": "ignored", "area": "number", "town": "category", "sold": "date"}
    assert result["test"]["r2_interval"][0] < result["test"]["r2"] > 0.99 > 0.1 > result["baseline"]["r2"]
    slopes = result["coefficients"]
    assert (slopes["area"], slopes["town = Bath"] - slopes["town = Ayr"]) == pytest.approx((1000, 20_000), rel=0.03)
    assert all(
        words in run_cli("fit", "houses.csv", "--target", 5).out
        for words in ("it is an ID", "day first", "neither overfits")
    )


def test_predict_accepts_reordered_unseen_and_missing(run_cli, houses):
    run_cli("fit", "houses.csv", "--target", "price", "--out", "model")
    Path("new.csv").write_text("Town;SOLD;extra;area\nbath;01/02/2020;x;100,5\nYork;;y;100\n;02/01/2020;z;\n")
    notes = run_cli("predict", "model", "new.csv", "--out", "out.csv", "--json").json["notes"]
    expected = [120_500, 110_000, 1000 * houses.area.median() + 10_000]
    assert pd.read_csv("out.csv").prediction.tolist() == pytest.approx(expected, rel=0.05)
    assert len(notes) == 4


def test_predict_uses_training_column_kind(run_cli):
    Path("codes.csv").write_text(
        "code,y\n" + "".join(f"{code},{y + n / 100}\n" for n in range(30) for code, y in [("7", 1), ("x", 5), ("y", 9)])
    )
    run_cli("fit", "codes.csv", "--target", "y", "--out", "model")
    Path("new.csv").write_text("code\n7\n")
    run_cli("predict", "model", "new.csv", "--out", "out.csv")
    assert pd.read_csv("out.csv").prediction[0] == pytest.approx(1.15, abs=0.1)


def test_fit_warns_of_target_leakage(run_cli, houses):
    houses.assign(area=houses.area.round(-2), tax=np.log(houses.price), dear=houses.price > 1e5).to_csv(
        "leak.csv", index=False
    )
    assert [
        "'tax'" in warning
        for warning in run_cli("fit", "leak.csv", "--target", "price", "--model", "linear", "--json").json["warnings"]
    ] == [True]
    assert "'price' alone" in run_cli("fit", "leak.csv", "--target", "dear", "--model", "linear").out


@pytest.mark.parametrize(
    ("options", "words"),
    [("--degree 5 --param alpha=1e-8", "overfits"), ("--model linear", "underfits"), ("--model polynomial", "neither")],
)
def test_fit_diagnoses_overfitting_and_underfitting(run_cli, options, words):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 5)), columns=list("abcde"))
    table.assign(e=table.a + table.b**2 + table.e / 2).to_csv("bent.csv", index=False)
    assert (
        f"The model {words}"
        in run_cli("fit", "bent.csv", "--target", "e", *options.split(), "--json").json["diagnosis"]
    )


@pytest.mark.parametrize("kind", ["linear", "polynomial", "network", "trees"])
def test_update_learns_new_rows_and_class(run_cli, kind):
    points = np.random.default_rng(0).normal(size=(3000, 2))
    table = pd.DataFrame(points + 6 * np.eye(3)[np.arange(3000) % 3, :2], columns=["x", "y"]).assign(
        kind=["a", "b", "c"] * 1000
    )
    table[table.kind != "c"][:200].to_csv("first.csv", index=False)
    table.to_csv("more.csv", index=False)
    run_cli("fit", "first.csv", "--target", "kind", "--model", kind, "--out", "model")
    result = run_cli("fit", "more.csv", "--update", "model", "--json").json
    assert (result["rows"], result["test"]["accuracy"]) == (3000, pytest.approx(2 / 3, abs=0.01))
    run_cli("predict", "model", "more.csv", "--out", "out.csv")
    predicted = pd.read_csv("out.csv")
    assert (predicted.prediction == table.kind).mean() > 0.97
    assert predicted[["probability_a", "probability_b", "probability_c"]].sum(axis=1).tolist() == pytest.approx(
        [1] * 3000, abs=1e-5
    )


def test_linear_regression_update_is_exact(run_cli, houses):
    houses[:100].to_csv("first.csv", index=False)
    houses[100:].to_csv("rest.csv", index=False)
    run_cli("fit", "first.csv", "--target", "price", "--model", "linear", "--out", "model")
    run_cli("fit", "rest.csv", "--update", "model")
    predictor = rachel.load("model").fitted_.predictor
    matrix = predictor.encoder.transform(read_table("houses.csv", target="price").values)
    actual = predictor.members[0].model.load_estimator()
    expected = rachel.Ridge(actual.alpha).fit(matrix, houses.price)
    np.testing.assert_allclose(actual.predict(matrix), expected.predict(matrix), rtol=1e-8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,y\n", "no rows"),
        (b"x,y\n1,2\n", "only one row"),
        (b"x,y\n1,a\n5,a\n3,a\n", "one class"),
        (b"x,y\n1,2\n5,3\n3,4\n", "at least 5"),
        (b"x,yy\n1,2\n3,4\n", "Did you mean 'yy'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)) * 9, "binary file"),
        (b"PK\x03\x04 and no more", "not a spreadsheet"),
        (b"PAR1 and no more", "Parquet"),
        (b"y," * 6000 + b"y\n" + b"1," * 6000 + b"1\n", "limit is 5,000"),
        (b"y" * 2_000_000, "limit of 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_prints_error(run_cli, content, message):
    Path("data.csv").write_bytes(content)
    status, _, err = run_cli("fit", "data.csv", "--target", "y")
    assert status == 1
    assert message in err


def test_outputs_never_replace_inputs(run_cli, houses):
    before = Path("houses.csv").read_bytes()
    run_cli("fit", "houses.csv", "--target", "price", "--out", "model")
    Path("link.csv").symlink_to("houses.csv")
    for arguments in (
        "fit houses.csv --target price --out",
        "fit houses.csv --target price --report",
        "predict model houses.csv --out",
        "cluster houses.csv --out",
    ):
        assert "already uses that file" in run_cli(*arguments.split(), "link.csv").err
    assert Path("houses.csv").read_bytes() == before

    Path("out.csv").write_text("prediction\n1\n")
    houses.drop(columns="area").to_csv("short.csv", index=False)
    assert "lacks the column 'area'" in run_cli("predict", "model", "short.csv", "--out", "out.csv").err
    assert Path("out.csv").read_text() == "prediction\n1\n"


def test_user_text_is_escaped_in_all_outputs(run_cli):
    names = ["<script>alert(1)</script>", "$x_{\\oops$ [bold]\x1b[2J", "a'; DROP TABLE t; --", "^.*$", "*"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 5)), columns=names)
    table.assign(label=np.where(table[names[0]] + table[names[3]] > 0, "=1+1", "@<b>")).to_csv("odd.csv", index=False)
    status, out, _ = run_cli("fit", "odd.csv", "--target", "label", "--out", "model", "--report", "page.html")
    assert (status, "[bold]" in out, "\x1b" in out) == (0, True, False)
    page = Path("page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>|https?:", page)
    plots = [base64.b64decode(image).decode() for image in re.findall('base64,([^"]+)', page)]
    assert len(plots) == 6
    assert "$x_{\\oops$" in plots[1]
    assert "\x1b" not in plots[1]
    run_cli("predict", "model", "odd.csv", "--out", "out.csv")
    assert set(pd.read_csv("out.csv").prediction) == {"'=1+1", "'@<b>"}


def test_cluster_suggests_k_and_pca_finds_components(run_cli):
    from sklearn.datasets import make_blobs
    from sklearn.metrics import adjusted_rand_score, silhouette_score
    from sklearn.preprocessing import scale

    points, truth = make_blobs(400, centers=[[0, 0], [9, 0], [0, 9], [9, 9]], random_state=0)
    table = pd.DataFrame(points, columns=["x", "y"]).assign(x_in_mm=1000 * points[:, 0])
    table.to_csv("points.csv", index=False)
    result = run_cli("cluster", "points.csv", "--out", "clusters.csv", "--report", "clusters.html", "--json").json
    assert (result["k"], adjusted_rand_score(truth, pd.read_csv("clusters.csv").cluster)) == (4, 1)
    assert result["silhouettes"]["4"] == pytest.approx(silhouette_score(scale(table), truth))
    result = run_cli("pca", "points.csv", "--out", "scores.csv", "--report", "pca.html", "--json").json
    assert result["explained_variance_ratio"] == pytest.approx([2 / 3, 1 / 3, 0], abs=0.01)
    assert pd.read_csv("scores.csv").shape == (400, result["components"]) == (400, 2)


@pytest.mark.parametrize(
    ("name", "target", "rows", "score"),
    [
        ("tables/winequality-red.csv", "quality", 1599, 0.25),
        ("tables/penguins.csv", "species", 344, 0.95),
        ("tables/titanic.csv", "Survived", 891, 0.75),
        ("tables/abalone.csv", 9, 4177, 0.5),
        ("tables/SeoulBikeData.csv", "Rented Bike Count", 8760, 0.3),
        ("tables/ENB2012_data.xlsx", "Y1", 768, 0.98),
        ("tables/letter-recognition.data", 1, 20_000, 0.7),
        ("tables/housing.csv", "median_house_value", 20_640, 0.6),
        ("nist/Longley.dat", 1, 16, 0.9),
        ("nist/Norris.dat", "y", 36, 0.99),
    ],
)
@pytest.mark.slow
def test_public_tables_fit_with_defaults(run_cli, shared_data, name, target, rows, score):
    options = ["--ignore", "Y2"] if target == "Y1" else []
    options += ["--model", "linear"] if rows > 5000 else []  # benchmarks/tables.py measures the full search
    result = run_cli("fit", shared_data / name, "--target", target, *options, "--json").json
    assert result["split"]["kind"] == ("time" if "Bike" in name else "random")
    assert result["rows"] == rows
    assert result["test"].get("r2", result["test"].get("accuracy")) > score
    assert run_cli("predict", result["out"], shared_data / name, "--out", "out.csv", "--json").json["rows"] == rows
