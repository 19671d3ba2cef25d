import io
import random
import re
import sys
import zipfile

import pandas as pd
import polars as pl
import pytest

import rachel
from rachel.tables.io import parquet, reading
from rachel.tables.io.options import LINE, ReadOptions
from rachel.tables.io.reading import TableFile
from rachel.tables.schema.table import read_table

COLUMNS = {"size": [1.5, 4.0, 2.5, 8.0], "town": ["Ayr", "Bath", "Ayr", "Bath"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def create_workbook(pattern=b"^", replacement=b""):
    """Return an xlsx file, with `pattern` replaced in each archive member."""
    pd.DataFrame(COLUMNS).to_excel(original := io.BytesIO(), index=False)
    with zipfile.ZipFile(original) as parts, zipfile.ZipFile(changed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as out:
        for name in parts.namelist():
            out.writestr(name, re.sub(pattern, replacement, parts.read(name)))
    return changed.getvalue()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (b"<sheet [^>]*>", b"", "no sheets"),
        (b"Ayr", b"a" * 1_000_000, "limit of 1,000,000"),
        (b"</sheetData>", b'<row r="9"><c r="XFD9"><v>1</v></c></row></sheetData>', "limit is 5,000"),
        pytest.param(
            b"</sheetData>",
            b'<row r="1048576"><c r="CP1048576"><v>1</v></c></row></sheetData>',
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux only"),
        ),
    ],
    ids=["no sheets", "long cell", "wide", "far cell"],
)
def test_invalid_workbook_is_rejected(path, pattern, replacement, message):
    path.write_bytes(create_workbook(pattern, replacement))
    with pytest.raises(rachel.RachelError, match=message):
        read_table(path)


def test_corrupted_workbook_is_read_or_rejected(path):
    rng, original = random.Random(0), create_workbook()
    version = original.index(b"PK\x01\x02") + 6  # of the zip format, for which zipfile raises NotImplementedError
    path.write_bytes(original)
    expected, rejected_count = list(zip(*COLUMNS.values(), strict=True)), 0
    assert read_table(path).values.drop(LINE).rows() == expected
    for index in version, *rng.sample(range(len(original)), 5):
        path.write_bytes(original[:index] + b"\xd6" + original[index + 1 :])
        try:
            assert read_table(path).values.drop(LINE).rows() == expected
        except rachel.RachelError:
            rejected_count += 1
    assert rejected_count > 0


def test_line_with_too_many_cells_is_rejected(path):
    path.write_text("a,b" + ",a" * 200_000 + "\n" + "1,2\n" * 9)
    with pytest.raises(rachel.RachelError, match=r"line 1: .* limit is 5,000"):
        read_table(path, target="b")


def test_long_cell_within_limit_is_read(path):
    cell = "1" + " " * 400_000 + "x"
    path.write_text("a,b\n" + f"1,{cell}\n" * 2)
    assert TableFile(path, ReadOptions(separator=",")).read()["b"].to_list() == [cell] * 2


def test_non_ascii_digits_are_not_a_date(path):
    path.write_text(
        "a,day\n" + "".join(f"{number % 3},2021-01-{number:02}\n" for number in range(1, 29)) + "1,١٢/٠١/٢٠٢١\n",
        "utf-8",
    )
    with pytest.raises(rachel.RachelError, match=r"Line 30: .* is not a date"):
        read_table(path)


@pytest.mark.parametrize("name", ["^t.*$", "*", LINE])
def test_column_names_are_not_patterns(path, name):
    pl.DataFrame({name: ["1", "NA", "3", "2"]} | COLUMNS).write_parquet(path)
    assert read_table(path).values.to_series(0).to_list() == [1, None, 3, 2]


@pytest.mark.parametrize(
    ("dtype", "day", "infinity"), [(pl.Date, 1, 2**31 - 1), (pl.Datetime, 86_400 * 10**6, 2**63 - 1)]
)
def test_infinite_parquet_date_is_missing(path, dtype, day, infinity):
    pl.DataFrame({"until": pl.Series([day, infinity, 3 * day, -infinity]).cast(dtype)} | COLUMNS).write_parquet(path)
    assert read_table(path).values["until"].to_list() == [1, None, 3, None]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_long_parquet_text_is_batched_and_limited(path, dtype, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_500)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 20_000)
    pl.DataFrame({"text": pl.Series(["a" * 1000] * 30, dtype=dtype)}).write_parquet(path)
    assert [batch[LINE][-1] for batch in TableFile(path, ReadOptions()).batches] == [10, 20, 30]
    with pytest.raises(rachel.RachelError, match="GB of text"):
        read_table(path)


def test_zero_byte_is_not_utf_16(path):
    path.write_bytes(b"size,town\n" + b"1,Ayr\n" * 9 + b"2,Ba\0th\n")
    with pytest.raises(rachel.RachelError, match="line 11 has a zero byte"):
        read_table(path)


def test_unicode_normalization_forms_are_merged(path):
    path.write_text("cafe\u0301,size\n" + "Ayr,1\nZürich,2\n" * 3 + "Zu\u0308rich,3\n", "utf-8")
    table = read_table(path, target="café")
    assert set(table.values[table.target.name]) == {"Ayr", "Zürich"}
