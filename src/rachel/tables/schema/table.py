"""A table with its inferred schema: the input of `fit`, `cluster` and `pca`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from rachel.core.files import PathLike
from rachel.core.validation import format_suggestion, validate_choice
from rachel.errors import RachelError
from rachel.tables.io.options import LINE, ReadOptions
from rachel.tables.io.reading import TableFile
from rachel.tables.io.writing import OmittedRows
from rachel.tables.schema.columns import CATEGORY, DATE, IGNORED, NUMBER, Column, parse_columns
from rachel.tables.schema.inference import infer_schema


@dataclass
class Table:
    columns: list[Column]  # all but the target, including ignored ones
    target: Column | None
    values: pl.DataFrame  # the inputs, the target and LINE
    names: list[str]  # of all the source's columns, in order
    notes: list[str]
    cells: pl.DataFrame  # the ignored columns, unparsed, and LINE
    options: ReadOptions
    omitted_rows: OmittedRows = field(default_factory=OmittedRows)

    @property
    def inputs(self) -> list[Column]:
        return [column for column in self.columns if column.kind != IGNORED]


def read_table(
    path: PathLike,
    options: ReadOptions | None = None,
    target: str | None = None,
    ignore: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
) -> Table:
    """Read a file into a `Table`. Columns are named in any letter case, or by their number from 1."""
    kinds = kinds or {}
    known_names = [name for name in [target, *ignore, *kinds] if name and not name.strip().isdecimal()]
    file = TableFile(path, options or ReadOptions(), known_names)
    target = None if target is None else file.find_column(target)
    ignore, kinds = (
        [file.find_column(name) for name in ignore],
        {file.find_column(name): kind for name, kind in kinds.items()},
    )
    table = build_table(file.read(), file.options, target, ignore, kinds, file.default_decimal)
    table.notes, table.omitted_rows = file.notes + table.notes, file.omitted_rows
    return table


def build_table(
    frame: pl.DataFrame,
    options: ReadOptions | None = None,
    target: str | None = None,
    ignore: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    default_decimal: str | None = ".",
) -> Table:
    """Infer and apply the schema of a data frame. Without a LINE column, rows are numbered from 1."""
    options, kinds = options or ReadOptions(), kinds or {}
    names = [name for name in frame.columns if name != LINE]
    for name in [target, *ignore, *kinds]:
        if name is not None and name not in names:
            raise RachelError(f"The data has no column {name!r}. {format_suggestion(name, names)}")
    for kind in kinds.values():
        validate_choice("kind of column", kind, (NUMBER, CATEGORY, DATE))
    if target in ignore:
        raise RachelError(f"{target!r} cannot be both the target and ignored.")
    if frame.height < 2:
        raise RachelError(f"The table has {'only one row' if frame.height else 'no rows'} of data, too few to fit.")
    if options.source == "frame":
        frame = frame.with_columns(pl.col(pl.String).str.strip_chars(), pl.int_range(1, pl.len() + 1).alias(LINE))
    notes: list[str] = []
    kinds = {**kinds, **dict.fromkeys(ignore, IGNORED)}
    schema = infer_schema(frame, options, target=target, kinds=kinds, default_decimal=default_decimal, notes=notes)
    values = parse_columns(
        frame, [each for each in schema if each.kind != IGNORED or each.name == target], options
    ).to_dict()
    inputs = [column for column in schema if column.name != target]
    if all(column.kind == IGNORED for column in inputs):
        reasons = "; ".join(f"{column.name}: {column.remark}" for column in inputs[:10]) or "it has no other"
        option = options.format_option("kinds", {"COLUMN": "KIND"}, "--kind COLUMN=KIND")
        raise RachelError(f"The table has no column to learn from ({reasons}). {option} keeps one.")
    target_column = next((column for column in schema if column.name == target), None)
    cells = frame[[name for name in frame.columns if name not in values]]
    return Table(inputs, target_column, pl.DataFrame(values | {LINE: frame[LINE]}), names, notes, cells, options)
