import numpy as np
import pandas as pd
import pytest
from export.onnx_runner import run_onnx

import rachel


def compare_with_onnx(model, X, directory):
    days = {name: (X[name] - pd.Timestamp(0)) / pd.Timedelta(days=1) for name in X.select_dtypes("datetime")}
    arrays = [cells.to_numpy(object if cells.dtype == "str" else float) for _, cells in X.assign(**days).items()]
    actual = run_onnx(model, directory, *arrays)
    if isinstance(model, rachel.TableRegressor):
        np.testing.assert_allclose(actual[0], model.predict(X), rtol=1e-4, atol=0.01)
    else:
        assert actual[0].tolist() == model.predict(X).tolist()
        np.testing.assert_allclose(actual[1], model.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("model_type", ["linear", "polynomial", "network", "trees"])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_table_model_onnx_includes_preprocessing(model_type, class_count, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"area (m²)": rng.choice([np.nan, *range(20, 90)], 150), "town": rng.choice(["Ayr", "Bath"], 150)})
    X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(3000, size=150) * 3, "h")
    price = X["area (m²)"].fillna(0) ** 2 + 900 * (X.town == "Ayr") + 99 * X.day.dt.day_of_week + 50 * X.day.dt.hour
    if class_count:
        y = pd.qcut(price, class_count, labels=list("abc")[:class_count])
        model = rachel.TableClassifier(model=model_type, metric="f1", split="random").fit(X, y)
    else:
        model = rachel.TableRegressor(model=model_type, split="random").fit(X, price)
    X.loc[0, "area (m²)"], X.loc[1, "town"], X.loc[2, "day"] = 1e6, "Hull", pd.NaT
    compare_with_onnx(model, X.assign(town=X.town.str.upper()), tmp_path)


@pytest.mark.parametrize("options", [{"group": "shop"}, {"group": "shop_number"}, {"time": "week"}])
def test_table_model_onnx_selects_predictor_by_scope(options, tmp_path):
    rng, shops = np.random.default_rng(0), np.arange(200) // 10
    X = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "shop_number": shops, "week": np.arange(200) // 4})
    X["x"] = rng.normal(size=200)
    y = X.x + rng.normal(size=20)[shops] + X.week / 50
    model = rachel.TableRegressor(model="linear", **options).fit(X[:150], y[:150])
    assert model.fitted_.interpolator
    compare_with_onnx(model, X, tmp_path)
