"""A result as blocks of text and tables, for both the terminal and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_ROWS = 40  # of one table


class TextBlock(NamedTuple):
    text: str
    style: str = "plain"  # or headline, warning or aside


class TableBlock(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest are numbers


@dataclass
class Summary:
    parts: list[TextBlock | TableBlock] = field(default_factory=list)

    def add_text(self, *texts: str, style: str = "plain") -> None:
        self.parts += [TextBlock(text, style) for text in texts]

    def add_table(
        self, header: list[str], rows: Sequence[Sequence[object]], text_columns: int = 1, max_rows: int = MAX_ROWS
    ) -> None:
        cells = [
            [format_number(cell) if isinstance(cell, float) else "" if cell is None else str(cell) for cell in row]
            for row in rows
        ]
        if len(rows) > max_rows:
            cells[max_rows:] = [[f"and {len(rows) - max_rows:,} more", *[""] * (len(header) - 1)]]
        self.parts.append(TableBlock(header, cells, text_columns))


def format_number(value: float) -> str:
    """Return four significant digits, or all of the integer part. Separators start at 10,000, so a year has none."""
    if value != value:
        return "undefined"
    if 1000 <= abs(value) < 1e15:
        return f"{value:.0f}" if abs(value) < 9999.5 else f"{value:,.0f}"
    return f"{value:.4g}"
