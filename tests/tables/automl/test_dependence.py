import numpy as np
import pandas as pd
import pytest

import rachel


def generate_customers(customer_count=300):
    """Return six shuffled rows for each customer, whose target has a large customer effect."""
    rng = np.random.default_rng(0)
    customers = pd.DataFrame({"ref": [f"C{index}" for index in range(customer_count)]})
    customers["income"] = rng.normal(size=customer_count)
    for name, value_count in ("age", 50), ("tenure", 30), ("plan", 4), ("region", 6):
        customers[name] = rng.integers(value_count, size=customer_count)
    customers["y"] = customers.age / 15 + rng.normal(size=customer_count)
    table = customers.loc[rng.permutation(customers.index.repeat(6))].reset_index(drop=True)
    return table.assign(spend=rng.normal(size=len(table)), y=table.y + 0.1 * rng.normal(size=len(table)))


def generate_readings(row_count=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.normal(size=row_count)})
    table["when"] = pd.date_range("2020-01-01", periods=row_count, freq="D")
    return table.assign(y=table.x + 0.3 * rng.normal(size=row_count).cumsum())


def fit_linear(table, **options):
    return rachel.TableRegressor(model="linear", **options).fit(table, "y")


@pytest.mark.parametrize(
    ("dropped", "options"), [([], {}), ([], {"ignore": ["ref"]}), (["ref"], {}), (["ref", "income"], {})]
)
@pytest.mark.parametrize("customer_count", [120, 300])
def test_repeated_entities_are_detected(dropped, options, customer_count):
    table = generate_customers(customer_count)
    split = fit_linear(table.drop(columns=dropped), **options).report_["split"]
    assert split["kind"] == "group"
    assert table.groupby("ref")[split["group"]].nunique().eq(1).all(axis=None)
    assert table.groupby(split["group"]).ngroups > 0.9 * customer_count


def test_group_score_holds_for_new_groups_and_known_groups_keep_accuracy():
    table = generate_customers(600)
    is_new, is_later = table.ref.str[1:].astype(int) >= 150, table.groupby("ref").cumcount() == 5
    model = rachel.TableRegressor(model="trees").fit(table[~is_new & ~is_later], "y")
    for key, rows in ("test", table[is_new]), ("random_test", table[~is_new & is_later]):
        assert model.report_[key]["r2"] == pytest.approx(model.score(rows, rows.y), abs=0.12)
    assert model.report_["random_test"]["r2"] > 0.85 > 0.6 > model.report_["test"]["r2"]


@pytest.mark.parametrize("form", ["date", "newest first", "shuffled", "calendar columns", "index"])
def test_time_order_is_detected(form):
    table = generate_readings()
    times = table.when
    if form == "calendar columns":
        table = table.drop(columns="when").assign(Year=times.dt.year, Month=times.dt.month, Day=times.dt.day)
    order = {"newest first": table.index[::-1], "shuffled": np.random.default_rng(0).permutation(600)}.get(form)
    if order is not None:
        table, times = table.loc[order], times[order]
    if form == "index":  # the inputs must reveal the time, or a random split is no more optimistic
        table = table.assign(z=np.arange(600) + table.z).set_index("when")
    report = fit_linear(table).report_
    assert report["split"]["kind"] == "time"
    assert sorted(times.index[np.subtract(report["test_rows"], 1)]) == list(range(480, 600))


def test_linear_trend_is_extrapolated():
    table = generate_readings().assign(y=lambda rows: rows.x + np.arange(600) / 20)
    assert fit_linear(table[:500]).score(table[500:], table.y[500:]) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_independent_rows_keep_random_split(seed):
    rng = np.random.default_rng(seed)
    table = generate_readings().assign(
        age=rng.integers(18, 80, 600), city=[f"c{i}" for i in rng.integers(40, size=600)]
    )
    table["y"] = table.x + np.sin(table.age / 9) + table.city.str[1:].astype(int) % 3 + 0.3 * rng.normal(size=600)
    report = fit_linear(table.sort_values("y") if seed else table).report_
    assert (report["split"]["kind"], report["random_test"], report["test"]["rows"]) == ("random", None, 600)


def test_options_override_detection(run_cli):
    generate_readings()[::-1].assign(site=np.arange(600) % 9).to_csv("t.csv", index=False)

    def fit(*options):
        return run_cli("fit", "t.csv", "--target", "y", "--model", "linear", *options, "--json")

    assert fit("--split", "random").json["split"]["kind"] == "random"
    for options in ("--split", "time"), ("--time", "WHEN", "--ignore", "when"):
        assert fit(*options).json["test_rows"] == list(range(1, 121))
    assert fit("--group", "site").json["split"]["group"] == ["site"]
    rows = np.array(fit("--group", "site", "--time", "when").json["test_rows"])
    assert (rows.max() <= 120, len(set(rows % 9))) == (True, 3)
    assert "Did you mean 'site'" in fit("--group", "sit").err
    assert "cannot be combined" in fit("--group", "site", "--split", "random").err
    output = run_cli("fit", "t.csv", "--target", "y", "--model", "linear").out
    assert "later rows (by 'when')" in output
    assert "On random rows" in output
