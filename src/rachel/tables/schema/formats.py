"""Detection of each text column's decimal mark and date order."""

from dataclasses import replace

import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.options import NUMERIC_MISSING_MARKERS, ReadOptions
from rachel.tables.schema.columns import (
    DATE,
    NUMBER,
    Column,
    cast_simple_columns,
    format_position,
    mask_missing,
)
from rachel.tables.schema.dates import detect_day_first
from rachel.tables.schema.numbers import detect_decimal_mark, has_unambiguous_point

_SAMPLE_ROWS = 50


def resolve_formats(
    frame: pl.DataFrame,
    columns: list[Column],
    options: ReadOptions,
    default_decimal: str | None,
    is_trained: bool = False,
) -> list[Column]:
    """Set the decimal mark and date order of String columns. An ambiguous column follows the others if they agree.

    With `is_trained`, a column keeps its training format unless `options` or the frame's numbers contradict it.
    """
    evidence: dict[str, dict[str, tuple[str | bool | None, bool]]] = {NUMBER: {}, DATE: {}}
    evidence[NUMBER] = _detect_decimal_points(frame, [each.name for each in columns if each.kind == NUMBER], options)
    for column in columns:
        if column.kind in evidence and column.name not in evidence[NUMBER] and frame[column.name].dtype == pl.String:
            cells = mask_missing(frame[column.name].alias("cells"), NUMERIC_MISSING_MARKERS, options.missing)
            evidence[column.kind][column.name] = (detect_day_first if column.kind == DATE else detect_decimal_mark)(
                cells
            )
    formats = {kind: {detected for detected, _ in results.values()} - {None} for kind, results in evidence.items()}
    resolved = []
    for column in columns:
        if column.name in evidence.get(column.kind, ()):
            detected, affects_values = evidence[column.kind][column.name]
            consensus = next(iter(formats[column.kind])) if len(formats[column.kind]) == 1 else None
            if column.kind == NUMBER:
                choices: tuple[str | bool | None, ...] = (
                    options.decimal,
                    detected,
                    consensus,
                    column.decimal if is_trained else default_decimal,
                )
            else:
                choices = options.day_first, column.day_first, detected, consensus
            choice = next((choice for choice in choices if choice is not None), None)
            if choice is None and affects_values:
                raise _create_ambiguity_error(frame, column, options)
            if column.kind == NUMBER:
                column = replace(column, decimal=str(choice or "."))
            elif choice is not None:
                column = replace(column, day_first=bool(choice))
        resolved.append(column)
    return resolved


def _detect_decimal_points(
    frame: pl.DataFrame, names: list[str], options: ReadOptions
) -> dict[str, tuple[str | bool | None, bool]]:
    """The fast path: return the result of `detect_decimal_mark` for simple columns, where it is None or a point."""
    if not (names := list(cast_simple_columns(frame, names, ".", options))):
        return {}
    sample = pl.concat([frame[name].slice(0, _SAMPLE_ROWS) for name in names])
    results: dict[str, tuple[str | bool | None, bool]] = {}
    for name, is_point in zip(names, has_unambiguous_point(sample).reshape(len(names), -1).any(axis=1), strict=True):
        if is_point:
            results[name] = ".", True
        elif not frame[name].str.contains(".", literal=True).any():
            results[name] = None, False
    return results


def _create_ambiguity_error(frame: pl.DataFrame, column: Column, options: ReadOptions) -> RachelError:
    if column.kind == NUMBER:
        pattern, question = "[.,]", "has a decimal mark or a thousands separator"
        remedy = (
            options.format_option("decimal", ".", "--decimal ."),
            options.format_option("decimal", ",", "--decimal ,"),
        )
    else:
        pattern, question = r"^\D*\d\d?\D", "starts with the day or with the month"
        remedy = (
            options.format_option("day_first", True, "--day-first"),
            options.format_option("day_first", False, "--month-first"),
        )
    row_index = frame[column.name].str.contains(pattern).arg_true()[0]
    return RachelError(
        f"{format_position(frame, row_index, options)}: cannot determine whether {frame[column.name][row_index]!r}, "
        f"in the column {column.name!r}, {question}. Add {' or '.join(remedy)}"
    )
