"""Inference of a data frame's schema, and its application to other frames. Only String columns are parsed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.options import LINE, NO_VALUE, NUMERIC_MISSING_MARKERS, ReadOptions
from rachel.tables.schema.columns import (
    CATEGORY,
    DATE,
    IGNORED,
    NUMBER,
    Column,
    get_dtype_kind,
    mask_missing,
    normalize_labels,
    parse_columns,
)
from rachel.tables.schema.dates import parse_date_serials, parse_dates
from rachel.tables.schema.formats import resolve_formats
from rachel.tables.schema.labels import (
    are_distinct_labels,
    is_code_among,
    merge_spellings,
    normalize_spacing,
    normalize_values,
    sort_by_frequency,
)
from rachel.tables.schema.numbers import parse_numbers

_ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid|index|key|no|nr|row|#)\.?$|^id[^a-z]|^unnamed)|[a-z](Id|ID)$")
_DATE_NAME = re.compile(
    r"(?i:(^|[^a-z])(date|datetime|timestamp|dob|birthdate|birthday|fecha)([^a-z]|$)|datum|_at$|^day$|日付|日期)|[a-z]Date"
)
_SAMPLE_SIZE = 2000  # cells that determine a column's kind. Parsing validates all cells
_MAX_STORED_LABELS = 10_000
_MAX_NUMERIC_CLASSES = 100
_MAX_COMPARED_COLUMNS = 100
_CONSTANT, _ROW_COUNTER = "it is the same in every row", "it counts the rows"


def infer_schema(
    frame: pl.DataFrame,
    options: ReadOptions | None = None,
    *,
    target: str | None = None,
    kinds: Mapping[str, str] | None = None,
    default_decimal: str | None = ".",
    notes: list[str] | None = None,
) -> list[Column]:
    """Return a `Column` for each column of `frame`. `kinds` overrides inference, and decisions are added to `notes`."""
    options, kinds, notes = options or ReadOptions(), kinds or {}, [] if notes is None else notes
    frame = _strip_strings(frame, options)
    columns = [
        Column(name, kinds[name], remark="as asked")
        if name in kinds
        else _infer_column(frame[name], options, name == target)
        for name in frame.columns
        if name != LINE
    ]
    if all(column.kind == IGNORED for column in columns if column.name != target):  # then x = 1, 2, 3... is an input
        columns = [Column(column.name, NUMBER) if column.remark == _ROW_COUNTER else column for column in columns]
    columns = [replace(column, utc=True) if column.kind == DATE else column for column in columns]
    columns = resolve_formats(frame, columns, options, default_decimal)

    @cache
    def parse_compared_columns() -> dict[str, pl.Series]:
        used = sorted((column for column in columns if column.kind != IGNORED), key=lambda other: other.name != target)
        values = parse_columns(frame, used[:_MAX_COMPARED_COLUMNS], options).to_dict()
        return {name: normalize_labels(cells) if cells.dtype == pl.String else cells for name, cells in values.items()}

    def get_other_columns(name: str) -> pl.DataFrame:
        return pl.DataFrame(
            [
                cells.alias(str(index))
                for index, (other, cells) in enumerate(parse_compared_columns().items())
                if other != name
            ]
        )

    number_names = [
        column.name for column in columns if column.kind == NUMBER and frame[column.name].dtype == pl.String
    ]
    schema = []
    for column in columns:
        if column.kind == CATEGORY:
            cells = _mask_missing_labels(frame, column.name, number_names, column.name == target, options, notes)
            column = _infer_labels(column, cells, partial(get_other_columns, column.name), options, notes)
            if len(column.labels) == 1 and not cells.has_nulls() and column.name not in (target, *kinds):
                column = Column(column.name, IGNORED, remark=_CONSTANT)
        elif column.name == target and target in number_names:
            column = _add_class_spellings(column, frame[target])
        schema.append(column)
    return schema


def apply_schema(frame: pl.DataFrame, schema: Sequence[Column], options: ReadOptions | None = None) -> pl.DataFrame:
    """Return the schema's columns, except ignored ones: Float64 numbers and dates, and training spellings."""
    options = options or ReadOptions()
    columns = [column for column in schema if column.kind != IGNORED]
    if absent_names := [column.name for column in columns if column.name not in frame.columns]:
        raise RachelError(f"The data lacks columns that the model needs: {', '.join(map(repr, absent_names[:10]))}.")
    frame = _strip_strings(frame, options)
    columns = resolve_formats(frame, columns, options, None, is_trained=True)
    return parse_columns(frame, columns, options)


def _strip_strings(frame: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    """The file readers have already stripped their cells."""
    return frame.with_columns(pl.col(pl.String).str.strip_chars()) if options.source == "frame" else frame


def _infer_column(cells: pl.Series, options: ReadOptions, is_target: bool) -> Column:
    name, cells = cells.name, cells.alias("cells")
    kind = get_dtype_kind(cells.dtype)
    if kind is None:
        kind, remark = _infer_text_kind(name, cells, options, is_target)
    elif kind == IGNORED or is_target:
        remark = f"it has the dtype {cells.dtype}" if kind == IGNORED else ""
    elif cells.null_count() == len(cells) or (cells.dtype.is_float() and cells.is_nan().all()):
        kind, remark = IGNORED, "it is empty"
    elif cells.n_unique() == 1:
        kind, remark = IGNORED, _CONSTANT
    else:
        remark = _detect_integer_id(name, cells.drop_nulls(), len(cells)) if cells.dtype.is_integer() else ""
        if kind == CATEGORY:
            remark = _detect_text_id(cells.drop_nulls().cast(pl.String), cells.drop_nulls().n_unique(), len(cells))
        kind = IGNORED if remark else kind
    return Column(name, kind, remark=remark)


def _infer_text_kind(name: str, cells: pl.Series, options: ReadOptions, is_target: bool) -> tuple[str, str]:
    """Return the kind of a String column, and a remark for the summary."""
    markers = NO_VALUE - {marker.lower() for marker in options.not_missing}
    labels = mask_missing(cells, markers, options.missing).drop_nulls()
    values = mask_missing(labels, NUMERIC_MISSING_MARKERS).drop_nulls()
    sample = values.gather_every(max(len(values) // _SAMPLE_SIZE, 1))
    if labels.is_empty() and not is_target:
        return IGNORED, "it is empty"
    numbers = parse_numbers(sample, ".")
    numbers = numbers.fill_null(parse_numbers(sample, ",")) if numbers.has_nulls() else numbers
    if _contains_dates(sample, numbers):
        return DATE, ""
    may_hold_serials = options.source == "text" and not is_target and _DATE_NAME.search(name)
    if may_hold_serials and len(sample) and not parse_date_serials(sample).has_nulls():
        return DATE, f"{sample[0]} is read as a spreadsheet's day number"
    words, spellings = sample.filter(numbers.is_null()), labels.unique()
    if len(spellings) == 1 and len(labels) == len(cells) and not is_target:
        return IGNORED, _CONSTANT
    distinct_count = len(spellings) if len(sample) and words.is_empty() else normalize_labels(spellings).n_unique()
    # A few words among many numbers are typos or missing-value markers, which parsing reports.
    has_few_words = len(words) <= 0.05 * len(sample) or (
        words.n_unique() <= 3 and numbers.n_unique() > 12 and 2 * len(words) < len(sample)
    )
    has_codes = len(words) > 1 and distinct_count <= 12 and words.str.contains(r"\d").all()  # as in 1, 2, 3+
    if len(sample) and has_few_words and not has_codes:
        if not is_target and (reason := _detect_integer_id(name, values, len(cells))):
            return IGNORED, reason
        # Zero padding marks codes, as do more digits than Float64 holds. An input such as 01 is often a month or hour.
        has_few_classes = is_target and distinct_count <= _MAX_NUMERIC_CLASSES
        code_pattern = r"^0\d|\d{16}" if has_few_classes else r"^0\d{3}"
        if not (sample.str.contains(code_pattern).any() and sample.str.contains(r"^\d+$").all()):
            return NUMBER, ""
    if not is_target and (reason := _detect_text_id(labels, distinct_count, len(cells))):
        return IGNORED, reason
    is_mixed = 0 < len(words) < len(sample) / 2
    return CATEGORY, f"it has words such as {words[0][:30]!r} among its numbers" if is_mixed else ""


def _contains_dates(sample: pl.Series, numbers: pl.Series) -> bool:
    if sample.is_empty() or (not numbers.has_nulls() and not sample.str.contains(r"^(19|20)\d{6}$").all()):
        return False
    if not sample.head(20).str.contains(r"\d").any():
        return False
    invalid_count = parse_dates(sample, True).fill_null(parse_dates(sample, False)).null_count()
    tolerance = 0.1 * len(sample) + (0.9 if len(sample) > 4 else 0)
    return invalid_count <= (tolerance if numbers.has_nulls() else 0)


def _detect_integer_id(name: str, values: pl.Series, row_count: int) -> str:
    """Return the reason to ignore a column of integers, or an empty string."""
    integers = values.cast(pl.Int64, strict=False)
    if integers.has_nulls() or row_count < 5:
        return ""
    distinct_count = integers.n_unique()
    if _ID_NAME.search(name) and distinct_count > max(row_count / 2, 4):
        return "it is an ID"
    is_consecutive = distinct_count == row_count and (integers.diff().drop_nulls() == 1).all()
    return _ROW_COUNTER if is_consecutive and row_count >= (30 if integers[0] in (0, 1) else 100) else ""


def _detect_text_id(labels: pl.Series, distinct_count: int, row_count: int) -> str:
    """Return the reason to ignore a column of labels, or an empty string."""
    if distinct_count > max(20, len(labels) / 2):
        has_space = labels.head(_SAMPLE_SIZE).str.contains(" ", literal=True)
        return "it is free text" if 2 * has_space.sum() > len(has_space) else "nearly every row differs, like an ID"
    return "every row differs, like an ID" if distinct_count == row_count > 5 else ""


def _mask_missing_labels(
    frame: pl.DataFrame, name: str, number_names: list[str], is_target: bool, options: ReadOptions, notes: list[str]
) -> pl.Series:
    """Return a category's cells with null for missing values. Decide which default markers are labels instead."""
    cells = frame[name].alias("cells")
    cells = (cells.dt.total_seconds(fractional=True) if cells.dtype == pl.Duration else cells).cast(pl.String)
    if options.missing:
        cells = mask_missing(cells, set(), options.missing)
    spellings = cells.drop_nulls().unique().sort()
    is_marker = spellings.str.to_lowercase().is_in(NO_VALUE)
    missing_markers = [""]
    for marker in spellings.filter(is_marker):
        if not marker or marker.lower() in map(str.lower, options.not_missing):
            continue
        marks_numbers = any((frame[other] == marker).any() for other in number_names)
        if frame[name].dtype.is_float():  # NaN
            missing_markers.append(marker)
        elif (options.source != "text" and not marks_numbers) or is_code_among(
            marker, spellings.filter(~is_marker).to_list(), marks_numbers
        ):  # typed data has null for missing values
            option = options.format_option("missing", [marker], f"--missing {marker!r}")
            notes.append(f"In {name!r}, {marker!r} is a label. {option} makes it a missing value.")
        else:
            missing_markers.append(marker)
            if is_target:
                option = options.format_option("not_missing", [marker], f"--not-missing {marker!r}")
                notes.append(f"In {name!r}, {marker!r} is a missing value. {option} makes it a label.")
    return cells.set(cells.is_in(missing_markers), None)


def _infer_labels(
    column: Column, cells: pl.Series, get_features: Callable[[], pl.DataFrame], options: ReadOptions, notes: list[str]
) -> Column:
    """Merge the spellings that the data does not distinguish, and store the remaining labels in the column."""
    case_sensitive = bool(options.case_sensitive)
    if merges := merge_spellings(cells, normalize_spacing):
        cells = cells.replace(merges)
    if merges := merge_spellings(cells, normalize_labels):
        if options.case_sensitive is None:
            case_sensitive = are_distinct_labels(cells, merges, get_features)
        flag = "--ignore-case" if case_sensitive else "--case-sensitive"
        option = options.format_option("case_sensitive", not case_sensitive, flag)
        pair = "{!r} and {!r}".format(*next(iter(merges.items())))
        if case_sensitive:
            notes.append(f"In {column.name!r}, letter case matters: {pair} are different labels. {option} merges them.")
        else:
            notes.append(f"In {column.name!r}, letter case is ignored: {pair} are one label. {option} separates them.")
            cells = cells.replace(merges)
    if (merges := merge_spellings(cells, normalize_values)) and not are_distinct_labels(cells, merges, get_features):
        notes.append("In {!r}, {!r} and {!r} are one label.".format(column.name, *next(iter(merges.items()))))
        cells = cells.replace(merges)
    labels = tuple(sort_by_frequency(cells).head(_MAX_STORED_LABELS))
    return replace(column, labels=labels, case_sensitive=case_sensitive)


def _add_class_spellings(target: Column, cells: pl.Series) -> Column:
    """Store the most frequent spelling of each value of a numeric target that may hold classes."""
    if cells.n_unique() > min(_MAX_NUMERIC_CLASSES, len(cells) / 2):
        return target
    spellings = sort_by_frequency(cells)
    values = parse_numbers(spellings, target.decimal)
    return replace(target, labels=tuple(spellings.filter(values.is_first_distinct() & values.is_not_null())))
