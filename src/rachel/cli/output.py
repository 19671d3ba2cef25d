"""Terminal output. Results go to stdout; warnings and progress go to stderr."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.text import Text

from rachel.core.files import to_json
from rachel.reports.summary import Summary, TextBlock

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.progress import Progress

_stdout = Console(markup=False, emoji=False, highlight=False)
_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)
_STYLES = {"headline": "bold", "warning": "yellow", "aside": "dim"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _escape_controls(text: object) -> str:
    """Escape control characters, so that text from a user's file cannot inject terminal sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], str(text))


def print_line(text: str = "", style: str | None = None) -> None:
    _stdout.print(_escape_controls(text), style=style, soft_wrap=True)


def print_warning(text: str, style: str = "dim") -> None:
    _stderr.print(_escape_controls(text), style=style, soft_wrap=True)


def print_json(result: dict[str, Any]) -> None:
    print(to_json(result))


def print_summary(summary: Summary) -> None:
    from rich.table import Table

    for part in summary.parts:
        if isinstance(part, TextBlock):
            print_line(part.text, _STYLES.get(part.style))
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(part.header):
            header = Text(_escape_controls(name))
            table.add_column(header, justify="left" if index < part.text_columns else "right", overflow="fold")
        for row in part.rows:
            table.add_row(*(Text(_escape_controls(cell)) for cell in row))
        _stdout.print(Group("", table, ""))


def print_outputs(
    title: str,
    summary: Summary,
    result: dict[str, Any],
    create_figures: Callable[[], Iterable[Figure]],
    out_message: str,
    *,
    out: Path | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Write the report, if any. Then print `result` as JSON, or `summary` and the paths that were written."""
    if report:
        from rachel.reports.html import write_report

        write_report(report, title, summary, create_figures())
    if as_json:
        return print_json(result | {"out": out})
    print_summary(summary)
    for message, path in (out_message, out), ("The report is", report):
        if path:
            print_line(f"{message} {path}.")


@contextmanager
def show_spinner(verb: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield a function that sets the text after `verb`."""
    with _stderr.status(verb) as status:
        yield lambda text: status.update(Text(f"{verb} {text}"))


def create_progress_bar() -> Progress:
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    return Progress(*columns, console=_stderr, redirect_stdout=False)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


logging.getLogger("rachel").addHandler(_TerminalHandler())
