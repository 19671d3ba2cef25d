"""CSV output that is aligned row by row with the source table."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from rachel.core.files import PathLike, escape_spreadsheet_text, open_atomic
from rachel.tables.io.options import LINE, Row


@dataclass
class OmittedRows:
    """The rows below the header that are not data. The reader appends to it, possibly from another thread."""

    lines: list[int] = field(default_factory=list)
    last_record_line: int = 0  # of the last omitted row that is not an empty line

    def add(self, row: Row) -> None:
        line, cells = row
        self.lines.append(line)
        if cells:
            self.last_record_line = max(self.last_record_line, line)


def write_aligned_csv(
    path: PathLike, frames: Iterable[pl.DataFrame], omitted: OmittedRows, line_name: str = ""
) -> None:
    """Write `frames`, which are ordered by LINE, with an empty row for each omitted row but trailing empty lines.

    LINE is written as the column `line_name`, or dropped if that is empty.
    """
    pending, consumed_count = pl.Series(LINE, dtype=pl.Int64), 0
    with open_atomic(path) as temporary_path, temporary_path.open("wb") as file:

        def write_rows(frame: pl.DataFrame, last_line: int) -> None:
            nonlocal pending, consumed_count
            new_lines = omitted.lines[consumed_count:]
            consumed_count += len(new_lines)
            pending = pending.append(pl.Series(new_lines, dtype=pl.Int64))
            if (is_due := pending <= last_line).any():
                frame = pl.concat([frame, pending.filter(is_due).to_frame()], how="diagonal").sort(LINE)
                pending = pending.filter(~is_due)
            frame = frame.rename({LINE: line_name}) if line_name else frame.drop(LINE)
            frame = pl.DataFrame({escape_spreadsheet_text(cells.name): _escape_cells(cells) for cells in frame})
            # CSV readers skip an empty line, so a missing value is quoted if it is the only cell.
            frame.write_csv(file, include_header=not file.tell(), null_value='""' if frame.width == 1 else "")

        for frame in frames:
            write_rows(frame, frame[LINE][-1])
        write_rows(frame.clear(), omitted.last_record_line)


def _escape_cells(cells: pl.Series) -> pl.Series:
    """Keep a spreadsheet from evaluating text as a formula."""
    if cells.dtype.is_numeric():
        return cells
    cells = cells.alias("cells")
    cells = (cells.dt.to_string() if cells.dtype.is_temporal() else cells.cast(pl.String)).replace("", None)
    candidates = cells.filter(cells.str.contains(r"^[\s=+\-@]")).unique()
    return cells.replace({text: escape_spreadsheet_text(text) for text in candidates}) if len(candidates) else cells
