"""Detection of the title, the header and the columns in a file's first rows."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rachel.errors import RachelError
from rachel.tables.io.options import (
    LINE,
    NUMERIC_MISSING_MARKERS,
    Row,
    format_line_numbers,
    normalize_name,
    validate_column_count,
)
from rachel.tables.io.text import get_modal_column_count

# The possessive quantifiers prevent quadratic backtracking on a long run of spaces.
_NUMERIC = re.compile(r"[-+−(]?\s*+[$€£¥]?\s*[-+]?[.,]?\d[\d.,:/'’\s-]*+(?:[eET][-+]?[\d:.]+Z?)?\s*[%$€£¥)]?")


@dataclass
class Layout:
    column_count: int  # including blank columns
    used_indices: list[int]  # of the columns that are not blank
    names: list[str]
    header: list[str] | None  # normalized cells, to recognize a repeated header
    first_line: int  # below the title and the header
    title_cell_count: int  # the maximum number of non-empty cells in a title line


def detect_layout(sample: list[Row], header_line: int | None, known_names: Iterable[str], notes: list[str]) -> Layout:
    """`sample` has no blank rows. `known_names` are expected in the header. A `header_line` of 0 means no header."""
    lines, rows = [line for line, _ in sample], [[cell.strip() for cell in cells] for _, cells in sample]
    count = get_modal_column_count(rows)
    validate_column_count(count)
    if header_line is None:
        data_index, has_header = _detect_header(rows, count, set(map(normalize_name, known_names)))
    elif header_line and header_line not in lines:
        raise RachelError(f"Line {header_line} is blank, or too far down, to be the header.")
    else:
        data_index, has_header = (lines.index(header_line) + 1, True) if header_line else (0, False)
    title_count = data_index - 1 if has_header else data_index
    if title_count:
        position = "header" if has_header else "data"
        notes.append(f"Skipped {format_line_numbers(lines[:title_count])} above the {position}, as a title.")
    if not has_header:
        notes.append("There is no header, so the columns are numbered from 1.")
    header = (_trim_row(rows[title_count], count) or rows[title_count]) if has_header else [""] * count
    full_rows = [row for row in [header, *rows[data_index:]] if len(row) >= len(header)]
    used_indices = [index for index in range(len(header)) if any(row[index] for row in full_rows)]
    names = deduplicate_names([header[index] for index in used_indices])
    first_line = lines[data_index - 1] + 1 if data_index else 1
    normalized_header = list(map(normalize_name, rows[title_count])) if has_header else None
    title_cell_count = max(map(_count_values, rows[:title_count]), default=1)
    return Layout(len(header), used_indices, names, normalized_header, first_line, title_cell_count)


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Collapse whitespace, name an unnamed column by its number, and add a count to a repeated name."""
    unique_names, repeat_counts = {LINE: None}, Counter[str]()
    for number, name in enumerate((" ".join(name.split()) for name in names), 1):
        if name.startswith("^") and name.endswith("$"):  # Polars would treat it as a regular expression
            name = f"{name} (column {number})"
        name = stem = name or f"column {number}"
        while name in unique_names:
            repeat_counts[stem] += 1
            name = f"{stem} ({repeat_counts[stem] + 1})"
        unique_names[name] = None
    return list(unique_names)[1:]


def _count_values(row: list[str]) -> int:
    return sum(map(bool, row))


def _trim_row(row: list[str], count: int) -> list[str] | None:
    """Return the row as `count` cells, without a comment prefix or trailing empty cells. None if it does not fit."""
    if len(row) == count + 1 and (row[0] == "#" or row[0].endswith(":")):
        return row[1:]
    return row[:count] if len(row) >= count and not any(row[count:]) else None


def _detect_header(rows: list[list[str]], count: int, known_names: set[str]) -> tuple[int, bool]:
    """Return the index of the first data row, and whether the row before it is a header."""
    matches = [
        len(known_names & set(map(normalize_name, row))) if len(row) >= min(count, 2) else 0 for row in rows[:100]
    ]
    if max(matches) > 0:
        return 1 + max(
            range(len(matches)), key=lambda index: (matches[index], bool(_trim_row(rows[index], count)))
        ), True
    regular_rows = [row for row in rows if _trim_row(row, count)]
    later_rows = regular_rows[len(regular_rows) // 2 :]

    def get_values(cells: Iterable[str]) -> list[str]:
        return [cell for cell in cells if cell.lower() not in NUMERIC_MISSING_MARKERS]

    columns = [get_values(row[index] for row in later_rows) for index in range(count)]
    numeric_indices = [index for index, values in enumerate(columns) if 2 * _count_numbers(values) > len(values)]

    def is_data(row: list[str]) -> bool:
        values = get_values(row[index] for index in numeric_indices) if _trim_row(row, count) else []
        return 2 * _count_values(row) > len(numeric_indices) and 0 < len(values) == _count_numbers(values)

    def is_mostly_numeric(row: list[str]) -> bool:
        return 2 * _count_numbers(row) >= max(len(numeric_indices), 2)

    def has_recurring_cells(row_index: int) -> bool:
        """Whether most of the row's cells recur further down, as values do and names do not."""
        row = rows[row_index]
        others = [other for other in rows[row_index + 1 :] if len(other) >= count and other != row]
        recurs = [any(other[index] == cell for other in others) for index, cell in enumerate(row[:count]) if cell]
        return 2 * sum(recurs) > len(recurs)

    modal_value_count = Counter(map(_count_values, later_rows)).most_common(1)[0][0] if later_rows else 1
    if not numeric_indices:
        dense_rows = (row for row in regular_rows if 2 * _count_values(row) > modal_value_count)
        index = rows.index(next(dense_rows, rows[0]))
        return (index, False) if has_recurring_cells(index) else (index + 1, True)
    first = next((index for index, row in enumerate(rows) if is_data(row)), len(rows) - 1)
    if _is_range(rows[first]) and not any(map(_is_range, rows[first + 1 : first + 3])):
        return first + 1, True  # the columns are named 0, 1, 2...
    for index, row in reversed(list(enumerate(rows[:first]))):
        header, is_adjacent = _trim_row(row, count), len(row) > 1 and index == first - 1
        if header and (2 * _count_values(header) > modal_value_count or (not header[0] and header[-1])):
            if not has_recurring_cells(index) and not (index and is_mostly_numeric(header)):
                return index + 1, True
            first = index  # a data row with a word among its numbers
        elif is_adjacent and is_mostly_numeric(row):
            first = index
        elif (is_adjacent and len(row) == count - 1 > 2) or (not header and not index and _count_values(row) > count):
            return index + 1, True  # a header of the wrong length. The first data row will be reported as broken
    return first, False


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells)


def _is_range(row: list[str]) -> bool:
    cells = list(filter(None, row))
    return len(cells) > 2 and any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))
