"""Detection of dependent rows: repeated entities, and order in time.

Cheap statistics propose candidates. A candidate is accepted if a small extra-trees model scores clearly lower on
held-out groups, or on later rows, than on the same rows under a random split.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from rachel.tables.automl.arrays import Array
from rachel.tables.automl.encoding import Encoder
from rachel.tables.automl.splitting import GROUP, TIME, assign_folds, factorize_rows
from rachel.tables.schema.columns import CATEGORY, DATE, NUMBER, Column

_MIN_ROWS = 60
_MIN_GROUPS = 10
_MIN_SCORE_GAP = 0.05  # in R², or in the Brier skill score
_MIN_Z_SCORE = 3.0
_PROBE_ROWS = 4000
_PROBE_FOLDS = 3
_MAX_PROBE_VALUES = 400_000
_MAX_SCREENED_COLUMNS = 60
_ENTITY_NAME = re.compile(
    r"(^|_)(id|uuid|key)(_|$)|(^|_)(customer|client|user|patient|subject|participant|person|speaker|student|employee"
    r"|player|member|account|household|device)(_?(id|no|nr|number|code|name))?$"
)
_TIME_NAME = re.compile(r"(^|_)(time|timestamp|date|datetime|epoch|year|quarter|month|week|day|period|step)(_|$)|^t$")
# Columns that together hold a date, and their lengths in minutes. Each length exceeds the range of the next column.
_CALENDAR_PARTS = {"year|yr": 535_680, "month|mnth": 44_640, "day": 1440, "hour|hr": 60, "minute": 1}


@dataclass
class Dependence:
    kind: str  # GROUP or TIME
    columns: list[str]  # empty for the order of the rows
    codes: Array  # each row's group, or the rank of its time
    coefficients: list[float] = field(default_factory=list)  # time = coefficients @ columns
    is_identifier: bool = False  # whether the group column names the entity, rather than being one of its attributes
    probes_key: bool = False  # whether the probe reads a group column that is no identifier
    min_gap: float = _MIN_SCORE_GAP


def create_groups(keys: pl.DataFrame, is_identifier: bool = False) -> Dependence:
    """A row whose key is missing is a group of its own."""
    is_missing = keys.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()
    codes = np.where(is_missing, keys.height + np.arange(keys.height), factorize_rows(keys))
    return Dependence(GROUP, keys.columns, np.unique(codes, return_inverse=True)[1], is_identifier=is_identifier)


def create_time_order(values: pl.DataFrame, coefficients: Mapping[str, float]) -> Dependence:
    """A row whose time is missing counts as earliest, so it is only trained on."""
    times = sum(coefficient * values[name].to_numpy() for name, coefficient in coefficients.items())
    ranks = np.unique(np.nan_to_num(times, nan=-np.inf), return_inverse=True)[1]
    return Dependence(TIME, list(coefficients), ranks, list(coefficients.values()))


def has_integer_codes(cells: pl.Series) -> bool:
    """Return whether the values are integers that fill at least half of their range."""
    values = cells.drop_nulls().unique().to_numpy()
    return bool((values == values.round()).all() and np.ptp(values) < 2 * len(values))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower().strip("_")


def find_time_orders(columns: Sequence[Column], values: pl.DataFrame) -> list[Dependence]:
    """Return the orders in time that the columns suggest, most plausible first."""
    dates = [column.name for column in columns if column.kind == DATE]
    dates.sort(key=lambda name: -_compute_monotonicity(values[name]))
    candidates: list[dict[str, float]] = [{name: 1.0} for name in dates]
    numbers = {_normalize_name(column.name): column.name for column in columns if column.kind == NUMBER}
    calendar: dict[str, float] = {}
    for pattern, minutes in _CALENDAR_PARTS.items():
        if not (matches := [name for key, name in numbers.items() if re.fullmatch(pattern, key)]):
            break
        calendar[matches[0]] = float(minutes)
    if len(calendar) > 1:
        candidates.append(calendar)
    for key, name in numbers.items():
        cells = values[name].drop_nulls()
        is_year = cells.is_between(1800, 2100).all() and (cells == cells.round()).all()
        is_unix_time = any(cells.is_between(0.6 * scale, 2.5 * scale).all() for scale in (1e9, 1e12))
        is_time = is_year or is_unix_time or _TIME_NAME.search(key)
        is_ordered = (is_unix_time and _TIME_NAME.search(key)) or _compute_monotonicity(cells) > 0.8
        if is_time and is_ordered and not (len(calendar) > 1 and name in calendar):
            candidates.append({name: 1.0})
    orders = [create_time_order(values, coefficients) for coefficients in candidates]
    return [order for order in orders if order.codes.max() >= 3]


def _compute_monotonicity(cells: pl.Series) -> float:
    """Return the fraction of the changes between consecutive rows that have the more frequent sign."""
    changes = np.diff(cells.drop_nulls().to_numpy())
    rises, falls = int((changes > 0).sum()), int((changes < 0).sum())
    return max(rises, falls) / max(rises + falls, 1)


def _is_time_series(inputs: pl.DataFrame, y: Array) -> bool:
    """Return whether the target and most numeric inputs change slowly from row to row, without being sorted."""
    numbers = [column.drop_nulls().to_numpy() for column in inputs if column.dtype != pl.String]
    if any(_compute_monotonicity(pl.Series(values)) == 1 for values in [y, *numbers]):
        return False
    ratios = [np.mean(np.diff(values) ** 2) / (2 * values.var()) for values in [y, *numbers] if values.var() > 0]
    return len(ratios) > 1 and ratios[0] < 0.5 and np.median(ratios[1:]) < 0.15  # 1 - lag-1 autocorrelation


@dataclass
class DependenceDetector:
    inputs: list[Column]
    key_columns: list[Column]  # the inputs, and ignored columns
    values: pl.DataFrame
    y: Array
    class_count: int
    units: Array  # of duplicates

    def detect(self) -> Dependence | None:
        """Return the most plausible candidate with a significant score gap, unless another has a far larger gap."""
        rows = np.sort(np.unique(self.units, return_index=True)[1])
        if len(rows) < _MIN_ROWS:
            return None
        candidates = find_time_orders(self.key_columns, self.values)[:2]
        if not candidates and _is_time_series(self.values.select(pl.nth(self._get_input_indices())), self.y):
            candidates.append(Dependence(TIME, [], np.unique(self.units, return_inverse=True)[1]))
        groups = self._find_groups(rows)
        identifiers = [group for group in groups if group.is_identifier]
        best, best_gap = None, 0.0
        for candidate in [*identifiers, *candidates, *groups[len(identifiers) :]]:
            is_same_kind = best is not None and best.kind == candidate.kind
            if is_same_kind and candidate.kind == GROUP and not candidate.is_identifier:
                break  # any attribute of the entity, such as its age, would show a gap too
            factor = 1.2 if is_same_kind else 2
            if (gap := self._measure_gap(candidate, rows)) > max(factor * best_gap, candidate.min_gap):
                best, best_gap = candidate, gap
        return best

    def _get_input_indices(self) -> list[int]:
        return [self.values.get_column_index(column.name) for column in self.inputs]

    def _find_groups(self, rows: Array) -> list[Dependence]:
        """Return up to three groupings: identifiers, then keys that a row tends to share with its nearest neighbor."""
        if len(self.key_columns) < 2:
            return []
        identifiers: list[Dependence] = []
        attributes: list[Dependence] = []
        others: list[Dependence] = []
        for column in self.key_columns:
            cells = self.values[column.name].gather(rows).drop_nulls()
            group_count = cells.n_unique()
            if not _MIN_GROUPS <= group_count <= 0.85 * len(cells):
                continue
            if (cells.unique_counts() / len(cells)).pow(2).sum() > 1.2 / _MIN_GROUPS:  # a few groups dominate
                continue
            is_named = _ENTITY_NAME.search(_normalize_name(column.name))
            has_small_groups = column.kind == CATEGORY and group_count >= max(100, len(cells) / 30)
            is_code = column.kind == CATEGORY or has_integer_codes(cells)
            if is_named or has_small_groups:
                identifiers.append(create_groups(self.values[[column.name]], is_identifier=True))
            elif column.kind != CATEGORY and group_count >= 100 and self._has_target_ties(column.name, rows):
                attributes.append(replace(create_groups(self.values[[column.name]]), probes_key=True))
            elif (is_code or group_count >= 3 * _MIN_GROUPS) and len(others) < _MAX_SCREENED_COLUMNS:
                others.append(create_groups(self.values[[column.name]]))
        composite = self._find_composite_key(rows)
        if composite and composite.columns not in [other.columns for other in identifiers + attributes + others]:
            others.append(composite)
        agreements = list(self._measure_neighbor_agreement(others, rows))
        # An entity's attributes agree as often as its key does, so the finest key with a high agreement is first.
        threshold = 0.7 * max(agreements, default=0)
        pairs = sorted(
            zip(others, agreements, strict=True), key=lambda pair: (pair[1] < threshold, -pair[0].codes.max())
        )
        ranked = [
            candidate if agreement > 0.8 else replace(candidate, min_gap=2 * _MIN_SCORE_GAP)
            for candidate, agreement in pairs
            if agreement > 0
        ]
        finest = sorted([*attributes, *ranked[:1]], key=lambda candidate: -candidate.codes.max())
        return [*identifiers[:2], *finest[:2], *ranked[1:2]][:3]

    def _has_target_ties(self, name: str, rows: Array) -> bool:
        """Return whether the target differs far less between equal values of a number than between adjacent ones."""
        rows = np.random.default_rng(0).permutation(rows)
        keys = self.values[name].to_numpy()[rows]
        order = np.argsort(keys, kind="stable")[: np.isfinite(keys).sum()]
        changes, is_tie = np.diff(self.y[rows][order]), np.diff(keys[order]) == 0
        distances = changes != 0 if self.class_count else changes**2
        return bool(distances[is_tie].mean() < 0.5 * distances[~is_tie].mean())

    def _find_composite_key(self, rows: Array) -> Dependence | None:
        """Find attributes that identify an entity together: each agrees far more often where the earlier ones do."""
        rows = rows[: 5 * _PROBE_ROWS]
        columns = [column.name for column in self.inputs[:_MAX_SCREENED_COLUMNS]]
        codes = {name: self.values[name].gather(rows).rank("dense").fill_null(0).to_numpy() for name in columns}
        codes = {name: values for name, values in codes.items() if values.max() <= 0.6 * len(rows)}

        def count_pairs(keys: Array) -> int:
            counts = np.unique(keys, return_counts=True)[1]
            return int((counts * (counts - 1)).sum())

        chance = {name: count_pairs(values) / (len(rows) * (len(rows) - 1)) for name, values in codes.items()}
        for start in sorted(chance, key=chance.__getitem__)[:3]:
            names, key, agreement = [start], codes[start].astype(np.int64), 0.0
            while len(names) < min(len(codes), 6) and (pair_count := count_pairs(key)) >= len(rows) / 2:
                joint = {name: key * (len(rows) + 1) + codes[name] for name in codes if name not in names}
                kappas = {
                    name: (count_pairs(keys) / pair_count - chance[name]) / (1 - chance[name] + 1e-9)
                    for name, keys in joint.items()
                }
                name = max(kappas, key=kappas.__getitem__)
                if kappas[name] < max(0.03, agreement / 2):
                    break
                names, key, agreement = [*names, name], np.unique(joint[name], return_inverse=True)[1], kappas[name]
            is_composite = key.max() > 1.5 * codes[start].max()
            if agreement > 0.6 and 3 * _MIN_GROUPS <= key.max() <= 0.6 * len(rows):
                return create_groups(self.values[names if is_composite else [start]])
        return None

    def _measure_neighbor_agreement(self, candidates: list[Dependence], rows: Array) -> Iterator[float]:
        """Yield Cohen's kappa for a row and its nearest neighbor having the same key, or 0 if it is unremarkable.

        The distance excludes a key of one column.
        """
        rng = np.random.default_rng(0)
        for candidate in candidates:
            sample = self._sample_rows(candidate, rows, _PROBE_ROWS // 2)
            codes, queries = candidate.codes[sample], rng.permutation(len(sample))[:200]
            matrix = self._encode(candidate, sample)
            distances = (matrix**2).sum(axis=1) - 2 * matrix[queries] @ matrix.T
            distances += 1e-4 * rng.random(len(sample), np.float32)  # the order of the file must not break ties
            distances[np.arange(len(queries)), queries] = np.inf
            agreement = (codes[distances.argmin(axis=1)] == codes[queries]).mean()
            chance = (np.bincount(codes)[codes] - 1).mean() / len(codes)
            kappa = (agreement - chance) / (1 - chance)
            yield kappa if kappa > 0.7 or (agreement > 10 * chance and kappa > 0.05) else 0.0

    def _sample_rows(self, candidate: Dependence, rows: Array, row_count: int) -> Array:
        """Sample whole groups if they are small, so that the sample keeps each entity's repetitions."""
        rng, codes = np.random.default_rng(0), candidate.codes[rows]
        if candidate.kind == GROUP:
            group_count = max((codes.max() + 1) * row_count // len(rows), 5 * _MIN_GROUPS)
            rows = rows[rng.permutation(codes.max() + 1)[codes] < group_count]
        return np.sort(rng.permutation(rows)[:row_count])

    def _encode(self, candidate: Dependence, rows: Array) -> Array:
        """A category that merely predicts the target is no entity, so a key that is not an identifier is excluded."""
        is_excluded = candidate.kind == GROUP and len(candidate.columns) == 1
        is_excluded = is_excluded and not (candidate.is_identifier or candidate.probes_key)
        columns = [column for column in self.inputs if not (is_excluded and column.name in candidate.columns)]
        columns = columns[: _MAX_PROBE_VALUES // len(rows)]
        values = self.values[rows]
        matrix = Encoder.fit(columns, values).transform(values) if columns else np.zeros((len(rows), 1))
        return matrix.astype(np.float32)

    def _measure_gap(self, candidate: Dependence, rows: Array) -> float:
        """Return the probe's score under a random split minus that under the candidate, or 0 if not significant."""
        from sklearn.ensemble import ExtraTreesRegressor

        rng, rows = np.random.default_rng(0), self._sample_rows(candidate, rows, _PROBE_ROWS)
        matrix, codes, y = self._encode(candidate, rows), candidate.codes[rows], self.y[rows]
        if self.class_count:
            targets = (y[:, None] == np.argsort(-np.bincount(y))[:30]).astype(float)
        else:
            targets = np.clip(y, *np.quantile(y, [0.01, 0.99]))[:, None]
            targets = (targets - targets.mean()) / (targets.std() or 1)

        feature_count = min(max(round(0.4 * matrix.shape[1]), 4), matrix.shape[1])

        def compute_errors(fold_indices: Array) -> Array:
            """Return each row's squared error when its fold is held out. Fold -1 is only trained on."""
            errors = np.zeros(len(rows))
            for fold in np.unique(fold_indices[fold_indices >= 0]):
                is_test = fold_indices == fold
                probe = ExtraTreesRegressor(12, max_features=feature_count, min_samples_leaf=2, random_state=0)
                predicted = probe.fit(matrix[~is_test], targets[~is_test].squeeze()).predict(matrix[is_test])
                errors[is_test] = ((predicted.reshape(-1, targets.shape[1]) - targets[is_test]) ** 2).sum(axis=1)
            return errors

        if candidate.kind == TIME:
            fold_indices = np.where(codes > np.quantile(codes, 2 / 3, method="lower"), 0, -1)
        else:
            fold_indices = assign_folds(codes, None, _PROBE_FOLDS, rng)
        is_scored = fold_indices >= 0
        if is_scored.sum() < _MIN_ROWS // 4 or len(np.unique(fold_indices)) < 2:
            return 0.0
        gaps = (compute_errors(fold_indices) - compute_errors(rng.permutation(len(rows)) % _PROBE_FOLDS))[is_scored]
        # The null hypothesis is that rows are independent, so the standard error treats them as such.
        if gaps.mean() <= _MIN_Z_SCORE * gaps.std() / len(gaps) ** 0.5:
            return 0.0
        return float(gaps.mean() / max(targets[is_scored].var(axis=0).sum(), 0.1 * targets.var(axis=0).sum()))
