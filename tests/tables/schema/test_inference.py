from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from rachel import RachelError
from rachel.tables.schema.columns import Column
from rachel.tables.schema.inference import apply_schema, infer_schema
from rachel.tables.schema.table import build_table, read_table

# 02:30 in Berlin occurs twice on this day.
INSTANTS = [datetime(2021, 10, 31, hour, 30, tzinfo=UTC) for hour in (0, 1, 2)]
DAYS = [instant.timestamp() / 86400 for instant in INSTANTS]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (pl.Series([timedelta(milliseconds=count) for count in (1, 20, 999)]), "number", [0.001, 0.02, 0.999]),
        (pl.Series(["10", "20", "10"], dtype=pl.Enum(["10", "20"])), "category", ["10", "20", "10"]),
        (pl.Series(["NA", "Europe", None]), "category", ["NA", "Europe", None]),
        (pl.Series([20010101, 20010102, 20010105]), "number", [20010101, 20010102, 20010105]),
        (pl.Series(INSTANTS).dt.convert_time_zone("Europe/Berlin"), "date", DAYS),
        (pl.Series(["2021-10-31T02:30+02:00", "2021-10-31T02:30+01:00", "2021-10-30 23:00-0330"]), "date", DAYS),
        (pl.Series([1.5, float("inf"), float("nan")]), "number", [1.5, None, None]),
        (pl.Series([True, False, None]), "category", ["true", "false", None]),
        (pl.Series([" 1,5", "NA", "2"]), "number", [1.5, None, 2]),
    ],
)
def test_frame_and_parquet_keep_dtypes(tmp_path, cells, kind, expected):
    frame = cells.to_frame("x")
    frame.write_parquet(tmp_path / "table.parquet")
    schema = infer_schema(frame)
    assert [column.kind for column in schema] == [kind]
    for values in apply_schema(frame, schema), build_table(frame).values, read_table(tmp_path / "table.parquet").values:
        assert values["x"].to_list() == pytest.approx(expected, abs=1e-9)


def test_column_of_format_3_ignores_utc_offset():
    for cells in ["1970-01-02T12:00+01:00"], pl.Series([datetime(1970, 1, 2, 12)]).dt.replace_time_zone("Europe/Paris"):
        assert apply_schema(pl.DataFrame({"x": cells}), [Column("x", "date")])["x"].to_list() == [1.5]


def test_frame_errors_name_parameters():
    with pytest.raises(RachelError, match=r"Row 0.*day_first=True"):
        infer_schema(pl.DataFrame({"x": ["01/02/2024", "03/04/2024"]}))
    with pytest.raises(RachelError, match=r"Row 1.*missing=\['unknown'\][^-]*$"):
        apply_schema(pl.DataFrame({"x": ["1", "unknown"]}), [Column("x", "number")])
    with pytest.raises(RachelError, match=r"lacks.*'y'"):
        apply_schema(pl.DataFrame({"x": [1]}), [Column("y", "number")])


def test_full_width_characters_equal_ordinary_ones(tmp_path):
    (tmp_path / "data.csv").write_text(
        "ｘ,size,day\n9.5,XL,2024-01-31\n１２．５,ＸＬ,２０２４－０２－０１\n3,10²,2024-02-02\n4,102,2024-02-03\n",
        "utf-8-sig",
    )
    values = read_table(tmp_path / "data.csv", target="x").values
    assert values[:, :3].rows() == [(9.5, "XL", 19753), (12.5, "XL", 19754), (3, "10²", 19755), (4, "102", 19756)]


@pytest.mark.parametrize(
    ("name", "kinds", "expected"),
    [("Order date", {}, 19723.5), ("sold", {"sold": "date"}, 19723.5), ("salary", {}, 45292.5)],
)
def test_spreadsheet_day_numbers_are_dates(tmp_path, name, kinds, expected):
    (tmp_path / "data.csv").write_text(f"{name},y\n45292.5,1\n45300,2\n")  # noon on 2024-01-01
    assert read_table(tmp_path / "data.csv", target="y", kinds=kinds).values[name][0] == expected
