"""`rachel analyze`. It imports its implementation only when it runs, so that `--help` is fast."""

import math
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from rachel.cli.options import Force, Json, Report
from rachel.cli.rl.commands import Env
from rachel.cli.settings import parse_alternatives
from rachel.errors import RachelError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rachel.reports.summary import Summary

_MAX_VARIANTS = 16
_MAX_TERMINAL_ACTIONS, _MAX_REPORT_ACTIONS = 12, 200

type _Options = dict[str, object]


def analyze_env(
    env: Env,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=A,B", help="An option of the game. Several values are compared."),
    ] = None,
    agent_file: Annotated[
        Path | None, Option("--agent", metavar="FILE", help="A saved agent to use as the strong player.")
    ] = None,
    seconds: Annotated[float, Option(help="The time to spend, after compiling.")] = 30,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Another seed gives independent games.")] = 0,
    report: Report = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Measure a game's balance, length, skill and actions."""
    from rachel.cli.output import print_warning, show_spinner
    from rachel.cli.outputs import OutputKind, check_output
    from rachel.cli.rl.loading import create_env, get_env_file, load_agent_and_env
    from rachel.rl.analysis import reporting
    from rachel.rl.analysis.analysis import analyze_game

    check_output(report, OutputKind.REPORT, inputs=[get_env_file(env), agent_file], force=force)
    variants, factories, agent = _list_variants(settings), {}, None
    for label, options in variants.items():
        if agent_file:
            arguments = [f"{name}={value!r}" for name, value in options.items()]
            agent, factories[label] = load_agent_and_env(agent_file, env, arguments)
        else:
            factories[label] = create_env(env, options)
    (label, env_factory), *others = factories.items()
    if not others:
        with show_spinner("Analyzing:") as progress:
            analysis = analyze_game(env_factory, agent, seconds, seed=seed, progress=progress)
        title, result = f"{env_factory.name} {label}".strip(), analysis.as_dict() | {"options": variants[label]}
        summaries = [reporting.summarize_analysis(analysis, n) for n in (_MAX_TERMINAL_ACTIONS, _MAX_REPORT_ACTIONS)]
        return _print_result(title, summaries, reporting.create_figures(analysis), result, report, json)

    from rachel.rl.analysis.variants import analyze_variants

    with show_spinner("Analyzing:") as progress:
        analyses, errors = analyze_variants(factories, agent, seconds, seed, progress)
    for label, message in errors.items():
        print_warning(f"The variant {label} failed: {message}", "red")
    if analyses:
        rows = [{"options": variants[label]} | analysis.as_dict() for label, analysis in analyses.items()]
        result = {"env": env_factory.name, "variants": rows, "failed": len(errors)}
        summaries, figures = [reporting.summarize_variants(analyses)], reporting.create_variant_figures(analyses)
        _print_result(f"Variants of {env_factory.name}", summaries, figures, result, report, json)
    if errors:
        raise typer.Exit(1)


def _list_variants(settings: list[str] | None) -> dict[str, _Options]:
    """Return each combination of the values, by a label that names the options that vary (or all, if none does)."""
    axes = {}
    for name, values in parse_alternatives(settings, "--set").items():
        if not isinstance(values, list) or not values:
            raise RachelError(f"--set {name} needs a value or a list of them, such as {name}=5,7.")
        axes[name] = list({repr(value): value for value in values}.values())
    if (count := math.prod(map(len, axes.values()))) > _MAX_VARIANTS:
        raise RachelError(f"That is {count:,} variants, and the limit is {_MAX_VARIANTS}.")
    names = [name for name in axes if len(axes[name]) > 1 or count == 1]
    variants = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return {" ".join(f"{name}={options[name]!r}" for name in names): options for options in variants}


def _print_result(
    title: str,
    summaries: list[Summary],
    figures: Iterable[Figure],
    result: dict[str, Any],
    report: Path | None,
    as_json: bool,
) -> None:
    """The first summary is for the terminal, and the last is for the report."""
    from rachel.cli.output import print_json, print_line, print_summary

    if report:
        from rachel.reports.html import write_report

        write_report(report, title, summaries[-1], figures)
    if as_json:
        return print_json(result)
    print_summary(summaries[0])
    if report:
        print_line(f"The report is {report}.")
