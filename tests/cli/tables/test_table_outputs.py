from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rachel.tables.automl import fitted
from rachel.tables.automl import model as table_model

FIT = "fit", "train.csv", "--target", "y", "--model", "linear"


def write_rows(name, rows, header="x,z,y"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def read_output(name="out.csv"):
    return pl.read_csv(name, infer_schema=False)


@pytest.fixture
def rows(run_cli):
    """Rows of y = 2x + z, and the model that is fitted on them."""
    rows = [(x, z, 2 * x + z) for x, z in np.random.default_rng(0).integers(100, size=(60, 2))]
    write_rows("train.csv", rows)
    assert run_cli(*FIT, "--out", "model.rachel").status == 0
    return rows


@pytest.mark.parametrize("leading_count", [0, 450])
def test_predict_aligns_rows_and_keeps_columns(run_cli, rows, monkeypatch, leading_count):
    monkeypatch.setattr(fitted, "_MAX_BATCH_VALUES", 4 + leading_count)
    body = 'a,1,1\n,,\n\n"=b\nc",2,2\nd,1,2,3\nline,x,z\n007,3,3\n,,\n\n'
    Path("new.csv").write_text("Title\n\nline,x,z\n" + "k,5,5\n" * leading_count + body)
    run_cli("predict", "model.rachel", "new.csv", "--out", "out.csv", "--skip-broken", "--keep", "LINE")
    output = read_output()[leading_count:]
    assert output.columns == ["prediction", "lower", "upper", "line", "warning", "line (2)"]
    assert output["prediction"].cast(float).round().to_list() == [3, None, None, 6, None, None, 9, None]
    assert (output["line"].cast(int) - leading_count).to_list() == [4, 5, 6, 7, 9, 10, 11, 12]
    assert output["line (2)"].to_list() == ["a", None, None, "'=b\nc", None, None, "007", None]


def test_predict_aligns_workbook_and_parquet_rows(run_cli, rows):
    frame = pl.DataFrame({"x": [1, None, 2], "z": [1, None, 2]})
    frame.write_parquet("new.parquet")
    run_cli("predict", "model.rachel", "new.parquet", "--out", "out.csv", "--keep", "x")
    assert read_output().select("line", "x").rows() == [("1", "1"), ("2", None), ("3", "2")]
    pytest.importorskip("pandas").DataFrame(frame.to_dict(as_series=False)).to_excel("new.xlsx", index=False)
    run_cli("predict", "model.rachel", "new.xlsx", "--out", "out.csv")
    assert read_output()["prediction"].cast(float).round().to_list() == [3, None, 6]


@pytest.mark.parametrize("command", ["cluster", "pca"])
def test_cluster_and_pca_align_rows(run_cli, rows, command):
    run_cli(command, "train.csv", "--out", "clean.csv")
    write_rows("gaps.csv", [*rows[:5], ("", "", ""), *rows[5:]])
    run_cli(command, "gaps.csv", "--out", "out.csv")
    output, expected = read_output().rows(), read_output("clean.csv").rows()
    assert output[:5] + output[6:] == expected
    assert not any(output[5])


def test_cluster_headline_describes_requested_k(run_cli, rows):
    assert "12 clusters, as requested, with a silhouette of 0." in run_cli("cluster", "train.csv", "-k", 12).out


@pytest.mark.parametrize("labels", [("01", "02", "03"), ("1.0", "2.0", "3.0"), ("NA", "EU", "AS"), ("hid", "hId", "x")])
def test_predictions_have_training_spelling(run_cli, labels):
    offsets = np.random.default_rng(0).uniform(0, 0.3, 90)
    write_rows("train.csv", [(row % 3 + offsets[row], labels[row % 3]) for row in range(90)], "x,y")
    run_cli(*FIT, "--out", "model.rachel")
    run_cli("predict", "model.rachel", "train.csv", "--out", "out.csv")
    assert read_output()["prediction"].to_list() == list(labels) * 30


def test_case_flags_override_the_data(run_cli):
    write_rows("train.csv", [(row % 3 + row / 1000, ("Aa", "AA", "b")[row % 3]) for row in range(60)], "x,y")
    assert len(run_cli(*FIT, "--json", "--ignore-case").json["classes"]) == 2
    assert len(run_cli(*FIT, "--json").json["classes"]) == 3


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (" ".join([*FIT, "--out"]), "other"),
        (" ".join([*FIT, "--report"]), "other.html"),
        ("fit train.csv --update model.rachel --out", "other"),
        ("predict model.rachel train.csv --out", "other.csv"),
        ("cluster train.csv --out", "other.csv"),
        ("pca train.csv --out", "other.csv"),
    ],
)
def test_output_replaces_only_its_own_kind(run_cli, rows, command, name):
    Path(name).write_text("a,b\n1,2\n")
    assert "--force" in run_cli(*command.split(), name).err
    assert Path(name).read_text() == "a,b\n1,2\n"
    assert "ends in" in run_cli(*command.split(), "other.xlsx", "--force").err
    if "--report" not in command:  # plotting is slow
        assert run_cli(*command.split(), name, "--force").status == 0
        assert run_cli(*command.split(), name).status == 0


def test_default_name_is_claimed_after_fitting(run_cli, rows, monkeypatch):
    fit_table = table_model.fit_table

    def fit_while_name_is_taken(*arguments, **options):
        Path("train.rachel").write_text("another run")
        return fit_table(*arguments, **options)

    monkeypatch.setattr(table_model, "fit_table", fit_while_name_is_taken)
    assert run_cli(*FIT, "--json").json["out"] == "train-2.rachel"
    assert Path("train.rachel").read_text() == "another run"


def test_update_keeps_every_earlier_model(run_cli, rows):
    write_rows("cents.csv", [(x, z, 100 * y) for x, z, y in rows])
    versions = {}
    for _ in range(2):
        content = Path("model.rachel").read_bytes()
        result = run_cli("fit", "cents.csv", "--update", "model.rachel", "--json").json
        versions[result["previous"]] = content
        assert result["test"]["r2"] < 0 < len(result["warnings"])
    assert len(set(versions.values())) == 2
    assert {name: Path(name).read_bytes() for name in versions} == versions
