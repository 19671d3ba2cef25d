"""The files in release_0_3_0 were saved by that release. predictions.json holds its output for inputs.csv."""

import copy
import json
import pickle
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rachel
from rachel.core.serialization import model_file

DIRECTORY = Path(__file__).with_name("release_0_3_0")
FORMAT_4_DIRECTORY = DIRECTORY.with_name("format_4")
PREDICTIONS = json.loads((DIRECTORY / "predictions.json").read_text())


@pytest.mark.parametrize("name", PREDICTIONS)
def test_release_file_keeps_predictions_after_resave_and_pickle(name, run_cli):
    pickle.loads(pickle.dumps(rachel.load(DIRECTORY / f"{name}.rachel"))).save("resaved.rachel")
    for path in DIRECTORY / f"{name}.rachel", "resaved.rachel":
        assert run_cli("predict", path, DIRECTORY / "inputs.csv", "--out", "out.csv").status == 0
        expected = pd.DataFrame(PREDICTIONS[name])
        actual = pd.read_csv("out.csv").dropna(subset="prediction", ignore_index=True)  # 0.3.0 dropped the blank row
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=1e-5, atol=2e-6)


def test_release_file_loads_as_estimator():
    model, inputs = rachel.load(DIRECTORY / "regression_blend.rachel"), pd.read_csv(DIRECTORY / "inputs.csv")
    expected = PREDICTIONS["regression_blend"]["prediction"]
    assert model.predict(inputs.dropna(how="all")).tolist() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(rachel.RachelError, match="Fit it again"):
        model.predict_interval(inputs)


def test_pickle_refers_to_no_internal_module():
    assert b"rachel.tables" not in pickle.dumps(rachel.load(DIRECTORY / "regression_blend.rachel"))


def compute_outputs(model):
    inputs = pd.read_csv(DIRECTORY / "inputs.csv")
    model.get_warnings(inputs), model.predict(inputs)
    return model.predict_interval(inputs) if isinstance(model, rachel.TableRegressor) else model.predict_proba(inputs)


@pytest.mark.parametrize("name", ["trees", "network"])
def test_format_4_file_keeps_outputs(name):
    expected = json.loads((FORMAT_4_DIRECTORY / "outputs.json").read_text())[name]
    np.testing.assert_allclose(compute_outputs(rachel.load(FORMAT_4_DIRECTORY / f"{name}.rachel")), expected, atol=1e-5)


def iter_paths(value, path=()):
    """Yield the path of each value in nested dicts and lists, up to the first two items of a list."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, child in children:
        if key not in ("report", "options"):
            yield (*path, key)
            yield from iter_paths(child, (*path, key))


@pytest.mark.parametrize("replacement", [None, "x", -1.0, []])
def test_invalid_state_is_rejected_or_usable(replacement):
    model, rejected_count = rachel.load(FORMAT_4_DIRECTORY / "trees.rachel"), 0
    for *path, key in iter_paths(model._to_state()):
        reduce(getitem, path, state := copy.deepcopy(model._to_state()))[key] = replacement
        try:
            restored = model._from_state(state)
        except model_file._STATE_ERRORS:
            rejected_count += 1
            continue
        with suppress(rachel.RachelError):
            assert compute_outputs(restored).shape == (14, 2)
    assert rejected_count > 100
