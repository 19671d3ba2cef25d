"""Parsing of numbers with either decimal mark, thousands separators, currency symbols or a percent sign."""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rachel.tables.io.options import WIDTH_VARIANT

_UNIT_SYMBOLS = r"[$€£¥%]"
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}([eE]|$)"


def normalize_width(cells: pl.Series) -> pl.Series:
    """Apply NFKC to cells with a character of another width. In other cells it would change 10² to 102."""
    has_variant = cells.str.contains(WIDTH_VARIANT)
    return cells.str.normalize("NFKC").zip_with(has_variant, cells) if has_variant.any() else cells


def cast_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """The fast path: return null for a number that has more than a sign, a decimal mark and an exponent."""
    if decimal == ",":  # a point is then a thousands separator, and must fail the cast
        cells = cells.str.replace(".", "'", literal=True).str.replace(",", ".", literal=True)
    return mask_non_finite(cells.cast(pl.Float64, strict=False))


def mask_non_finite(values: pl.Series) -> pl.Series:
    return values if math.isfinite(values.sum()) else values.set(~values.is_finite(), None)


def parse_numbers(cells: pl.Series, decimal: str) -> pl.Series:
    """Return Float64, with null where a cell is not a finite number under the mark `decimal`."""
    values = cast_numbers(cells, decimal)
    if values.null_count() > cells.null_count():
        mark, separator = (r"\.", r"[,'’\s]") if decimal == "." else (",", r"[.'’\s]")
        text = normalize_width(cells).str.replace_all(_UNIT_SYMBOLS, "").str.replace_all("−", "-").str.strip_chars()
        text = text.str.replace(r"^\((.*)\)$", "-$1").str.replace(r"^(.*\d)-$", "-$1").str.replace(r"^([-+])\s+", "$1")
        integer = rf"\d+|[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"  # or Indian grouping
        valid = text.str.contains(rf"^[-+]?(?:(?:{integer})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?$")
        canonical = text.str.replace_all(separator, "").str.replace(",", ".", literal=True)
        values = pl.select(pl.when(valid).then(canonical.cast(pl.Float64, strict=False))).to_series()
    return mask_non_finite(values)


def has_unambiguous_point(cells: pl.Series) -> NDArray[np.bool_]:
    """Return a mask of the cells whose point cannot be a thousands separator."""
    return (cells.str.contains(r"\.\d") & ~cells.str.contains(_AMBIGUOUS_NUMBER)).fill_null(False).to_numpy()


def detect_decimal_mark(cells: pl.Series) -> tuple[str | None, bool]:
    """Return the column's decimal mark (None without evidence), and whether the mark changes any value."""
    cells = normalize_width(cells)
    marked = cells.filter(cells.str.contains("[.,]")).unique(maintain_order=True).head(2000)
    if marked.is_empty():
        return None, False
    for mark in ".,":  # fast path: all cells cast under this mark, and at least one is unambiguous
        if not cast_numbers(marked, mark).has_nulls() and not marked.str.contains(_AMBIGUOUS_NUMBER).all():
            return mark, True
    by_point, by_comma = parse_numbers(marked, "."), parse_numbers(marked, ",")
    if (by_point.is_null() != by_comma.is_null()).any():
        return "." if by_point.null_count() <= by_comma.null_count() else ",", True
    if not (by_point != by_comma).any():
        return None, False
    # 1,234 beside 987: a decimal mark would not always have three digits after it and few before.
    unmarked = parse_numbers(cells.filter(~cells.str.contains("[.,]")), ".").abs()
    median = pl.select(pl.min_horizontal(by_point.abs(), by_comma.abs()).median()).item()
    if len(marked) >= 5 and (unmarked >= 100).sum() >= 2 and (unmarked < 1000).all() and median < 50:
        return "." if marked.str.contains(",").any() else ",", True
    return None, True
