"""Options shared by several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

File = Annotated[Path, Argument(metavar="FILE", help="A saved model.")]
Param = Annotated[list[str] | None, Option("--param", metavar="NAME=VALUE", help="A parameter of the learner.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with plots.")]
Force = Annotated[bool, Option("--force", help="Replace an existing file of another kind.")]
