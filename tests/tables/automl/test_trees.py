import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest

from rachel.tables.automl.arrays import Dataset
from rachel.tables.automl.trees import BoostedTrees


def generate_data(class_count):
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    return Dataset(X, np.digitize(y, [0, 1][: class_count - 1]) if class_count else 1e9 + y)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_arrays_reproduce_lightgbm(class_count, monkeypatch):
    data, raw_scores, to_string = generate_data(class_count), [], lightgbm.Booster.model_to_string

    def record(booster):
        raw_scores.append(booster.predict(data.features, raw_score=True).reshape(300, -1))
        return to_string(booster)

    monkeypatch.setattr(lightgbm.Booster, "model_to_string", record)
    model = BoostedTrees.create(data, class_count, {"min_data_in_leaf": 3})
    model.boost(data, 30, 0)
    scores = BoostedTrees.from_state(model.to_state()).compute_scores(data.features)
    actual = scores - model.intercepts
    np.testing.assert_allclose(actual[:, -model.trees_per_round :] / model.scale, raw_scores[0], atol=1e-6)
    np.testing.assert_array_equal(model.intercepts + model.scale * model._sum_leaf_values(data.features), scores)
    if not class_count:
        assert np.std(model.compute_scores(data.features)[:, 0] - data.y) < 0.3


@pytest.mark.parametrize(
    ("key", "value"), [("children", 10**6), ("children", 0), ("features", 3), ("roots", 1), ("outputs", 1)]
)
def test_invalid_index_is_refused(key, value):
    model = BoostedTrees.create(data := generate_data(0), 0, {})
    model.boost(data, 3, 0)
    state = model.to_state()
    state[key].flat[0] = value
    with pytest.raises(ValueError, match="invalid node"):
        BoostedTrees.from_state(state)


def test_stored_parameters_cannot_name_files():
    with pytest.raises(ValueError, match="forcedsplits_filename"):
        BoostedTrees.from_state(BoostedTrees.create(generate_data(0), 0, {"forcedsplits_filename": "x"}).to_state())


@pytest.mark.parametrize("name", ["trees", "network"])
def test_predict_command_imports_no_training_library(name, tmp_path):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import rachel.cli; rachel.cli.main()"
    directory = Path(__file__).parent
    arguments = ["predict", directory / f"format_4/{name}.rachel", directory / "release_0_3_0/inputs.csv"]
    command = [sys.executable, "-c", program, *arguments, "--out", tmp_path / "out.csv"]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "polars" in modules
    assert not modules & {"lightgbm", "numba", "scipy", "sklearn", "pandas"}
