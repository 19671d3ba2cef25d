import csv
import io
import random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rachel.errors import RachelError
from rachel.tables.io import reading, text
from rachel.tables.io.options import LINE, ReadOptions
from rachel.tables.io.regular_csv import parse_regular_csv_chunk
from rachel.tables.schema.numbers import parse_numbers

CELLS = ["", "a", " 1.5 ", "é", '""', '"a,b;c"', '"say ""no"""', '" x "', "#", "x^", "\\"]
IRREGULAR_CELLS = ['"', 'a"b', ' "a,b"', '"a" ', '"a\nb"', ",", ";", "\r", "\n", "\r\n", "\t", "\ufeff", "\x85", "\x1c"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(",;\t|"), st.integers(2, 4), st.sampled_from([0, 0.1, 0.4]))
def test_fast_path_matches_csv_reader(seed, separator, column_count, irregular_fraction):
    rng = random.Random(seed)
    rows = [
        [rng.choice(IRREGULAR_CELLS if rng.random() < irregular_fraction else CELLS) for _ in range(column_count)]
        for _ in range(3)
    ]
    content = "".join(separator.join(row) + rng.choice(["\n", "\r\n"]) for row in rows)
    frame = parse_regular_csv_chunk(content, separator, column_count, 7)
    assert frame is not None or irregular_fraction
    if frame is not None:
        read = csv.reader(io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True)
        assert frame.rows() == [(*pl.Series(row).str.strip_chars(), line) for line, row in enumerate(read, 7)]


@pytest.mark.parametrize("content", ["1,2\n3\n", "1\n2,3,\n", "1\n2,3,4\n", "1,2\n\n", '"1,2"\n', "1,2,\n"])
def test_fast_path_rejects_irregular_rows(content):
    assert parse_regular_csv_chunk(content, ",", 2, 1) is None


def read_or_get_error(path, options):
    try:
        file = reading.TableFile(path, options)
        return file.read().rows(), file.notes
    except RachelError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(24))
def test_chunked_and_line_by_line_reading_agree(seed, tmp_path, monkeypatch):
    rng, path = random.Random(seed), tmp_path / "t.csv"
    lines = ["name,x,y", *(f'"n, {index}",{index},{index % 7}' for index in range(900))]
    irregular_lines = [
        "",
        ",,",
        "Second part\nName,X,Y",
        "name,x,y",
        '"two\nlines",1,2',
        "short,1",
        "a,1,2,",
        'a,"1,2',
        "\0",
    ]
    inserted = [rng.choice(irregular_lines) for _ in range(rng.randrange(4))]
    if "\0" in inserted:  # of two errors, the chunk size determines which is raised
        inserted = ["\0"]
    for line in inserted:
        lines.insert(rng.randrange(450, len(lines)), line)
    lines += rng.choice([[], [""], ["Total,1,2", ""], ["Source: the office,,", ""]])
    path.write_bytes(rng.choice(["\n", "\r\n", "\r"]).join(lines).encode())
    options = ReadOptions(skip_broken=rng.random() < 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(text, "parse_regular_csv_chunk", lambda *_: None)
        expected = read_or_get_error(path, options)
    monkeypatch.setattr(text, "_CHUNK_SIZE", rng.randrange(64, 700))
    assert read_or_get_error(path, options) == expected
    if not {"short,1", 'a,"1,2', "\0"} & set(inserted):
        rows = [row[:3] for row in expected[0] if row[0].startswith("n, ")]
        assert rows == [(f"n, {index}", str(index), str(index % 7)) for index in range(900)]


def test_batches_have_equal_size_and_source_lines(tmp_path):
    rows = [f"{index},{index}\n" for index in range(250_000)]
    (tmp_path / "t.csv").write_text("".join(["x,y\n", *rows[:120_000], "\nx,y\n", *rows[120_000:]]))
    batches = list(reading.TableFile(tmp_path / "t.csv", ReadOptions()).batches)
    assert [batch.height for batch in batches] == [100_000, 100_000, 50_000]
    frame = pl.concat(batches)
    assert frame["x"].cast(int).to_list() == list(range(250_000))
    assert frame[LINE].to_list() == [*range(2, 120_002), *range(120_004, 250_004)]


@pytest.mark.parametrize(
    ("cell", "value"), [("1,5", 1.5), ("1.234", 1234), ("1.5", None), ("1,2,3", None), ("inf", None)]
)
def test_point_is_not_decimal_mark_with_decimal_comma(cell, value):
    assert parse_numbers(pl.Series([cell]), ",").to_list() == [value]
