"""A table file as batches of rows. Every skipped row that is not blank is reported in a note."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import cast

import polars as pl

from rachel.core.files import PathLike
from rachel.core.validation import format_suggestion
from rachel.errors import RachelError
from rachel.tables.io.body import BodyReader
from rachel.tables.io.layout import detect_layout
from rachel.tables.io.options import MAX_CELLS, MAX_TEXT_BYTES, ReadOptions, Row, normalize_name
from rachel.tables.io.parquet import ParquetFile
from rachel.tables.io.text import TextFile
from rachel.tables.io.writing import OmittedRows

_SAMPLE_ROWS = 400
_MIN_SAMPLE_ROWS, _SAMPLE_CELLS = 120, 100_000  # a wide table has a shorter sample
_WORKBOOK_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class TableFile:
    """`batches` yields frames with the columns `names` and LINE. `notes` is complete once they are exhausted.

    Text files and workbooks give stripped String cells. Parquet keeps its dtypes.
    """

    def __init__(self, path: PathLike, options: ReadOptions, known_names: Sequence[str] = ()) -> None:
        self.path = Path(path)
        self.notes: list[str] = []
        self.omitted_rows = OmittedRows()
        self.default_decimal: str | None = "."  # for columns whose numbers are ambiguous
        if not self.path.is_file():
            raise RachelError(f"{path} is a directory." if self.path.is_dir() else f"There is no file {path}.")
        with self.path.open("rb") as file:
            signature = file.read(4)
        self.options = replace(options, source="parquet" if signature == b"PAR1" else "text")
        if signature == b"PAR1":
            parquet = ParquetFile(self.path, self.notes)
            self.names, self.has_header, self.batches = parquet.names, True, parquet.iter_batches()
            return
        rows: Iterator[Row | pl.DataFrame]
        text = None
        if signature in _WORKBOOK_SIGNATURES:
            from rachel.tables.io.workbook import iter_sheet_rows

            rows = iter_sheet_rows(self.path, options.sheet, self.notes)
        else:
            text = TextFile(self.path, options, known_names)
            if text.encoding != "ascii":
                self.notes.append(f"The text was decoded as {text.encoding}. --encoding selects another encoding.")
            rows, self.default_decimal = text.iter_rows(), "." if text.separator in ", " else None
        if not (sample := self._read_sample(cast(Iterator[Row], rows))):  # frames come only once the layout is known
            raise RachelError(f"{path} is empty.")
        layout = detect_layout(sample, options.header, known_names, self.notes)
        self.names, self.has_header = layout.names, layout.header is not None
        if text:
            text.column_count = layout.column_count
        self.omitted_rows.lines = [line for line in self.omitted_rows.lines if line >= layout.first_line]
        body = chain((row for row in sample if row[0] >= layout.first_line), rows)
        self.batches = BodyReader(self.path, layout, options.skip_broken, self.omitted_rows, self.notes).iter_batches(
            body
        )

    def _read_sample(self, rows: Iterator[Row]) -> list[Row]:
        """Consume `rows` until enough of them are not blank, and return those."""
        sample: list[Row] = []
        while len(sample) < _SAMPLE_ROWS and (row := next(rows, None)):
            if not "".join(row[1]).strip():
                self.omitted_rows.add(row)
                continue
            sample.append(row)
            if len(sample) >= max(_MIN_SAMPLE_ROWS, _SAMPLE_CELLS / len(row[1])):
                break
        return sample

    def read(self) -> pl.DataFrame:
        frames, cell_count, byte_count = [], 0, 0
        text_lengths = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String).str.len_bytes().cast(pl.Int64)
        for frame in self.batches:
            frames.append(frame)
            cell_count += frame.height * len(self.names)
            byte_count += frame.select(text_lengths.sum()).to_numpy().sum()
            if cell_count > MAX_CELLS or byte_count > MAX_TEXT_BYTES:
                limit = f"{MAX_CELLS:,} cells" if cell_count > MAX_CELLS else "2 GB of text"
                raise RachelError(
                    f"{self.path} has more than {limit}, the limit for reading a table into memory. "
                    "Fit on a part of it, and add the rest with --update."
                )
        if not cell_count:
            raise RachelError(f"{self.path} has a header, but no rows of data.")
        return pl.concat(frames, rechunk=True)

    def find_column(self, query: str) -> str:
        """Return the name of the column that `query` gives by name, in any letter case, or by number from 1."""
        matches = [name for name in self.names if normalize_name(name) == normalize_name(query)]
        if query in matches or len(matches) == 1:
            return query if query in matches else matches[0]
        if matches:
            raise RachelError(f"{query!r} could be {matches[0]!r} or {matches[1]!r}. Type it exactly.")
        if not query.strip().isdecimal():
            hint = format_suggestion(query, self.names) if self.has_header else "It has no header: give a number."
            raise RachelError(f"{self.path} has no column {query!r}. {hint}")
        if not 0 < int(query) <= len(self.names):
            raise RachelError(f"{self.path} has no column {query}: they are numbered from 1 to {len(self.names)}.")
        return self.names[int(query) - 1]
