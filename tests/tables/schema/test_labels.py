import numpy as np
import polars as pl
import pytest

from rachel.tables.io.options import ReadOptions
from rachel.tables.schema.columns import Column
from rachel.tables.schema.inference import apply_schema
from rachel.tables.schema.table import read_table


@pytest.fixture
def read_columns(tmp_path):
    def read(columns, target, **options):
        pl.DataFrame(columns).write_csv(tmp_path / "table.csv")
        return read_table(tmp_path / "table.csv", ReadOptions(**options), target)

    return read


def create_columns(labels, effects, seed=0, row_count=240):
    rng = np.random.default_rng(seed)
    indices, dose = rng.integers(len(labels), size=row_count), rng.normal(size=row_count)
    response = np.take(effects, indices) + 10 * dose + rng.normal(size=row_count)
    return {"y": response, "dose": dose, "label": np.take(labels, indices)}


@pytest.mark.parametrize("target", ["y", "label"])
@pytest.mark.parametrize(
    "labels",
    [["AA", "Aa", "aa", "BB"], ["mW", "MW", "kW"], ["Polish", "polish", "March", "march"], ["1.1", "1.10", "x"]],
)
def test_spellings_with_different_effects_stay_distinct(read_columns, labels, target):
    columns = create_columns(labels, [0, 3, 6, 9])
    assert read_columns(columns, target).values["label"].to_list() == list(columns["label"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", ["y", "label"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["Yes", "yes"], ["No", "NO"]),
        (["Ayr", "AYR"], ["Bath", "bath"]),
        (["A", "a"], ["B", "b"]),
        (["1", "1.0"], ["x"]),
    ],
)
def test_spellings_with_equal_effects_are_merged(read_columns, first, second, target, seed):
    table = read_columns(create_columns(first + second, [0, 0, 9, 9], seed), target)
    assert table.values["label"].n_unique() == 2
    assert "are one label" in table.notes[0]


@pytest.mark.parametrize("shuffle", [False, True])
def test_case_convention_of_a_source_is_merged(read_columns, shuffle):
    frame = pl.DataFrame(create_columns(["Ayr", "Bath"], [0, 9])).with_columns(year=pl.int_range(240) // 120)
    frame = frame.with_columns(
        y=pl.col("y") + 50 * pl.col("year"),
        label=pl.when(year=1).then(pl.col("label").str.to_uppercase()).otherwise("label"),
    )
    frame = frame.sample(fraction=1, shuffle=True, seed=0) if shuffle else frame.drop("year")
    assert read_columns(frame, "label").values["label"].n_unique() == 2


@pytest.mark.parametrize("is_lower", [np.arange(240) % 3 == 0, np.arange(240) > 120])
def test_case_that_follows_row_order_is_merged(read_columns, is_lower):
    columns = create_columns(["NW", "SE"], [0, 9])
    columns["label"] = np.where(is_lower, np.char.lower(columns["label"]), columns["label"])
    assert read_columns(columns | {"hour": is_lower + columns["dose"] / 9}, "y").values["label"].n_unique() == 2


def test_case_option_overrides_the_data(read_columns):
    genotypes = create_columns(["AA", "Aa", "BB"], [0, 5, 9])
    assert "--ignore-case" in read_columns(genotypes, "y").notes[0]
    assert read_columns(genotypes, "y", case_sensitive=False).values["label"].n_unique() == 2
    answers = create_columns(["Yes", "yes", "No"], [0, 0, 9])
    assert read_columns(answers, "y", case_sensitive=True).values["label"].n_unique() == 3


def test_vowel_has_eleven_classes(shared_data):
    assert read_table(shared_data / "tables/vowel.csv", target="Class").values["Class"].n_unique() == 11


@pytest.mark.parametrize(
    ("labels", "options", "is_label"),
    [
        (["NA", "EU", "AS"], {}, True),
        (["NA", "EMEA", "APAC"], {}, True),
        (["Na", "Fe", "Cl", "K"], {}, True),
        (["NA", "male", "female"], {}, False),
        (["NA", "MALE", "FEMALE"], {}, False),
        (["NA", "YES", "NO"], {}, False),
        (["NA", "EU", "AS"], {"missing": ("NA",)}, False),
        (["NA", "Europe", "Asia"], {"not_missing": ("NA",)}, True),
    ],
)
def test_na_is_a_label_only_among_codes(read_columns, labels, options, is_label):
    table = read_columns(create_columns(labels, [0, 3, 6, 9]), "label", **options)
    expected = {labels[0] if is_label else None, *labels[1:]}
    assert set(table.values["label"]) == expected
    assert any("missing" in note for note in table.notes) == (not options)


@pytest.mark.parametrize(
    ("labels", "case_sensitive", "cells", "expected"),
    [
        (("01", "02", "x"), False, ["1", "2.0", "2,0", "X", "3"], ["01", "02", "02", "x", "3"]),
        (("1", "01"), False, ["01", "1", "1.0"], ["01", "1", "1.0"]),
        (("01", "02"), False, [1.0, 2.0, float("nan")], ["01", "02", None]),
        (("True", "False"), True, ["TRUE", "0", "WAHR"], ["True", "False", "True"]),
        (("1", "0"), False, [True, False], ["1", "0"]),
        (("AA", "Aa"), True, ["Aa", "aa"], ["Aa", "aa"]),
        (("NA", "EU"), False, ["NA", "na", "", "?"], ["NA", "NA", None, None]),
        (("=1", "2024-01-05"), False, ["'=1", "2024-01-05T00:00:00"], ["=1", "2024-01-05"]),
        (("12345678901234567",), False, ["12345678901234568"], ["12345678901234568"]),
    ],
)
def test_cells_map_to_training_spelling(labels, case_sensitive, cells, expected):
    column = Column("label", "category", labels=labels, case_sensitive=case_sensitive)
    assert apply_schema(pl.DataFrame({"label": cells}), [column])["label"].to_list() == expected


def test_column_state_round_trip_and_old_state():
    column = Column("a", "category", ",", True, "as asked", ("x", "X"), True, True)
    assert Column.from_state(column.to_state()) == column
    old_state = {"name": "a", "kind": "date", "decimal": ".", "day_first": None, "remark": ""}
    assert Column.from_state(old_state) == Column("a", "date")
    with pytest.raises(ValueError, match="invalid field"):
        Column.from_state(old_state | {"labels": [1]})
