import csv
import datetime
import io
import random
from contextlib import suppress

import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rachel
from rachel.tables.io.options import LINE, ReadOptions
from rachel.tables.schema.dates import parse_dates
from rachel.tables.schema.numbers import parse_numbers
from rachel.tables.schema.table import read_table

NAMES = ["size (m²)", "town", "day", "count", "price"]
TOWNS = ["Zürich", "Saint-Étienne", "Bath, Somerset", 'The "Old" Town', "Ayr; Scotland"]
EPOCH = datetime.date(1970, 1, 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table"


def create_rows(seed):
    rng = random.Random(seed)
    return [
        [
            rng.choice([None, *[rng.randrange(-999, 99_999) / 100] * 5]),
            TOWNS[row % 5],
            EPOCH + datetime.timedelta(18_000 + 9 * row),
            rng.randrange(3_000_000),
            rng.randrange(1, 10**7) / 10 + 0.25,
        ]
        for row in range(rng.randrange(12, 60))
    ]


def to_parsed_rows(rows):
    return [(size, town, float((day - EPOCH).days), count, price) for size, town, day, count, price in rows]


DIALECTS = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t|"),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "marks": st.sampled_from([(".", ""), (",", ""), (".", ","), (",", "."), (",", "\xa0"), (".", "'")]),
        "dates": st.sampled_from(
            ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%Y-%m-%dT00:00:00"]
        ),
        "missing": st.sampled_from(["", "NA", "?", "n/a"]),
        "ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "extras": st.sets(
            st.sampled_from(
                [
                    "title",
                    "padded title",
                    "repeat",
                    "blank rows",
                    "blank columns",
                    "padding",
                    "quotes",
                    "no header",
                    "upper",
                ]
            )
        ),
    }
)


def encode_table(rows, separator, encoding, marks, dates, missing, ending, extras):
    def format_cell(value):
        if isinstance(value, int | float):
            return f"{value:,}".translate({ord("."): marks[0], ord(","): marks[1]})
        return missing if value is None else value if isinstance(value, str) else value.strftime(dates)

    header = [] if "no header" in extras else [[name.upper() if "upper" in extras else name for name in NAMES]]
    title = [["House sales of 2019"] + [""] * 4 * ("padded title" in extras)] * bool(extras & {"title", "padded title"})
    body = [[format_cell(value) for value in row] for row in rows]
    if "repeat" in extras and header:
        body[7:7] = title + header
    if "blank rows" in extras:
        body[3:3], title = [[], [""] * 5], [[], *title, []]
    lines = title + header + body
    if "padding" in extras:
        lines = [[f" {text}  " for text in line] for line in lines]
    if "blank columns" in extras:
        lines = [["", *line[:2], "", *line[2:], ""] if len(line) == 5 else line for line in lines]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=int("quotes" in extras)).writerows(lines)
    return text.getvalue().encode(encoding)


@settings(max_examples=120)
@given(st.integers(0, 999), DIALECTS)
def test_dialects_match_clean_table(path, seed, dialect):
    rows = create_rows(seed)
    path.write_bytes(encode_table(rows, **dialect))
    table = read_table(path, target="5" if "no header" in dialect["extras"] or seed % 2 else "Price")
    assert [column.kind for column in table.columns] == ["number", "category", "date", "number"]
    assert table.values.drop(LINE).rows() == to_parsed_rows(rows)
    if "no header" not in dialect["extras"]:
        assert [name.lower() for name in table.names] == NAMES
        assert ("repeat" in dialect["extras"]) == any("repeats the header" in note for note in table.notes)


@pytest.mark.parametrize("form", ["xlsx", "parquet", "spaces"])
def test_workbook_parquet_and_whitespace_files(tmp_path, form):
    rows, path = create_rows(0), tmp_path / f"table.{form}"
    frame = pd.DataFrame(rows, columns=NAMES)
    if form == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="About", header=False, index=False)
            frame.to_excel(book, sheet_name="Sales", index=False, startrow=2, startcol=1)
        assert read_table(path, ReadOptions(sheet="sales")).values[LINE][0] == 4
    elif form == "parquet":
        pl.DataFrame(rows, NAMES, orient="row").write_parquet(path)
    else:
        path.write_text(
            frame.to_csv(index=False, sep="\t", na_rep="NA", quoting=csv.QUOTE_NONNUMERIC).replace("\t", "   ")
        )
    assert read_table(path, target="price").values.drop(LINE).rows() == to_parsed_rows(rows)


def read_text(path, text, **options):
    path.write_text(text)
    return read_table(path, ReadOptions(**options))


FILLER_ROWS = "".join(f"{row % 7},{row * row}\n" for row in range(40))


@pytest.mark.parametrize(
    ("text", "message", "remedy", "first"),
    [
        ("a;b\n1.234;x\n2.345;y\n", r"Line 2.*'1\.234'.*--decimal", {"decimal": ","}, 1234),
        ("a,b\n01/02/1970,1\n03/04/1970,2\n", "Line 2.*--day-first", {"day_first": True}, 31),
        (f"a,b\n{FILLER_ROWS}1,2,3\n{FILLER_ROWS}", "line 42.*3 values.*--skip-broken", {"skip_broken": True}, 0),
        (f"a,b\n7\n{FILLER_ROWS}", "line 2.*--skip-broken", {"skip_broken": True}, 0),
        (f"a,b\nunknown,5\n{FILLER_ROWS}", "Line 2.*--missing 'unknown'", {"missing": ("unknown",)}, None),
        (f"a,b\n{FILLER_ROWS}inf,5\n", "Line 42.*'inf' is not a number", {"missing": ("inf",)}, 0),
    ],
    ids=lambda value: "",
)
def test_error_names_line_and_remedy(path, text, message, remedy, first):
    with pytest.raises(rachel.RachelError, match=message):
        read_text(path, text)
    assert read_text(path, text, **remedy).values["a"][0] == first


@pytest.mark.parametrize(
    "rest",
    [FILLER_ROWS, f'{FILLER_ROWS}4,5"\n{FILLER_ROWS}', '4,5\n6,7"\n'],
    ids=["open", "closed far down", "closed soon"],
)
def test_unmatched_quote_is_rejected(path, rest):
    with pytest.raises(rachel.RachelError, match=r"line 42.*quotation"):
        read_text(path, f'a,b\n{FILLER_ROWS}1,"2\n{rest}')
    assert (
        read_text(path, f'a,b\n{FILLER_ROWS}1,"three\nshort\nlines"\n', missing=("three\nshort\nlines",)).values.height
        == 41
    )


def test_missing_marker_matches_numerically(path):
    assert read_text(path, "a;b\n-200,0;1\n1,5;-200\n2;3\n", missing=("-200",)).values.drop(LINE).rows() == [
        (None, 1),
        (1.5, None),
        (2, 3),
    ]


def test_case_variants_merge_except_in_alphabet(path):
    rows = zip(["Yes", " yes", "YES ", "Yes", "no", "no"] * 4, "aAbBcCdDeEfF" * 2, strict=True)
    values = read_text(path, "a,b\n" + "".join(f"{a},{b}\n" for a, b in rows)).values
    assert (set(values["a"]), values["b"].n_unique()) == ({"Yes", "no"}, 12)


def test_late_non_ascii_character(path):
    path.write_bytes(("a,b\n" + "x,1\ny,2\n" * 40_000 + "café crème,3\n").encode("cp1252"))
    assert read_table(path).values["a"][-1] == "café crème"


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("$1,234.50", ".", 1234.5),
        ("1.234,5 €", ",", 1234.5),
        ("(12)", ".", -12),
        ("−3", ".", -3),
        ("12%", ".", 12),
        ("1,5E-3", ",", 0.0015),
        ("12,34,567", ".", 1234567),
        ("1,23", ".", None),
        ("0,123", ".", None),
    ],
)
def test_parse_number_formats(text, decimal, value):
    assert parse_numbers(pl.Series([text]), decimal)[0] == value


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("Sunday, 1 February 1970", 31),
        ("Feb 1st 1970 6:00 pm", 31.75),
        ("1-Feb-70", 31),
        ("31/12/69", -1),
        ("1970-02", 31),
        ("Feb 1970", 31),
        ("1970/2/1 12:00:00.000Z", 31.5),
        ("12:00 AM", 0),
        ("31/02/1970", None),
        ("1.2.3", None),
    ],
)
def test_parse_date_formats(text, days):
    assert parse_dates(pl.Series([text]), True)[0] == days


def test_corrupted_text_is_read_or_rejected(path):
    read_count = 0
    for seed in range(200):
        rng = random.Random(seed)
        rows = create_rows(seed)[: rng.choice([2, 5, 40])]
        content = bytearray(
            encode_table(rows, rng.choice(",;\t "), "utf-8", (".", ""), "%d/%m/%Y", "", "\n", {"title"})
        )
        for _ in range(rng.choice([1, 5, 60])):
            index = rng.randrange(len(content) + 1)
            replacement = rng.choice([b"", b"\n", b'"', b",", b";", b" ", b"\xff", b"\0", b"9" * 400])
            content[index : index + rng.choice([0, 1, 30])] = replacement
        path.write_bytes(content)
        with suppress(rachel.RachelError):
            table = read_table(path, target=rng.choice(["1", "price", None]))
            assert 0 < table.values.height <= content.count(b"\n") + 1
            read_count += 1
    assert 20 < read_count < 180


@pytest.mark.parametrize("row_count", [30, 1500])
@pytest.mark.parametrize(
    ("encoding", "name", "labels"),
    [
        ("cp949", "도시", "서울 부산 대구 인천"),
        ("cp1253", "πόλη", "Αθήνα Θεσσαλονίκη Πάτρα Ηράκλειο"),
        ("cp1250", "miejscowość", "Łódź Kraków Gdańsk Świnoujście"),
        ("cp1252", "Größe", "München Köln Düsseldorf Gießen"),
        ("cp1251", "город", "Москва Казань Самара Пермь"),
        ("cp932", "都市", "東京 大阪 名古屋 さいたま"),
        ("gb18030", "城市", "北京 上海 广州 深圳"),
        ("utf-16", "city", "Ayr 上海 Łódź Bath"),
        ("utf-16-le", "city", "Ayr Bath York Łódź"),
    ],
)
def test_encoding_is_detected_and_reported(path, encoding, name, labels, row_count):
    cells = [labels.split()[row % 4] for row in range(row_count)]
    path.write_bytes("".join(f"{cell},{row}.5\n" for row, cell in enumerate([name, *cells])).encode(encoding))
    table = read_table(path, ReadOptions(header=1))
    assert table.values[name].to_list() == cells
    assert "decoded as" in table.notes[0]


def test_encoding_option_overrides_detection(path):
    path.write_bytes("a,b\né,1\nx,2\n".encode())
    assert read_table(path, ReadOptions(encoding="cp1252")).values["a"][0] == "Ã©"


def test_seoul_header_is_decoded(shared_data):
    assert "Temperature(°C)" in read_table(shared_data / "tables/SeoulBikeData.csv").names


def test_space_aligned_table_with_tab_before_quoted_column(path):
    names = ["ford torino", "plymouth 'cuda 340", "amc"] * 10
    path.write_text(
        "".join(f'{row}.5   {row % 4}   {9 * row:<4}  70  {row % 3}\t"{name}"\n' for row, name in enumerate(names))
    )
    table = read_table(path, target="1")
    assert table.values["column 6"].to_list() == names
    assert table.values["column 2"].to_list() == [row % 4 for row in range(30)]


@pytest.mark.parametrize("label", ["Gemi 👨‍🔬 ✅", "✅✅✅✅", "→★←", "½ ㎡ ℃"])
def test_utf_8_symbols(path, label):
    path.write_text("kind,y\n" + "".join(f"{label if row % 2 else 'plain'},{row}.5\n" for row in range(20)), "utf-8")
    assert set(read_table(path, target="y").values["kind"]) == {label, "plain"}


@pytest.mark.parametrize(("labels", "row_count"), [(["Ayr", "Bath"] * 10, 20), (["Male", "Female", "Total"] * 7, 22)])
def test_totals_row_is_skipped_unless_label(path, labels, row_count):
    path.write_text("kind,y\n" + "".join(f"{label},{row}.5\n" for row, label in enumerate([*labels, "TOTAL"])))
    table = read_table(path, target="y")
    assert table.values.height == row_count
    assert any("a row of totals" in note for note in table.notes) == (row_count == 20)


@pytest.mark.parametrize("separator", ",\t")
def test_double_space_within_values_is_not_a_separator(path, separator):
    path.write_text("".join(f"{row}.5{separator}2020-01-05  10:{row:02}\n" for row in range(30)))
    assert [column.kind for column in read_table(path).columns] == ["number", "date"]
