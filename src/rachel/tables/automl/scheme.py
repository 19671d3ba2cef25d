"""The validation scheme of a table: which rows are held out, from the user's options or from the data."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rachel.core.validation import format_suggestion, validate_choice
from rachel.errors import RachelError
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.dependence import (
    Dependence,
    DependenceDetector,
    create_groups,
    create_time_order,
    find_time_orders,
    has_integer_codes,
)
from rachel.tables.automl.fitted import Scope
from rachel.tables.automl.search import Problem
from rachel.tables.automl.splitting import (
    GROUP,
    RANDOM,
    TIME,
    Split,
    assign_folds,
    estimate_repeat_rate,
    split_by_time,
    split_units,
)
from rachel.tables.io.options import LINE, normalize_name
from rachel.tables.schema.columns import CATEGORY, IGNORED, NUMBER, Column
from rachel.tables.schema.inference import apply_schema, infer_schema
from rachel.tables.schema.table import Table

AUTO = "auto"
_MAX_IGNORED_KEYS = 20
_MAX_SCOPE_KEYS = 100_000


@dataclass
class Scheme:
    random_split: Split
    split: Split  # of the reported score
    group: Dependence | None = None
    time: Dependence | None = None

    def describe(self) -> str:
        """Return what the held-out rows of `split` represent."""
        parts = []
        if self.time:
            parts.append(f"later rows (by {', '.join(map(repr, self.time.columns)) or 'the order of the table'})")
        if self.group:
            parts.append(f"new groups (by {', '.join(map(repr, self.group.columns))})")
        return " of ".join(parts) or "random rows"

    def create_scope(self, problem: Problem) -> Scope | None:
        """Return None unless the inputs show whether a row belongs to the training groups or period."""
        dependence, kinds = self.group or self.time, {column.name: column.kind for column in problem.columns}
        if not dependence or not dependence.columns or not set(dependence.columns) <= set(kinds):
            return None
        if dependence.kind == TIME:
            scope = Scope(dependence.columns, [], dependence.coefficients)
            times = scope.compute_times(problem.values)
            return scope._replace(keys=[float(np.nanmin(times)), float(np.nanmax(times))])
        cells = problem.values[dependence.columns[0]]
        keys = cells.drop_nulls().unique().sort().to_list()
        # A new entity can share a measured attribute with a known one, but not a label or a code.
        is_code = dependence.is_identifier or cells.dtype == pl.String or has_integer_codes(cells)
        is_usable = is_code and len(dependence.columns) == 1 and len(keys) <= _MAX_SCOPE_KEYS and not self.time
        return Scope(dependence.columns, keys, []) if is_usable else None


def find_column(table: Table, parameter: str, reference: str) -> str:
    """Return the name of an input or ignored column. In a file, letter case is ignored and a number is accepted."""
    names, reference = [column.name for column in table.columns], str(reference)
    matches = [name for name in table.names if name == reference]
    if table.options.source != "frame":
        matches += [name for name in table.names if normalize_name(name) == normalize_name(reference)]
        matches += [name for number, name in enumerate(table.names, 1) if str(number) == reference.strip()]
    option = table.options.format_option(parameter, reference, f"--{parameter} {reference!r}")
    if not matches:
        raise RachelError(f"{option} names no column. {format_suggestion(reference, names)}")
    if matches[0] not in names:
        raise RachelError(f"{option} cannot be the target.")
    return matches[0]


def parse_key_column(table: Table, name: str) -> tuple[Column, pl.Series]:
    """Return the description and the values of a column, even if the model ignores it."""
    if name in table.values.columns:
        return next(column for column in table.columns if column.name == name), table.values[name]
    cells = table.cells[[name, LINE]]
    (column,) = infer_schema(cells, table.options)
    if column.kind == IGNORED:
        is_number = cells[name].dtype.is_numeric() and cells[name].cast(pl.Float64).abs().lt(2**53).all()
        if cells[name].dtype == pl.String:
            is_number = cells[name].str.contains(r"^-?\d{0,15}$").all()
        column = Column(name, NUMBER if is_number else CATEGORY)
    return column, apply_schema(cells, [column], table.options)[name]


def choose_scheme(
    table: Table, mask: Array, problem: Problem, units: Array, split: str, group: str | None, time: str | None
) -> Scheme:
    """`mask` selects the rows of `table` that `problem` holds, and `units` keeps its duplicates together."""
    validate_choice("split", split, (AUTO, RANDOM, TIME))
    format_option = table.options.format_option
    if split == RANDOM and (group is not None or time is not None):
        option = format_option("split", RANDOM, "--split random")
        raise RachelError(f"{option} cannot be combined with a group or time column.")
    classes = problem.y if problem.class_count else None
    random_split = _require_usable(split_units(RANDOM, units, classes, problem.seed), classes)
    random_split = random_split._replace(repeat_rate=estimate_repeat_rate(units))
    scheme = Scheme(random_split, random_split)
    if split == RANDOM:
        return scheme
    if group is not None:
        name = find_column(table, "group", group)
        scheme.group = create_groups(parse_key_column(table, name)[1].filter(mask).to_frame(), is_identifier=True)
    if time is not None:
        column, cells = parse_key_column(table, find_column(table, "time", time))
        if column.kind == CATEGORY:
            raise RachelError(f"The time column {column.name!r} must hold dates or numbers.")
        scheme.time = create_time_order(cells.filter(mask).to_frame(), {column.name: 1.0})
    elif split == TIME:
        row_order = Dependence(TIME, [], np.unique(units, return_inverse=True)[1])
        scheme.time = [*find_time_orders(*_get_key_columns(table, mask)), row_order][0]
    if scheme.group or scheme.time:
        return replace(scheme, split=_require_usable(_create_split(scheme, classes, problem.seed), classes))
    detector = DependenceDetector(
        problem.columns, *_get_key_columns(table, mask), problem.y, problem.class_count, units
    )
    if dependence := detector.detect():
        detected = replace(scheme, group=dependence) if dependence.kind == GROUP else replace(scheme, time=dependence)
        # A table that is ordered by class has no earlier rows to learn the later classes from.
        if dependent_split := _keep_usable_folds(_create_split(detected, classes, problem.seed), classes):
            return replace(detected, split=dependent_split)
    return scheme


def _get_key_columns(table: Table, mask: Array) -> tuple[list[Column], pl.DataFrame]:
    columns, values = list(table.inputs), table.values
    for name in [column.name for column in table.columns if column.name not in values.columns][:_MAX_IGNORED_KEYS]:
        with suppress(RachelError):  # an ignored column need not be readable
            column, cells = parse_key_column(table, name)
            columns, values = [*columns, column], values.with_columns(cells)
    return columns, values.filter(mask)


def _create_split(scheme: Scheme, classes: Array | None, seed: int) -> Split:
    for dependence in filter(None, (scheme.group, scheme.time)):
        if dependence.codes.max() < 2:
            raise RachelError(
                f"The {dependence.kind} column {dependence.columns[0]!r} needs at least 3 distinct values."
            )
    if not scheme.time:
        assert scheme.group
        return split_units(GROUP, scheme.group.codes, classes, seed)
    split = split_by_time(scheme.time.codes)
    if not scheme.group:
        return split
    # Train on the earlier rows of two thirds of the groups, and score the later rows of the others.
    is_new = assign_folds(scheme.group.codes, None, 3, np.random.default_rng(seed)) == 0
    development, test = split.development[~is_new[split.development]], split.test[is_new[split.test]]
    folds = [(training[~is_new[training]], validation[is_new[validation]]) for training, validation in split.folds]
    return Split(GROUP, development, test, folds, scheme.group.codes)


def _keep_usable_folds(split: Split, classes: Array | None) -> Split | None:
    folds = [
        (training, validation)
        for training, validation in split.folds
        if len(training) and len(validation) and (classes is None or len(np.unique(classes[training])) > 1)
    ]
    return split._replace(folds=folds) if folds and len(split.test) else None


def _require_usable(split: Split, classes: Array | None) -> Split:
    if usable := _keep_usable_folds(split, classes):
        return usable
    raise RachelError(f"The {split.kind} split leaves too few rows to train and test on, or only one class.")
