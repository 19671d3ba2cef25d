"""Reading options, size limits and missing-value markers."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

from rachel.errors import RachelError

MAX_COLUMNS = 5_000
MAX_LINE_LENGTH = 1_000_000  # characters
MAX_CELLS = 50_000_000  # of a table that is read into memory. Streaming has no limit
MAX_TEXT_BYTES = 2_000_000_000  # in those cells
MAX_WORKBOOK_BYTES = 1_000_000_000  # uncompressed
BATCH_CELLS = 200_000
WIDTH_VARIANT = "[\uff01-\uffef]"  # full-width letters and digits, and half-width kana
LINE = "\0line"  # the column that holds each row's line number in the source
Row = tuple[int, list[str]]  # the line on which it starts, and its cells
NO_VALUE = {"", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "<na>"}  # missing-value markers, in lower case
_SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#num!", "#ref!", "#null!"}
# Missing-value markers of number and date columns. The additional ones are valid labels.
NUMERIC_MISSING_MARKERS = NO_VALUE | _SPREADSHEET_ERRORS | {"-", "--", "–", "—", ".", "none", "missing", "nat"}


@dataclass(frozen=True)
class ReadOptions:
    """A field that is None is detected from the data."""

    sheet: str | None = None
    missing: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None  # the line number, or 0 if there is none
    day_first: bool | None = None
    skip_broken: bool = False
    not_missing: tuple[str, ...] = ()  # default missing-value markers that are labels
    case_sensitive: bool | None = None
    source: Literal["frame", "parquet", "text"] = "frame"  # set by TableFile. Workbooks are read as text

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise RachelError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")

    def format_option(self, parameter: str, value: object, flag: str) -> str:
        """Return a setting as messages show it: `parameter=value` for a data frame, and `flag` for a file."""
        return f"{parameter}={value!r}" if self.source == "frame" else flag


def validate_column_count(column_count: int, subject: str = "The table") -> None:
    if column_count > MAX_COLUMNS:
        raise RachelError(f"{subject} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def get_batch_size(column_count: int) -> int:
    """Each column of a batch has a fixed cost, so a wide table's batches hold more cells."""
    return max(BATCH_CELLS // column_count, min(5 * BATCH_CELLS // column_count, 5000))


def normalize_name(name: str) -> str:
    """Remove differences of letter case, whitespace, character width and Unicode normalization form."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC" if re.search(WIDTH_VARIANT, name) else "NFC", name)
    return " ".join(name.split()).lower()


def format_line_numbers(lines: list[int]) -> str:
    count = len(lines)
    shown = ", ".join(map(str, lines[:5])) + (f" and {count - 5:,} more" if count > 5 else "")
    return f"line{'s' if count > 1 else ''} {shown}"
