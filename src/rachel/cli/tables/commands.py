"""The table commands. Each imports its implementation when it runs, so that `--help` and input errors are fast."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from rachel.cli.options import File, Force, Json, Param, Report, Seed
from rachel.cli.outputs import OutputKind, check_default_output, check_output
from rachel.cli.settings import parse_pairs, parse_settings
from rachel.cli.tables.options import CaseSensitive, Data, Ignore, Kind, RowsOut, add_read_options
from rachel.core.files import check_writable, write_new_file
from rachel.errors import RachelError
from rachel.tables.io.options import LINE, ReadOptions, normalize_name

if TYPE_CHECKING:
    from types import ModuleType

    from numpy.typing import NDArray

    from rachel.tables.schema.table import Table

app = Typer()


@app.command()
@add_read_options
def fit(
    options: ReadOptions,
    data: Data,
    target: Annotated[str | None, Option(metavar="NAME|NUMBER", help="The column to predict.")] = None,
    ignore: Ignore = None,
    kind: Kind = None,
    case_sensitive: CaseSensitive = None,
    task: Annotated[str | None, Option(help="regression or classification. Left out, the target decides.")] = None,
    split: Annotated[str, Option(help="auto, random, or time to test on the latest rows.")] = "auto",
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Test on new values of a column, such as an ID.")
    ] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="Test on the latest rows by this column.")] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="What to optimize: r2, rmse, mae; log_loss, accuracy, balanced_accuracy, f1, auc."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="COLUMN", help="A column that holds each row's weight.")] = None,
    model: Annotated[
        str | None, Option(metavar="KIND", help="linear, polynomial, network or trees. Left out, all.")
    ] = None,
    degree: Annotated[int | None, Option(min=1, max=20, help="The polynomial's degree.")] = None,
    param: Param = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(metavar="FILE", help="Where to save. Left out, a new file here.")] = None,
    update: Annotated[Path | None, Option(metavar="FILE", help="Train a saved model on the rows of DATA.")] = None,
    report: Report = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Learn to predict one column of a table from the others."""
    from rachel.cli.output import print_outputs, show_spinner

    if update:
        fixed: dict[str, object] = {"ignore": ignore, "kind": kind, "task": task, "model": model, "degree": degree}
        fixed |= {"param": param, "group": group, "time": time, "metric": metric, "weight": weight}
        fixed |= {"report": report, "case-sensitive": case_sensitive, "ignore-case": case_sensitive is False}
        if name := next((name for name, value in fixed.items() if value), None):
            raise RachelError(f"--update keeps the model's configuration, so it takes no --{name}.")
        check_output(out, OutputKind.TABLE_MODEL, inputs=[data], force=force)
        if out is None:
            check_writable(update, data)
        return _update_model(update, data, target, options, out or update, json)
    if target is None:
        raise RachelError("Name the column to predict, with --target NAME or --target NUMBER.")
    _check_outputs(data, out, OutputKind.TABLE_MODEL, report, force)
    if out is None:
        check_default_output()
    parameters = parse_settings(param, "--param")
    if model in (None, "network") and degree is None and data.is_file():
        from rachel.tables.automl.precompilation import start_precompilation

        start_precompilation()  # before the slow imports
    table = _read_table(data, options, target, ignore, kind, case_sensitive)
    from rachel.tables.automl.model import fit_estimator
    from rachel.tables.automl.pipeline import FitSettings
    from rachel.tables.reporting import summarize_fit

    settings = FitSettings(task, model, degree, parameters, metric, split, group, time, weight, seed)
    with show_spinner("Trying") as set_status:
        estimator, result = fit_estimator(table, settings, set_status)
    if out:
        estimator.save(out)
    else:
        out = write_new_file(f"{data.stem}.rachel", estimator.save)
    title, summary = f"Predicting {result.model.target.name} from {data.name}", summarize_fit(result)
    print_outputs(
        title,
        summary,
        result.report,
        lambda: _import_figures().plot_fit(result),
        "The model is saved to",
        out=out,
        report=report,
        as_json=json,
    )


def _update_model(path: Path, data: Path, target: str | None, options: ReadOptions, out: Path, json: bool) -> None:
    from rachel.cli.output import print_json, print_line
    from rachel.reports.summary import format_number
    from rachel.tables.automl.model import TableModel
    from rachel.tables.automl.streaming import update_model

    estimator = _load_table_model(path, TableModel._from_state)
    model, name = estimator.fitted_, estimator.fitted_.target.name
    if target and normalize_name(target) not in (normalize_name(name), str(model.names.index(name) + 1)):
        raise RachelError(f"{path} predicts {name!r}, not {target!r}.")
    result = update_model(model, data, options)
    previous = path
    if out.exists() and out.samefile(path):
        previous = write_new_file(path.with_stem(f"{path.stem}-before-update"), partial(shutil.copy2, path))
    estimator.save(out)
    warnings = []
    if result.scores.get("r2", 0) < 0:
        warnings.append("The model predicted the new rows worse than their mean does. Check their units and columns.")
    if json:
        columns = {column.name: column.kind for column in model.inputs}
        fields = {"rows": result.row_count, "task": model.task, "columns": columns, "test": result.scores}
        return print_json(fields | {"notes": result.notes, "warnings": warnings, "out": out, "previous": previous})
    scores = ", ".join(f"{key.replace('r2', 'R²')} {format_number(value)}" for key, value in result.scores.items())
    print_line(f"Learned from {result.row_count:,} more rows.", "bold")
    for line in *result.notes, f"Before the update, it scored on them: {scores}.":
        print_line(line)
    for line in warnings:
        print_line(line, "yellow")
    print_line(f"The model is saved to {out}. The earlier model is kept in {previous}.")


@app.command()
@add_read_options
def predict(
    options: ReadOptions,
    file: File,
    data: Data,
    out: Annotated[Path, Option(metavar="OUT.csv", help="Where to write the predictions.")],
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy a column, such as an ID, to OUT.")] = None,
    coverage: Annotated[float, Option(help="The fraction of targets between lower and upper.")] = 0.9,
    force: Force = False,
    json: Json = False,
) -> None:
    """Apply a model from `rachel fit` to new rows."""
    from rachel.cli.output import print_json, print_line
    from rachel.tables.automl.fitted import FittedTable
    from rachel.tables.automl.streaming import predict_file

    model = _load_table_model(file, FittedTable.from_state)
    check_output(out, OutputKind.PREDICTIONS, inputs=[data, file], force=force)
    result = predict_file(model, data, out, options, keep or (), coverage)
    if json:
        return print_json({"rows": result.row_count, "task": model.task, "notes": result.notes, "out": out})
    noun = "prediction" if result.row_count == 1 else "predictions"
    for line in *result.notes, f"Wrote {result.row_count:,} {noun} of {model.target.name!r} to {out}.":
        print_line(line)


def evaluate_table_model(path: Path, data: Path, options: ReadOptions, json: bool) -> None:
    """Implement `rachel evaluate FILE --data DATA`."""
    from rachel.cli.output import print_json, print_summary
    from rachel.tables.automl.fitted import FittedTable
    from rachel.tables.automl.streaming import evaluate_file
    from rachel.tables.reporting import summarize_evaluation

    model = _load_table_model(path, FittedTable.from_state)
    result = evaluate_file(model, data, options)
    if json:
        fields = {"rows": result.row_count, "target": model.target.name, "task": model.task}
        return print_json(fields | {"test": result.scores, "notes": result.notes})
    print_summary(summarize_evaluation(model.target.name, result.scores, result.notes))


@app.command()
@add_read_options
def cluster(
    options: ReadOptions,
    data: Data,
    k: Annotated[int | None, Option("--k", "-k", min=1, help="How many clusters. Left out, it is suggested.")] = None,
    ignore: Ignore = None,
    kind: Kind = None,
    case_sensitive: CaseSensitive = None,
    seed: Seed = 0,
    out: RowsOut = None,
    report: Report = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Group a table's rows by k-means."""
    from rachel.cli.output import print_outputs
    from rachel.tables.automl.unsupervised import cluster_table
    from rachel.tables.reporting import summarize_clustering

    _check_outputs(data, out, OutputKind.CLUSTERS, report, force)
    result = cluster_table(_read_table(data, options, None, ignore, kind, case_sensitive), k, seed)
    if out:
        _write_columns(out, result.table, {"cluster": result.labels})
    title, summary = f"Clusters in {data.name}", summarize_clustering(result)
    print_outputs(
        title,
        summary,
        result.to_dict(),
        lambda: _import_figures().plot_clustering(result),
        "Each row's cluster is in",
        out=out,
        report=report,
        as_json=json,
    )


@app.command()
@add_read_options
def pca(
    options: ReadOptions,
    data: Data,
    components: Annotated[int | None, Option(min=1, help="How many. Left out, enough for 95% of the variance.")] = None,
    ignore: Ignore = None,
    kind: Kind = None,
    case_sensitive: CaseSensitive = None,
    out: RowsOut = None,
    report: Report = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Find the directions in which a table's rows vary most."""
    from rachel.cli.output import print_outputs
    from rachel.tables.automl.unsupervised import compute_components
    from rachel.tables.reporting import summarize_components

    _check_outputs(data, out, OutputKind.COMPONENTS, report, force)
    result = compute_components(_read_table(data, options, None, ignore, kind, case_sensitive), components)
    if out:
        scores = {f"component_{index + 1}": result.scores[:, index] for index in range(result.count)}
        _write_columns(out, result.table, scores)
    title, summary = f"Principal components of {data.name}", summarize_components(result)
    print_outputs(
        title,
        summary,
        result.to_dict(),
        lambda: _import_figures().plot_components(result),
        "Each row's scores are in",
        out=out,
        report=report,
        as_json=json,
    )


def _load_table_model[Model](path: Path, restore: Callable[[dict[str, Any]], Model]) -> Model:
    from rachel.core.serialization.model_file import load_as

    return load_as(path, "TableModel", "a model made by rachel fit", restore)


def _read_table(
    data: Path, options: ReadOptions, target: str | None, ignore: Ignore, kind: Kind, case_sensitive: bool | None
) -> Table:
    from rachel.tables.schema.table import read_table

    options = replace(options, case_sensitive=case_sensitive)
    return read_table(data, options, target, ignore or (), parse_pairs(kind, "--kind"))


def _check_outputs(data: Path, out: Path | None, out_kind: OutputKind, report: Path | None, force: bool) -> None:
    check_output(out, out_kind, inputs=[data], force=force)
    check_output(report, OutputKind.REPORT, inputs=[data, out], force=force)


def _write_columns(path: Path, table: Table, columns: dict[str, NDArray[Any]]) -> None:
    """Write one value of each column for each of the table's rows, aligned with the source file."""
    from rachel.tables.io.writing import write_aligned_csv

    write_aligned_csv(path, [table.values[[LINE]].with_columns(**columns)], table.omitted_rows)


def _import_figures() -> ModuleType:
    from rachel.tables import figures  # loads Matplotlib

    return figures
