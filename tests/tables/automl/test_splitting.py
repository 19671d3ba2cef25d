import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rachel
from rachel.tables.automl.splitting import RANDOM, find_duplicate_units, split_by_time, split_units


def split_rows(inputs, y, is_classification=True, seed=0):
    return split_units(RANDOM, find_duplicate_units(pl.DataFrame(inputs), y)[0], y if is_classification else None, seed)


def get_row_pairs(split):
    return split.folds if split.is_cross_validated else [*split.folds, (split.development, split.test)]


@pytest.mark.parametrize("accuracy", [0.8, 0.99, 1.0])
@pytest.mark.parametrize("has_region", [False, True])
def test_chance_repeats_are_split_independently(accuracy, has_region):
    rng = np.random.default_rng(0)
    towns = rng.integers(40, size=4000)
    X = pd.DataFrame({"town": [f"town {town}" for town in towns]} | ({"region": towns % 3} if has_region else {}))
    report = rachel.TableClassifier(model="linear").fit(X, (towns % 2) ^ (rng.random(4000) > accuracy)).report_
    assert report["test"]["accuracy"] == pytest.approx(accuracy, abs=0.04)
    assert "split like any others" in report["notes"][-1]


def test_equal_inputs_with_different_classes_stay_together():
    rng = np.random.default_rng(0)
    x = np.r_[np.arange(500), rng.integers(100, size=200)].astype(float)
    for training, held_out in get_row_pairs(split_rows({"x": x}, rng.integers(2, size=700))):
        assert not set(x[training]) & set(x[held_out])


@pytest.mark.parametrize("copy_count", [2, 3, 5, 9])
def test_concatenated_copies_of_names_stay_together(copy_count):
    names = np.tile([f"name {index}" for index in range(80)], copy_count)
    y = np.tile(np.random.default_rng(0).integers(2, size=80), copy_count)
    for training, held_out in get_row_pairs(split_rows({"name": names}, y)):
        assert not set(names[training]) & set(names[held_out])


def test_continuous_target_does_not_group_by_label():
    labels, y = np.tile(list("abcdefghij"), 60), np.tile(np.random.default_rng(0).normal(size=300), 2)
    for training, held_out in get_row_pairs(split_rows({"x": labels}, y, False)):
        assert set(labels[training]) == set(labels)
        assert not set(y[training]) & set(y[held_out])


@pytest.mark.parametrize("seed", range(6))
def test_large_block_of_equal_rows_keeps_test_fraction(seed):
    rng = np.random.default_rng(0)
    x, y = np.r_[np.zeros(3000), rng.normal(size=7000)], np.r_[np.zeros(3000, int), rng.random(7000) < 0.03]
    split = split_rows({"x": x}, y, seed=seed)
    assert len(split.test) == pytest.approx(2000, abs=5)
    assert y[split.test].sum() == pytest.approx(y.sum() / 5, abs=1)


@given(st.integers(15, 2000), st.integers(2, 5), st.integers(2, 40), st.integers(0, 99))
def test_split_partitions_rows_and_keeps_copies_together(row_count, copy_count, value_count, seed):
    rng = np.random.default_rng(seed)
    originals = rng.permutation(np.tile(np.arange(row_count), copy_count))
    x, y = rng.normal(size=(row_count, 2))[originals], rng.integers(value_count, size=row_count)[originals]
    split = split_rows(x, y, value_count < 10, seed)
    parts = [held_out for _, held_out in split.folds] if split.is_cross_validated else [split.development, split.test]
    assert sorted(np.concatenate(parts)) == list(range(len(y)))
    for training, held_out in get_row_pairs(split):
        assert not set(originals[training]) & set(originals[held_out])


@given(st.lists(st.integers(0, 30), min_size=3, max_size=200).filter(lambda times: len(set(times)) > 2))
def test_time_split_holds_out_strictly_later_rows(times):
    ranks = np.unique(times, return_inverse=True)[1]
    for training, held_out in get_row_pairs(split_by_time(ranks)):
        assert ranks[training].max() < ranks[held_out].min()
