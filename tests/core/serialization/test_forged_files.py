import json
import tracemalloc
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import rachel
from rachel.core.serialization import model_file
from rachel.errors import ModelFileError

SAMPLES = Path(__file__).with_name("format_1")


def write_forged_file(name, changes, output_directory, samples=SAMPLES):
    """Write a sample file with `changes` (dotted key path: value, or function of the array) and a valid checksum."""
    document, arrays = model_file._read_document((samples / f"{name}.rachel").read_bytes(), name)
    content = json.loads(document)
    for key_path, change in changes.items():
        *path, last = (int(key) if key.isdigit() else key for key in key_path.split("."))
        owner = reduce(getitem, path, content["state"])
        if callable(change):
            arrays[owner[last]["$array"]] = change(arrays[owner[last]["$array"]])
        else:
            owner[last] = change
    document = json.dumps(content)
    safetensors.numpy.save_file(
        arrays, output_directory / name, {"rachel": model_file._compute_checksum(document, arrays) + document}
    )
    return output_directory / name


@pytest.mark.parametrize(
    ("name", "key_path", "change"),
    [
        ("NeuralQ", "history", lambda rows: rows * np.nan),
        ("QLearning", "model.values", lambda values: values * np.nan),
        ("DynaQ", "model.legal", np.zeros_like),
        ("DynaQ", "model.passed_on", lambda values: values * np.nan),
        ("DynaQ", "model.visits", np.zeros_like),
        ("Ridge", "fitted.intercept_", [7, 7]),
        ("LogisticRegression", "fitted.intercept_", "x"),
        ("KMeans", "fitted.n_features_in_", None),
        ("PCA", "fitted.noise_variance_", []),
        ("SGDRegressor", "network.moments.1.3", lambda values: values[:-1]),
        ("MLPClassifier", "network.moments.0.0", None),
        ("MLPRegressor", "network.record.losses", 3),
        ("TableModel", "encoder.features.1.how", "sin"),
        ("TableModel", "encoder.features.1.detail", "b"),
        ("TableModel", "encoder.spread", np.zeros_like),
        ("TableModel", "target.name", 0.5),
    ],
)
def test_invalid_value_is_rejected_on_load(name, key_path, change, tmp_path):
    with pytest.raises(ModelFileError, match="inconsistent"):
        rachel.load(write_forged_file(name, {key_path: change}, tmp_path))


@pytest.mark.parametrize(
    ("key_path", "change"),
    [
        ("bases.1", "pieces"),
        ("bases.1", "other"),
        ("bases", ["terms"]),
        ("encoder.pieces.0", 99),
        ("encoder.piece_ends", lambda ends: ends * np.nan),
    ],
)
def test_invalid_spline_basis_is_rejected(key_path, change, tmp_path):
    with pytest.raises(ModelFileError, match="inconsistent"):
        rachel.load(write_forged_file("TableModel", {key_path: change}, tmp_path, SAMPLES.with_name("format_3")))


def test_empty_q_table_uses_bounded_memory(tmp_path):
    changes = {"spaces.observation": ["Discrete", 1000, 0, "int64"], "spaces.action": ["Discrete", 100_000, 0, "int64"]}
    changes |= {"spaces.slots": None, "model.keys": lambda keys: keys[:0, :1].copy()}
    for name in "values", "visits", "legal":
        changes[f"model.{name}"] = lambda values: np.zeros((0, 100_000), values.dtype)
    path = write_forged_file("QLearning", changes, tmp_path)
    tracemalloc.start()
    try:
        rachel.load(path)
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()
