"""Spellings of category labels: which ones denote the same label, and how new cells map to the training spelling."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rachel.tables.schema.numbers import normalize_width

# Spreadsheets translate booleans into the user's language.
BOOLEAN_VALUES = dict.fromkeys(["true", "wahr", "vrai", "verdadero", "vero", "waar"], "1.0") | dict.fromkeys(
    ["false", "falsch", "faux", "falso", "onwaar"], "0.0"
)
_BINARY_LABELS = {"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"}, {"male", "female"}, {"m", "f"}
_REGION_CODES = {"EU", "AS", "AF", "SA", "OC", "EMEA", "APAC", "LATAM"}
_SIGNIFICANCE_LEVEL = 1e-4
_MIN_SPELLING_ROWS = 5
_MAX_TESTED_ROWS = 5000
_MAX_SOURCE_COUNT = 20
_MAX_PERIOD = 12


def normalize_spacing(cells: pl.Series) -> pl.Series:
    """Normalize Unicode and whitespace, and remove the apostrophe that escapes a spreadsheet formula."""
    cells = normalize_width(cells).str.normalize("NFC")
    return cells.str.replace_all(r"\s\s+|[^\S ]", " ").str.replace(r"^'([-+=@])", "$1")


def normalize_values(cells: pl.Series) -> pl.Series:
    """Give one spelling to each number (1, 1.0, 01) and each date (with or without a time of 00:00:00)."""
    text = pl.col("text").str.replace(r"^(\d{4}-\d\d-\d\d)[T ]00:00(?::00(?:\.0+)?)?$", "$1")
    number = text.str.replace(r",(\d\d?|\d{4,})$", ".$1").cast(pl.Float64, strict=False)
    # Float64 would merge distinct integers of more than 15 digits.
    key = pl.when(number.abs() < 1e15).then(number.cast(pl.String)).otherwise(text)
    return normalize_spacing(cells).to_frame("text").select(key).to_series()


def _normalize_values_and_case(cells: pl.Series) -> pl.Series:
    return normalize_values(cells).str.to_lowercase()


def _normalize_booleans(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=normalize_values(cells))


def match_labels(spellings: pl.Series, labels: Sequence[str], case_sensitive: bool) -> pl.Series:
    """Return the label that each spelling denotes, or null. The strictest comparison with a unique match decides."""
    known = pl.Series(labels, dtype=pl.String)
    matches = pl.Series([None] * len(spellings), dtype=pl.String)
    normalizers = [normalize_spacing, normalize_values, _normalize_booleans]
    if not case_sensitive:
        normalizers += [lambda cells: normalize_spacing(cells).str.to_lowercase(), _normalize_values_and_case]
    for normalize in normalizers if labels else ():
        keys = normalize(known)
        unique = keys.is_unique()
        candidates = normalize(spellings).replace_strict(
            keys.filter(unique), known.filter(unique), default=None, return_dtype=pl.String
        )
        matches = matches.zip_with(matches.is_not_null(), candidates)
    return matches


def merge_spellings(cells: pl.Series, normalize: Callable[[pl.Series], pl.Series]) -> dict[str, str]:
    """Map each spelling to the most frequent one with the same normalized form. Omit those that map to themselves."""
    labels = sort_by_frequency(cells)
    if (keys := normalize(labels)).is_unique().all():
        return {}
    pairs = pl.DataFrame({"label": labels, "key": keys}).select("label", mode=pl.col("label").first().over("key"))
    return dict(pairs.filter(pl.col("label") != pl.col("mode")).iter_rows())


def sort_by_frequency(cells: pl.Series) -> pl.Series:
    """Return the distinct non-null values, most frequent first."""
    counts = cells.alias("label").drop_nulls().value_counts()
    return counts.sort(["count", "label"], descending=[True, False])["label"]


def is_code_among(marker: str, labels: Sequence[str], marks_missing_numbers: bool) -> bool:
    """Return whether the missing-value marker `marker` is a code like the other labels: NA among EU and AS."""
    if marker.lower() != "na":
        return False
    if len(_REGION_CODES & {label.upper() for label in labels}) >= min(max(len(labels), 1), 2):
        return True
    codes = [label for label in labels if len(label) == 2 and _get_style(label) == _get_style(marker)]
    codes = [code for code in codes if code.isalpha() and code.lower() not in ("no", "ok")]
    return not marks_missing_numbers and len(codes) >= max(2, len(labels) / 2)


def are_distinct_labels(cells: pl.Series, merges: dict[str, str], get_features: Callable[[], pl.DataFrame]) -> bool:
    """Return whether the data distinguishes the spellings that `merges` would merge.

    `get_features` returns the table's other columns, as Float64 or lower-case String.
    """
    spellings = {*merges, *merges.values()}
    if {label.lower() for label in merges.values()} <= {"yes", "true", "false"}:
        return False
    groups = cells.replace(merges)
    group_labels = {label.lower() for label in groups.drop_nulls().unique()}
    if any(pair <= group_labels and len(group_labels) <= 4 for pair in _BINARY_LABELS):
        return False
    if len(merges) > 5 and all(len(label) == 1 for label in spellings):  # an alphabet
        return True
    # Lower, upper and title case of a word, and formats of a number, are what people and programs vary.
    has_word = any((len(label) > 2 and len(set(label.lower())) > 1) or label[0].isdigit() for label in spellings)
    is_reformatted = has_word and all(
        label in (label.lower(), label.upper(), label.title(), label.capitalize())
        or (label not in merges and label[0].isupper() and len(label) > 4)  # a name such as McDonald
        for label in spellings
    )
    if not is_reformatted and len(group_labels) == 1:  # merging would leave a constant column
        return True
    if _spelling_follows_row_order(cells, groups, spellings):
        return False
    rows = cells.is_in(spellings).arg_true().to_numpy()
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_TESTED_ROWS])
    cells, groups, features = cells[rows], groups[rows], [column[rows] for column in get_features()]
    if is_reformatted and _style_follows_source(cells, groups, features):
        return False
    return _compute_p_value(cells, groups, features) < _SIGNIFICANCE_LEVEL


def _spelling_follows_row_order(cells: pl.Series, groups: pl.Series, spellings: set[str]) -> bool:
    """Return whether the labels are in no regular order, but their spellings switch once or alternate periodically.

    The row order then explains the spelling, and any association with a sorted or periodic column is spurious.
    """
    periods = range(2, _MAX_PERIOD + 1)
    if any(cells[period:].equals(cells[:-period]) for period in {*periods, cells.n_unique()}):
        return False
    rows = pl.DataFrame({"spelling": cells, "group": groups}).with_row_index().filter(cells.is_in(spellings))
    run_count = rows.sort("group", "index")["spelling"].rle().len()
    if run_count == len(spellings) and rows["group"].rle().len() > 2 * len(spellings):
        return True
    phases = (rows.select("group", "spelling", pl.col("index") % period).unique() for period in periods)
    return any(len(phase) <= len(rows) / 3 and phase.drop("spelling").is_unique().all() for phase in phases)


def _get_style(label: str) -> int:
    """Return an integer that identifies the letter case and the number format."""
    return hash((label.islower(), label.isupper(), label.endswith(".0"), label.startswith("0")))


def _style_follows_source(cells: pl.Series, groups: pl.Series, features: list[pl.Series]) -> bool:
    """Return whether the style is constant in blocks of rows, or is a function of one column across several labels.

    Both indicate a table merged from sources with different conventions.
    """
    styles = pl.Series([_get_style(cell) for cell in cells])
    if 1 < styles.rle().len() <= max(styles.n_unique() + 1, len(cells) / 50):
        return True
    return groups.n_unique() > 1 and any(
        1 < column.n_unique() == pl.DataFrame({"source": column, "style": styles}).n_unique() <= _MAX_SOURCE_COUNT
        for column in features
    )


def _compute_p_value(cells: pl.Series, groups: pl.Series, features: list[pl.Series]) -> float:
    """Test that, within each group, the spelling is independent of every feature.

    For each feature, the Kruskal-Wallis statistics (n - 1) * R² of the groups are summed. The smallest p-value gets
    a Bonferroni correction.
    """
    from scipy.special import chdtrc

    matrix = _encode_features(features, len(cells))
    statistics, degrees = np.zeros((2, matrix.shape[1]))
    rows = pl.DataFrame({"spelling": cells, "group": groups}).with_row_index()
    for _, group in rows.filter(pl.len().over("spelling") >= _MIN_SPELLING_ROWS).group_by("group"):
        _, indices, counts = np.unique(group["spelling"].to_numpy(), return_inverse=True, return_counts=True)
        values = matrix[group["index"].to_numpy()]
        # The chi-squared approximation fails for a feature that is nearly constant.
        is_testable = (values != np.median(values, axis=0)).mean(axis=0) >= 0.1
        values = values[:, is_testable] - values[:, is_testable].mean(axis=0)
        between = ((np.eye(len(counts))[indices].T @ values) ** 2 / counts[:, None]).sum(axis=0)
        statistics[is_testable] += (len(values) - 1) * between / (values**2).sum(axis=0)
        degrees[is_testable] += len(counts) - 1
    p_values = chdtrc(degrees[degrees > 0], statistics[degrees > 0])
    return float(p_values.min() * len(p_values)) if len(p_values) else 1.0


def _encode_features(features: list[pl.Series], row_count: int) -> NDArray[np.float64]:
    """Return the ranks of numbers, indicators of frequent labels, and the ranks of the first number's residuals.

    The residuals of a linear regression on the other columns reveal an effect that those columns would mask.
    """
    numbers = [column.fill_null(strategy="mean").fill_null(0) for column in features if column.dtype != pl.String]
    indicators = [
        column.eq_missing(label)
        for column in features
        if column.dtype == pl.String
        for label in sort_by_frequency(column).head(10)
    ]
    if numbers and row_count > 2 * (len(numbers) + len(indicators)):
        design = np.column_stack([np.ones(row_count), *numbers[1:], *indicators])
        response = numbers[0].to_numpy()
        residuals = response - design @ np.linalg.lstsq(design, response)[0]
        if residuals.std() > 1e-9 * np.abs(response).max():  # rounding errors are not independent of the row
            numbers.append(pl.Series(residuals))
    return np.column_stack([np.zeros(row_count), *(column.rank() for column in numbers), *indicators])
