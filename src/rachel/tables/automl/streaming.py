"""Batch-wise prediction, evaluation and incremental training, for files of any size."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from rachel.core.files import PathLike
from rachel.core.validation import format_suggestion
from rachel.errors import RachelError
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.conformal import DEFAULT_COVERAGE, validate_coverage
from rachel.tables.automl.fitted import MISSING, OUT_OF_RANGE, UNSEEN, FittedTable, format_warnings
from rachel.tables.automl.scores import REGRESSION, Scores, compute_test_scores, describe_untested_classes
from rachel.tables.io.layout import deduplicate_names
from rachel.tables.io.options import LINE, ReadOptions, normalize_name
from rachel.tables.io.reading import TableFile
from rachel.tables.io.writing import write_aligned_csv
from rachel.tables.schema.columns import DATE, Column, parse_columns
from rachel.tables.schema.formats import resolve_formats

_MAX_PROBLEM_NOTES = 20
_PROBLEM_NOTES = {
    UNSEEN: "{name!r} has an unseen label in {rows}, which counts as 'other'.",
    MISSING: "{name!r} is missing in {rows}, and was imputed as in training.",
    OUT_OF_RANGE: "{name!r} is outside its training range in {rows}.",
}


@dataclass
class StreamResult:
    row_count: int = 0
    notes: list[str] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)


def predict_file(
    model: FittedTable,
    path: PathLike,
    out: PathLike,
    options: ReadOptions | None = None,
    keep: Sequence[str] = (),
    coverage: float = DEFAULT_COVERAGE,
) -> StreamResult:
    """Write one row for each row of the file. A row that is blank or skipped has an empty prediction.

    The columns are `prediction`, each class's probability or `lower` and `upper`, `line`, `warning`, and `keep`.
    """
    validate_coverage(coverage)
    result, file = StreamResult(), _open_file(model, path, model.inputs, options)
    kept_names = [file.find_column(name) for name in keep]
    labels = pl.Series(model.label_texts, dtype=pl.String)

    def predict_batch(values: pl.DataFrame, cells: pl.DataFrame, warnings: pl.Series) -> pl.DataFrame:
        outputs, predicted, intervals = model.predict(values, coverage)
        columns: dict[str, object] = {"prediction": labels.gather(predicted) if model.labels else predicted}
        if model.labels:
            columns |= {f"probability_{label}": outputs[:, index].round(6) for index, label in enumerate(labels)}
        else:
            columns["lower"], columns["upper"] = (pl.Series(bound, nan_to_null=True) for bound in intervals.T)
        columns |= {LINE: cells[LINE], "warning": warnings}
        output_names = deduplicate_names(["prediction", "line", *kept_names])[2:]
        for name, kept_name in zip(output_names, kept_names, strict=True):
            columns[f"{name} (input)" if name in columns else name] = cells[kept_name]
        return pl.DataFrame(columns)

    batches = _iter_parsed_batches(model, file, model.inputs, result)
    with threadpool_limits(1, "blas") as limits:
        # As `get_thread_limit`, whose module imports Numba. Polars respects the CPU quota.
        thread_count = min(limits.get_original_num_threads()["blas"] or 1, pl.thread_pool_size())
        frames = _map_concurrently(predict_batch, batches, thread_count)
        write_aligned_csv(out, frames, file.omitted_rows, "line")
    if not model.labels and not model.predictor.calibration:
        result.notes.append("The model is from release 0.3.0 or earlier. Fit it again to get lower and upper.")
    return result


def _map_concurrently[*Arguments, Result](
    function: Callable[[*Arguments], Result], jobs: Iterable[tuple[*Arguments]], thread_count: int
) -> Iterator[Result]:
    """Yield the results in order. Few jobs are consumed in advance, so memory does not grow with their number."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(lambda job: function(*job), jobs, buffersize=thread_count + 1)


def evaluate_file(model: FittedTable, path: PathLike, options: ReadOptions | None = None) -> StreamResult:
    """Score the model on the file's labeled rows. A class that the model does not know has probability 0."""
    result = StreamResult()
    batches = [
        (values[model.target.name], model.predict(values, DEFAULT_COVERAGE))
        for values in _iter_labeled_batches(model, path, options, result)
    ]
    y, labels = model.encode_targets(pl.concat(targets for targets, _ in batches))
    outputs, predicted, intervals = map(np.concatenate, zip(*(predictions for _, predictions in batches), strict=True))
    if new_labels := labels[len(model.labels) :]:
        outputs = np.pad(outputs, [(0, 0), (0, len(new_labels))])
        result.notes.append(f"The model does not know these classes: {', '.join(map(repr, new_labels[:20]))}.")
    result.scores = compute_test_scores(outputs, predicted, y, [model.target.format_label(label) for label in labels])
    if model.predictor.calibration:
        result.scores["coverage"] = float(((intervals[:, 0] <= y) & (y <= intervals[:, 1])).mean())
    result.notes += describe_untested_classes(result.scores)
    return result


def update_model(model: FittedTable, path: PathLike, options: ReadOptions | None = None) -> StreamResult:
    """Train the model in place on the file's rows. Each batch is scored before the model is trained on it."""
    from rachel.tables.automl.updating import update_batch  # imports scikit-learn

    result = StreamResult()
    # The row count, the squared error or number correct, and the sums of (y - origin) and its square.
    totals, origin, class_count = np.zeros(4), 0.0, len(model.labels)
    for values in _iter_labeled_batches(model, path, options, result):
        y, predicted = model.encode_targets(values[model.target.name])[0], model.predict(values).values
        origin = origin if totals[0] else y[0]
        score_sum = ((predicted - y) ** 2).sum() if model.task == REGRESSION else (predicted == y).sum()
        totals += len(y), score_sum, (y - origin).sum(), ((y - origin) ** 2).sum()
        update_batch(model, values)
    _, mean_score, mean, mean_square = totals / totals[0]
    variance = mean_square - mean**2
    regression_scores = {"r2": 1 - mean_score / variance if variance > 0 else np.nan, "rmse": np.sqrt(mean_score)}
    result.scores = regression_scores if model.task == REGRESSION else {"accuracy": mean_score}
    result.notes += [f"Learned a new class, {text!r}." for text in model.label_texts[class_count:]]
    return result


def _iter_labeled_batches(
    model: FittedTable, path: PathLike, options: ReadOptions | None, result: StreamResult
) -> Iterator[pl.DataFrame]:
    target, columns, unlabeled_count = model.target.name, [*model.inputs, model.get_target_column()], 0
    for values, _, _ in _iter_parsed_batches(model, _open_file(model, path, columns, options), columns, result):
        unlabeled_count += values[target].null_count()
        if (labeled := values.filter(values[target].is_not_null())).height:
            yield labeled
    if unlabeled_count == result.row_count:
        raise RachelError(f"No row of {path} has a value for the target {target!r}.")
    if unlabeled_count:
        result.notes.append(f"Left out {_format_row_count(unlabeled_count)} where the target is missing.")


def _open_file(model: FittedTable, path: PathLike, columns: list[Column], options: ReadOptions | None) -> TableFile:
    options = options or ReadOptions()
    known_names = model.names if len(columns) > 1 else [columns[0].name]
    return TableFile(path, replace(options, missing=(*model.missing, *options.missing)), known_names)


def _iter_parsed_batches(
    model: FittedTable, file: TableFile, columns: list[Column], result: StreamResult
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame, pl.Series]]:
    """Yield `columns`, under their training names and parsed as in training, the file's own rows, and warnings."""
    problem_counts, batch_size = Counter[tuple[str, str]](), model.get_batch_size()

    def parse_batch(
        batch: pl.DataFrame, cells: pl.DataFrame, resolved_columns: list[Column]
    ) -> tuple[pl.DataFrame, pl.DataFrame, dict[tuple[str, str], Array]]:
        values = parse_columns(cells, resolved_columns, file.options)
        return batch, values, model.find_input_problems(values)

    for batch, values, problems in _map_concurrently(parse_batch, _iter_resolved_batches(model, file, columns), 1):
        problem_counts.update({key: int(mask.sum()) for key, mask in problems.items()})
        warnings = format_warnings(problems, values.height)
        result.row_count += values.height
        for start in range(0, values.height, batch_size):
            yield values.slice(start, batch_size), batch.slice(start, batch_size), warnings.slice(start, batch_size)
    if not result.row_count:
        raise RachelError(f"{file.path} has a header, but no rows of data.")
    result.notes += file.notes
    for (name, problem), count in problem_counts.most_common(_MAX_PROBLEM_NOTES):
        result.notes.append(_PROBLEM_NOTES[problem].format(name=name, rows=_format_row_count(count)))
    if (omitted_count := len(problem_counts) - _MAX_PROBLEM_NOTES) > 0:
        result.notes.append(f"{omitted_count:,} rarer warnings of these kinds are not listed here.")


def _iter_resolved_batches(
    model: FittedTable, file: TableFile, columns: list[Column]
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame, list[Column]]]:
    """Yield each batch, its cells under the training names, and `columns` with the file's number and date formats."""
    file_names = _match_columns(file, model, [column.name for column in columns]) | {LINE: LINE}
    for index, batch in enumerate(file.batches):
        cells = pl.DataFrame({name: batch[file_name] for name, file_name in file_names.items()})
        # A later batch may hold a column's first ambiguous date.
        unresolved = [column for column in columns if not index or (column.kind == DATE and column.day_first is None)]
        resolved = {column.name: column for column in resolve_formats(cells, unresolved, file.options, None, True)}
        columns = [resolved.get(column.name, column) for column in columns]
        yield batch, cells, columns


def _format_row_count(count: int) -> str:
    return f"{count:,} row{'s' if count > 1 else ''}"


def _match_columns(file: TableFile, model: FittedTable, names: list[str]) -> dict[str, str]:
    """Map each of the training `names` to the file's name for that column."""
    if not file.has_header:
        without_target = [name for name in model.names if name != model.target.name]
        for order in model.names, without_target, names:
            if len(order) == len(file.names) and set(names) <= set(order):
                return {name: file.names[order.index(name)] for name in names}
        raise RachelError(
            f"{file.path} has no header and {len(file.names)} columns. The model was fitted on {len(model.names)} "
            f"columns, or {len(without_target)} without the target, so a column is missing or extra."
        )
    by_key = {normalize_name(name): name for name in reversed(file.names)}
    matches = {name: name if name in file.names else by_key.get(normalize_name(name), "") for name in names}
    if absent := [name for name, match in matches.items() if not match]:
        hint = format_suggestion(absent[0], [name for name in file.names if name not in matches.values()])
        raise RachelError(
            f"{file.path} lacks the column{'s' if len(absent) > 1 else ''} {', '.join(map(repr, absent[:10]))}, "
            f"which the model needs. {hint if hint.startswith('Did') else ''}".strip()
        )
    return matches
