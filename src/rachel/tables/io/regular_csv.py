"""The fast path for text: Polars parses a chunk of regular lines several times as fast as `csv.reader`."""

import re

import numpy as np
import polars as pl

from rachel.tables.io.options import LINE, MAX_LINE_LENGTH


def parse_regular_csv_chunk(text: str, separator: str, column_count: int, first_line: int) -> pl.DataFrame | None:
    """Return String columns named 0, 1, 2..., or None unless each line is one row of `column_count` cells."""
    text = text.replace("\r\n", "\n") if "\r" in text else text
    if separator not in ",;\t|" or column_count < 2 or not text.endswith("\n"):
        return None
    if any(character in text for character in "\r\0\ufeff") or not _has_regular_quotes(text, separator):
        return None
    header = separator.join(map(str, range(column_count)))
    content = f"{header}\n{text}".encode()
    codes = np.frombuffer(content, np.uint8, offset=len(header))
    line_lengths = np.diff(np.flatnonzero(codes == ord("\n")))
    if line_lengths.max() >= MAX_LINE_LENGTH - 2:
        return None
    try:
        frame = pl.read_csv(content, separator=separator, infer_schema=False, empty_string_is_null=False)
    except pl.exceptions.PolarsError:  # a row is too long
        return None
    quoted_count = (
        sum(frame.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0)) if '"' in text else 0
    )
    # Polars silently pads a short row, and ignores a surplus separator at the end of the input.
    separator_count = np.count_nonzero(codes == ord(separator)) - quoted_count
    if separator_count != frame.height * (column_count - 1) or frame.height != len(line_lengths):
        return None
    if not text.isascii() or any(character in text for character in " \t\v\f".replace(separator, "")):
        frame = frame.select(pl.all().str.strip_chars())
    return frame.hstack([pl.Series(LINE, np.arange(first_line, first_line + frame.height))])


def _has_regular_quotes(text: str, separator: str) -> bool:
    """Whether quotes enclose only entire cells within one line. Parsers disagree on any other use."""
    delimiters = re.escape(separator) + r"\n"
    pattern = rf'^(?:(?:(?:"[^"\n]*")+|[^"{delimiters}]*)[{delimiters}])*$'
    return '"' not in text or pl.Series([text]).str.contains(pattern).item()
