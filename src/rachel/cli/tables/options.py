"""Options that the table commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rachel.tables.io.options import ReadOptions

Data = Annotated[Path, Argument(metavar="DATA", help="A table: CSV, TSV, text, xlsx, xls or Parquet.")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave a column out, by name or number.")]
Kind = Annotated[list[str] | None, Option(metavar="COLUMN=KIND", help="Read a column as number, category or date.")]
CaseSensitive = Annotated[
    bool | None,
    Option(
        "--case-sensitive/--ignore-case", help="Whether Aa and AA are different labels. Left out, the data decides."
    ),
]
RowsOut = Annotated[Path | None, Option("--out", metavar="OUT.csv", help="Write one row for each row of DATA.")]


def _create_read_options(
    sheet: Annotated[str | None, Option(help="The sheet of a workbook, by name or number.")] = None,
    missing: Annotated[list[str] | None, Option(metavar="TEXT", help="A further marker of missing values.")] = None,
    separator: Annotated[str | None, Option(help="The character between values, or tab or space.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None,
    encoding: Annotated[str | None, Option(help="The text's encoding, such as cp1252.")] = None,
    header: Annotated[int | None, Option(min=0, metavar="LINE", help="The header's line, or 0 for none.")] = None,
    day_first: Annotated[bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")] = None,
    skip_broken: Annotated[bool, Option("--skip-broken", help="Skip rows with too few or too many values.")] = False,
    not_missing: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A label, such as NA, that is not missing.")
    ] = None,
) -> ReadOptions:
    dialect = separator, decimal, encoding, header, day_first
    return ReadOptions(sheet, tuple(missing or ()), *dialect, skip_broken, tuple(not_missing or ()))


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a `ReadOptions`, with one command-line option for each field."""
    read_parameters = inspect.signature(_create_read_options).parameters
    parameters = [*inspect.signature(command).parameters.values(), *read_parameters.values()][1:]

    @wraps(command)
    def wrapper(**arguments: object) -> None:
        options = _create_read_options(**{name: arguments.pop(name) for name in read_parameters})  # type: ignore[arg-type]
        command(options, **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
