"""The description of a column, and the conversion of its cells to Float64 or to labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.options import LINE, NO_VALUE, NUMERIC_MISSING_MARKERS, ReadOptions
from rachel.tables.schema.dates import convert_temporal, parse_date_serials, parse_dates
from rachel.tables.schema.labels import BOOLEAN_VALUES, match_labels, merge_spellings, normalize_spacing
from rachel.tables.schema.numbers import cast_numbers, mask_non_finite, parse_numbers

NUMBER, CATEGORY, DATE, IGNORED = "number", "category", "date", "ignored"


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    decimal: str = "."
    day_first: bool | None = None  # None if no date so far was ambiguous
    remark: str = ""  # shown in the summary, such as the reason for ignoring the column
    labels: tuple[str, ...] = ()  # training spellings of a category, or of a numeric target with few values
    case_sensitive: bool = False
    utc: bool = False  # whether times with a UTC offset are converted to UTC

    def __post_init__(self) -> None:
        """Validate the fields, which may come from an untrusted model file."""
        is_valid = (
            isinstance(self.labels, tuple | list)
            and all(isinstance(text, str) for text in (self.name, self.remark, *self.labels))
            and self.kind in (NUMBER, CATEGORY, DATE, IGNORED)
            and self.decimal in (".", ",")
            and self.day_first in (None, True, False)
            and isinstance(self.case_sensitive, bool)
            and isinstance(self.utc, bool)
        )
        if not is_valid:
            raise ValueError(f"the column {self.name!r} has an invalid field")
        object.__setattr__(self, "labels", tuple(self.labels))

    def format_label(self, label: str | float) -> str:
        """Return a class of this target as the training data spelled it."""
        if isinstance(label, str):
            return label
        values = parse_numbers(pl.Series(self.labels, dtype=pl.String), self.decimal)
        return dict(zip(values, self.labels, strict=True)).get(label, f"{label:.15g}")

    def to_state(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "decimal": self.decimal,
            "day_first": self.day_first,
            "remark": self.remark,
            "labels": list(self.labels),
            "case_sensitive": self.case_sensitive,
            "utc": self.utc,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Formats 1 to 3 lack the last three keys."""
        return cls(
            state["name"],
            state["kind"],
            state["decimal"],
            state["day_first"],
            state["remark"],
            state.get("labels", ()),
            state.get("case_sensitive", False),
            state.get("utc", False),
        )


def normalize_labels(cells: pl.Series) -> pl.Series:
    """Remove differences of letter case, whitespace and Unicode normalization form."""
    return normalize_spacing(cells).str.to_lowercase()


def get_dtype_kind(dtype: pl.DataType) -> str | None:
    """Return the column kind that a dtype implies, or None for String, whose content decides."""
    if dtype == pl.String:
        return None
    if dtype.is_numeric() or dtype == pl.Duration:
        return NUMBER
    if dtype.is_temporal():
        return DATE
    return CATEGORY if dtype in (pl.Boolean, pl.Categorical, pl.Enum, pl.Null) else IGNORED


def mask_missing(cells: pl.Series, markers: set[str], extra_markers: tuple[str, ...] = ()) -> pl.Series:
    """Replace each missing-value marker, in any letter case, with null."""
    is_missing = cells.str.to_lowercase().is_in([*markers, *(marker.strip().lower() for marker in extra_markers)])
    return cells.set(is_missing, None) if is_missing.any() else cells


def format_position(frame: pl.DataFrame, row_index: int, options: ReadOptions) -> str:
    return f"Row {row_index}" if options.source == "frame" else f"Line {frame[LINE][row_index]}"


def parse_columns(frame: pl.DataFrame, columns: Sequence[Column], options: ReadOptions) -> pl.DataFrame:
    """Apply `parse_column` to each column."""
    simple: dict[str, pl.Series] = {}
    for decimal in ".,":
        names = [column.name for column in columns if column.kind == NUMBER and column.decimal == decimal]
        simple |= cast_simple_columns(frame, names, decimal, options)
    return pl.DataFrame(
        {
            column.name: simple[column.name] if column.name in simple else parse_column(frame, column, options)
            for column in columns
        }
    )


def cast_simple_columns(
    frame: pl.DataFrame, names: Sequence[str], decimal: str, options: ReadOptions
) -> dict[str, pl.Series]:
    """The fast path: cast those String columns in which every cell suits `cast_numbers` or is missing.

    They are cast as one series, because each Polars operation has a fixed cost that dominates in a wide table.
    """
    if options.missing or not (columns := [frame[name] for name in names if frame[name].dtype == pl.String]):
        return {}
    cells, row_count = pl.concat(columns).alias("cells"), frame.height
    values, invalid_indices = cast_numbers(cells, decimal).rechunk(), set()
    if values.has_nulls():
        rows = np.flatnonzero(values.is_null().to_numpy())
        is_invalid = mask_missing(cells.filter(values.is_null()), NUMERIC_MISSING_MARKERS).is_not_null().to_numpy()
        invalid_indices = set(np.unique(rows[is_invalid] // row_count).tolist())
    return {
        column.name: values.slice(index * row_count, row_count)
        for index, column in enumerate(columns)
        if index not in invalid_indices
    }


def parse_column(frame: pl.DataFrame, column: Column, options: ReadOptions) -> pl.Series:
    """Return Float64 for a number or date column, and String for a category. Missing values are null."""
    cells = frame[column.name].alias("cells")
    dtype_kind = get_dtype_kind(cells.dtype)
    if dtype_kind == IGNORED:
        raise RachelError(f"The column {column.name!r} has the dtype {cells.dtype}, which is not a {column.kind}.")
    if cells.dtype == pl.Duration:
        cells = cells.dt.total_seconds(fractional=True)
    if column.kind == CATEGORY:
        return _parse_labels(cells.cast(pl.String), column, options)
    if dtype_kind != column.kind:
        values = _parse_text(frame, cells.cast(pl.String), column, options)
    elif column.kind == DATE:
        values = convert_temporal(cells, column.utc)
    else:
        values = mask_non_finite(cells.cast(pl.Float64))
    if options.missing and column.kind == NUMBER:  # the marker -200 also matches -200.0
        markers = pl.Series(options.missing, dtype=pl.String)
        numbers = parse_numbers(markers, ".").fill_null(parse_numbers(markers, ",")).drop_nulls().to_list()
        values = values.set(values.is_in(numbers), None)
    return values


def _parse_labels(cells: pl.Series, column: Column, options: ReadOptions) -> pl.Series:
    """Map each cell to its training spelling. A default missing-value marker that is a label is not missing."""
    if options.missing:
        cells = mask_missing(cells, set(), options.missing)
    is_unknown = ~cells.is_in([*column.labels, *options.not_missing])
    if not is_unknown.any():
        return cells
    unknown = cells.filter(is_unknown)
    spellings = unknown.unique()
    unseen = mask_missing(spellings, NO_VALUE)
    if merges := merge_spellings(unknown, normalize_spacing if column.case_sensitive else normalize_labels):
        unseen = unseen.replace(merges)
    matches = match_labels(spellings, column.labels, column.case_sensitive)
    return cells.replace(spellings, matches.zip_with(matches.is_not_null(), unseen))


def _parse_text(frame: pl.DataFrame, cells: pl.Series, column: Column, options: ReadOptions) -> pl.Series:
    cells = mask_missing(cells, NUMERIC_MISSING_MARKERS, options.missing)
    if column.kind == DATE:
        values = parse_dates(cells, bool(column.day_first), column.utc)
        if options.source == "text" and values.null_count() > cells.null_count():
            values = values.fill_null(parse_date_serials(cells))
    elif (values := parse_numbers(cells, column.decimal)).null_count() > cells.null_count():
        booleans = cells.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None).cast(pl.Float64)
        if booleans.null_count() == cells.null_count():  # a program rewrote a column of 1 and 0
            return booleans
    if values.null_count() == cells.null_count():
        return values
    row_index = (values.is_null() & cells.is_not_null()).arg_true()[0]
    cell = cells[row_index][:80]
    if options.source == "frame":
        remedy = "day_first" if column.kind == DATE else "decimal"
        remedy += ", or when fitting kinds or ignore"
    else:
        remedy = "--day-first or --month-first" if column.kind == DATE else "--decimal"
        remedy += ", or when fitting --kind or --ignore"
    raise RachelError(
        f"{format_position(frame, row_index, options)}: {cell!r} is not a {column.kind}, unlike the rest of the column "
        f"{column.name!r}. If it marks a missing value, add "
        f"{options.format_option('missing', [cell], f'--missing {cell!r}')}. If the column was misread, use {remedy}."
    )
