"""Run every example script, and every Python block and `rachel` command in the docs."""

import re
import runpy
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_OUTPUTS = {
    "cart_pole": r"stayed up for 500 steps",
    "inventory": r"Least possible cost: 4.3953 a day\nThe agent's: +4.4",
    "liars_dice": r"(?s)first player: -0.027\n.*random play: 0.7807",
    "pig": r"possible: 6.433\nThe agent: +6.[45]",
    "rents": r"10.0458 · area \+ 58.7893",
    "sine": r"true curve: 0.0[0-4]",
    "stream": r"ash, birch, cedar.* 9\d%",
    "xor": r"regression: 50% right\nEight hidden units: 100%",
}
COMMAND_OUTPUTS = {
    "train": r"learned .+ in [\d.]+ s and [\d,]+ (steps|iterations)",
    "evaluate": r"\d\.\d",
    "play": r"(Over|Stopped) after \d+",
    "solve": r"The best expected .+ -?\d",
    "check": r"broke no rule in [1-9]",
    "sweep": r"[1-9]\d* runs of .+ 0 failed",
    "export": r"Exported to ",
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_output(script, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(EXAMPLE_OUTPUTS[script.stem], capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page_examples_and_links(page, run_cli, tmp_path):
    """A `console` block is for commands that serve, install or take minutes, and is not run."""
    text, namespace = page.read_text(), {"__name__": "__main__"}
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        if language == "sh":
            for line in code.splitlines():
                check_command(run_cli, line)
            continue
        file_name = re.match(r"# (\w+\.py)\n", code)
        path = tmp_path / (file_name[1] if file_name else f"block_{len(list(tmp_path.glob('*.py')))}.py")
        path.write_text(code)  # rules compile only from a file
        exec(compile(code, path, "exec"), namespace)


def check_command(run_cli, line):
    """Require the command's usual output, and a new version of each file that it is told to write."""
    program, *arguments = shlex.split(line, comments=True)
    outputs = [Path(path) for flag, path in pairwise(arguments) if flag in ("--out", "--report")]
    previous_times = [path.exists() and path.stat().st_mtime_ns for path in outputs]
    result = run_cli(*arguments)
    assert (program, result.status) == ("rachel", 0), (line, result.err)
    if "--json" in arguments:
        assert result.json, line
    else:
        assert re.search(COMMAND_OUTPUTS.get(arguments[0], r"\d"), result.out), line
    for path, previous_time in zip(outputs, previous_times, strict=True):
        assert path.stat().st_size, line
        assert path.stat().st_mtime_ns != previous_time, line
