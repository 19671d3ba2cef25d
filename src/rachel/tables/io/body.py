"""The rows below the header: data rows in batches, without blank rows, repeated headers, titles and footers."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, chain, groupby
from pathlib import Path
from typing import cast

import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.layout import Layout
from rachel.tables.io.options import LINE, Row, format_line_numbers, get_batch_size, normalize_name
from rachel.tables.io.writing import OmittedRows

_MAX_TITLE_LINES = 20  # above a repeated header, or below the last data row
_TOTAL_LABELS = ("total", "totals", "grand total", "sum", "total:")
_MIN_ROWS_BEFORE_TOTAL = 10  # in a shorter table, a single "Total" may be a label


class BodyReader:
    def __init__(self, path: Path, layout: Layout, skip_broken: bool, omitted: OmittedRows, notes: list[str]) -> None:
        self.omitted = omitted
        self.path, self.layout, self.skip_broken, self.notes = path, layout, skip_broken, notes
        self.batch_size = get_batch_size(layout.column_count)
        self.blank_indices = set(range(layout.column_count)) - set(layout.used_indices)
        self.max_title_cells = min(layout.title_cell_count, len(layout.used_indices) - 1)
        self.header = [cell for cell in layout.header or () if cell]
        self.skipped_lines = defaultdict[str, list[int]](list)  # by reason
        self.candidate_title_rows: list[Row] = []  # short or sparse rows: a title if a header follows
        self.total_rows: list[Row] = []  # the first two that start with one of _TOTAL_LABELS

    def iter_batches(self, rows: Iterator[Row | pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """All batches but the last have `batch_size` rows, so incremental training does not depend on the dialect."""
        pending = self._create_frame([])
        for frame in self._iter_data_frames(rows):
            pending = pl.concat([pending, frame])
            while pending.height >= self.batch_size:
                yield self._name_columns(pending.head(self.batch_size))
                pending = pending.slice(self.batch_size)
        if pending.height:
            yield self._name_columns(pending)

    def _iter_data_frames(self, rows: Iterator[Row | pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for item_type, items in groupby(rows, type):
            if item_type is pl.DataFrame:
                yield from map(self._filter_frame, cast(Iterator[pl.DataFrame], items))
            for batch in map(list, batched(cast(Iterator[Row], items), self.batch_size, strict=False)):
                is_regular = all(len(cells) == self.layout.column_count for _, cells in batch)
                yield self._filter_frame(self._create_frame(batch)) if is_regular else self._filter_rows(batch)
        footer = [row for row in self.candidate_title_rows if _is_footnote(row)]
        self._skip_rows("a note below the table", footer)
        totals = [row for row in self.candidate_title_rows if self.total_rows == [row] and row not in footer]
        self._skip_rows("a row of totals", totals)
        remaining = [row for row in self.candidate_title_rows if row not in footer + totals]
        yield self._create_frame(self._validate_rows(remaining))
        self.notes += [f"Skipped {format_line_numbers(lines)}: {why}." for why, lines in self.skipped_lines.items()]

    def _filter_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self.candidate_title_rows or self._may_contain_non_data(frame):
            return self._filter_rows([(line, cells) for *cells, line in frame.iter_rows()])
        return frame

    def _filter_rows(self, rows: list[Row]) -> pl.DataFrame:
        return self._create_frame([data_row for row in rows for data_row in self._classify_row(row)])

    def _create_frame(self, rows: list[Row]) -> pl.DataFrame:
        by_column = chain.from_iterable(zip(*[row[1] for row in rows], strict=True))
        cells, count = pl.Series(list(by_column), dtype=pl.String).str.strip_chars(), len(rows)
        columns = {str(index): cells.slice(index * count, count) for index in range(self.layout.column_count)}
        return pl.DataFrame(columns | {LINE: pl.Series([row[0] for row in rows], dtype=pl.Int64)})

    def _name_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        frame = frame.drop(map(str, self.blank_indices)) if self.blank_indices else frame.clone()
        frame.columns = [*self.layout.names, LINE]
        return frame

    def _may_contain_non_data(self, frame: pl.DataFrame) -> bool:
        """A vectorized test that spares most frames the row-by-row `_classify_row`."""
        names = [str(index) for index in self.layout.used_indices]
        conditions = [pl.col(str(index)) != "" for index in self.blank_indices]
        if any((frame[name] == "").any() for name in names[: self.max_title_cells + 1]):
            conditions.append(pl.sum_horizontal(pl.exclude(LINE) != "") <= self.max_title_cells)
        conditions.append(pl.col(names[0]).str.contains(f"(?i)^({'|'.join(_TOTAL_LABELS)})$"))
        if self.header:
            last = pl.coalesce(pl.col(name).replace("", None) for name in names[:-3:-1]).unique()
            conditions.append(last.str.normalize().str.to_lowercase().str.replace_all(r"\s+", " ") == self.header[-1])
        return frame.select(pl.any_horizontal(condition.any() for condition in conditions)).item()

    def _classify_row(self, row: Row) -> list[Row]:
        """Consume one row, and return the rows that are now known to be data."""
        line, cells = row
        if not (values := [cell for cell in cells if cell.strip()]):
            self.omitted.add(row)
            return []
        pairs = zip(values, self.header, strict=True)
        if len(values) == len(self.header) and all(normalize_name(value) == name for value, name in pairs):
            self._skip_rows("it repeats the header", [row])
            self._skip_rows("the title of a repeated header", self.candidate_title_rows)
            self.candidate_title_rows = []
            return []
        self.candidate_title_rows.append(row)
        if normalize_name(values[0]) in _TOTAL_LABELS and len(self.total_rows) < 2:
            self.total_rows.append(row)
            if len(self.total_rows) == 1 and line >= self.layout.first_line + _MIN_ROWS_BEFORE_TOTAL:
                return []
        is_irregular = len(cells) != self.layout.column_count or len(values) <= self.max_title_cells
        is_text = is_irregular and 2 * sum(any(map(str.isalpha, value)) for value in values) >= len(values)
        is_short = len(values) <= max(self.layout.title_cell_count + 1, len(self.header) - 2)
        if is_text and is_short and len(self.candidate_title_rows) <= _MAX_TITLE_LINES:
            return []
        rows, self.candidate_title_rows = self.candidate_title_rows, []
        return self._validate_rows(rows)

    def _validate_rows(self, rows: list[Row]) -> list[Row]:
        """Return the rows that have one cell for each column, disregarding surplus empty cells."""
        count, valid_rows = self.layout.column_count, []
        for line, cells in rows:
            surplus = [*cells[count:], *(cells[index] for index in self.blank_indices if index < len(cells))]
            if len(cells) > self.layout.used_indices[-1] and not "".join(surplus).strip():
                valid_rows.append((line, cells if len(cells) == count else [*cells, *[""] * count][:count]))
            elif self.skip_broken:
                self._skip_rows("too few or too many values", [(line, cells)])
            else:
                raise RachelError(
                    f"{self.path}, line {line}: it has {len(cells)} value{'s' if len(cells) > 1 else ''}, but the "
                    f"table has {count} columns. Correct it, or skip such rows with --skip-broken. If the table "
                    "itself was misread, give its --separator or its --header line."
                )
        return valid_rows

    def _skip_rows(self, reason: str, rows: list[Row]) -> None:
        for row in rows:
            self.skipped_lines[reason].append(row[0])
            self.omitted.add(row)


def _is_footnote(row: Row) -> bool:
    values = [cell for cell in row[1] if cell.strip()]
    return len(values) == 1 and (" " in values[0].strip() or values[0].startswith("#"))
