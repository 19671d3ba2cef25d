"""The rows of a spreadsheet.

A workbook of a few kilobytes can decompress to gigabytes, and calamine aborts the process when memory runs out.
This module therefore runs itself as a subprocess with a memory limit.
"""

import os
import pickle
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook

from rachel.core.validation import format_suggestion
from rachel.errors import RachelError
from rachel.tables.io.options import (
    MAX_CELLS,
    MAX_LINE_LENGTH,
    MAX_WORKBOOK_BYTES,
    Row,
    normalize_name,
    validate_column_count,
)

_BASE_MEMORY_LIMIT = 1_500_000_000
_MEMORY_PER_BYTE = 8  # of the uncompressed file
_ROWS_PER_MESSAGE = 100


def iter_sheet_rows(path: Path, sheet_name: str | None, notes: list[str]) -> Iterator[Row]:
    """Yield the rows as text, with decimal points and ISO 8601 dates."""
    command = [sys.executable, "-P", "-m", __name__, str(path), *([] if sheet_name is None else [sheet_name])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        assert process.stdout is not None
        try:
            while isinstance(message := pickle.load(process.stdout), list):
                yield from message
        except EOFError, pickle.UnpicklingError:
            message = _create_memory_error(path)
        finally:
            process.kill()
    if isinstance(message, RachelError):
        raise message
    notes += message


def _iter_messages(path: Path, sheet_name: str | None = None) -> Iterator[list[Row] | tuple[str, ...] | RachelError]:
    """Yield lists of rows, and then either the notes or an error."""
    notes: list[str] = []
    try:
        rows = _read_rows(path, sheet_name, notes)
        while batch := list(islice(rows, _ROWS_PER_MESSAGE)):
            yield batch
        yield tuple(notes)
    except RachelError as error:
        yield error
    except MemoryError:
        yield _create_memory_error(path)
    except Exception as error:  # zipfile and calamine raise many exception types
        yield RachelError(f"{path} is damaged, or not a spreadsheet ({error}).")


def _create_memory_error(path: Path) -> RachelError:
    return RachelError(f"{path} is damaged, or needs too much memory to unpack. Save it as CSV.")


def _read_rows(path: Path, sheet_name: str | None, notes: list[str]) -> Iterator[Row]:
    size, character_count = path.stat().st_size, 0
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(part.file_size for part in archive.infolist())
    _validate_size(path, size)
    if sys.platform != "win32":
        import resource

        with suppress(ValueError):  # the existing limit is lower, or the system does not support one
            resource.setrlimit(resource.RLIMIT_AS, (_BASE_MEMORY_LIMIT + _MEMORY_PER_BYTE * size,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with path.open("rb") as file:
        sheet = _select_sheet(CalamineWorkbook.from_filelike(file), sheet_name, path, notes)
    if sheet.total_height * sheet.total_width > MAX_CELLS:
        raise RachelError(f"The sheet has more than the limit of {MAX_CELLS:,} cells. Save it as CSV.")
    validate_column_count(sheet.width)
    for line, cells in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        texts = [cell if type(cell) is str else _format_cell(cell) for cell in cells]
        if (length := len("".join(texts))) >= MAX_LINE_LENGTH:
            raise RachelError(f"{path}, row {line}: it is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        _validate_size(path, character_count := character_count + length)  # many cells may share one long string
        yield line, texts if length else []


def _validate_size(path: Path, size: int) -> None:
    if size > MAX_WORKBOOK_BYTES:
        raise RachelError(f"{path} unpacks to more than the limit of 1 GB. Save it as CSV.")


def _select_sheet(workbook: CalamineWorkbook, sheet_name: str | None, path: Path, notes: list[str]) -> CalamineSheet:
    if not (names := workbook.sheet_names):
        raise RachelError(f"{path} has no sheets.")
    if sheet_name is not None:
        numbered = [names[int(sheet_name) - 1]] if sheet_name.isdecimal() and 0 < int(sheet_name) <= len(names) else []
        if not (matches := [name for name in names if normalize_name(name) == normalize_name(sheet_name)] or numbered):
            raise RachelError(f"{path} has no sheet {sheet_name!r}. {format_suggestion(sheet_name, names)}")
        return workbook.get_sheet_by_name(matches[0])
    sheets = [workbook.get_sheet_by_name(name) for name in names]
    table_sheets = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets[:1]
    if len(table_sheets) > 1:
        raise RachelError(
            f"{path} has tables on the sheets {', '.join(sheet.name for sheet in table_sheets)}. Add --sheet."
        )
    if sum(sheet.height > 0 for sheet in sheets) > 1:
        notes.append(f"Read the sheet {table_sheets[0].name!r}, the only one with a table.")
    return table_sheets[0]


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e15 else repr(cell)
    if isinstance(cell, date | time):
        return cell.isoformat()
    return repr(cell.total_seconds()) if isinstance(cell, timedelta) else str(cell)


if __name__ == "__main__":
    for message in _iter_messages(Path(sys.argv[1]), *sys.argv[2:]):
        pickle.dump(message, sys.stdout.buffer)
