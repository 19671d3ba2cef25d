"""`rachel sweep`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import typer

from rachel.cli.output import create_progress_bar, print_outputs, print_warning
from rachel.cli.rl.loading import create_file_spec
from rachel.rl.reporting import summarize_sweep
from rachel.rl.sweeps.sweep import Sweep


@contextmanager
def show_sweep_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield the `progress` callback of `sweep`. The progress bar appears at its first call."""
    progress_bar = create_progress_bar()
    task = progress_bar.add_task("Sweeping", detail="")

    def update_progress(completed: int, total: int) -> None:
        progress_bar.update(task, completed=completed, total=total, detail=f"{completed:,} of {total:,} runs")
        progress_bar.start()

    try:
        yield update_progress
    finally:
        progress_bar.stop()


def report_sweep(result: Sweep, env: str, output_directory: Path, as_json: bool) -> None:
    for run in result.failed[:10]:
        setting = run["options"] | run["parameters"]
        print_warning(f"The run with {setting} and seed {run['seed']} failed: {run['error']}", "red")
    if result.best:
        if (options := result.ranking[0].options) and (env_spec := create_file_spec(env, options)):
            result.best.env_spec = env_spec
            result.best.save(output_directory / "best.rachel")
        print_outputs(
            f"A sweep on {env}",
            summarize_sweep(result),
            result.as_dict() | {"reused": result.reused, "failed": len(result.failed)},
            lambda: import_module("rachel.rl.figures").plot_sweep(result),
            "best.rachel, runs.csv, ranking.csv and sweep.json are in",
            out=output_directory,
            report=output_directory / "report.html",
            as_json=as_json,
        )
    if result.failed:
        raise typer.Exit(1)
