"""The Typer application. Each command imports its implementation only when it runs, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import rachel
from rachel.cli.options import File, Force, Json
from rachel.cli.playground import serve_playground
from rachel.cli.rl import commands as rl_commands
from rachel.cli.rl.analyze import analyze_env
from rachel.cli.tables import commands as table_commands

app = typer.Typer(
    help="Learn small games and small data sets in seconds, and see how good the result is.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.registered_commands += rl_commands.app.registered_commands
app.command("analyze")(analyze_env)
app.registered_commands += table_commands.app.registered_commands


def _print_version(requested: bool) -> None:
    if requested:
        print(f"rachel {rachel.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def export(
    file: File,
    out: Annotated[Path, Option(metavar="OUT.onnx", help="Ends in .onnx, or for a table in .csv or .json.")],
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a saved model for use outside Python."""
    from rachel._export import is_table
    from rachel.cli.output import print_json, print_line
    from rachel.cli.outputs import OutputKind, check_output

    model = rachel.load(file)
    output_kind = OutputKind.POLICY_TABLE if is_table(model) else OutputKind.ONNX
    check_output(out, output_kind, inputs=[file], force=force)
    rachel.export(model, out)
    if json:
        return print_json({"kind": type(model).__name__, "out": out})
    print_line(f"Exported to {out}.")


app.command("playground")(serve_playground)
