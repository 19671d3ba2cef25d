import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

import rachel
from rachel.cli import main
from rachel.games import Cards

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
os.environ |= {"MPLBACKEND": "agg", "COLUMNS": "200", "SDL_VIDEODRIVER": "dummy"}


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test at its import of a library that pyproject.toml omits on Python 3.15."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("onnxruntime", "pettingzoo"):
            pytest.skip(f"{error.name} is not installed: it has no current release for Python 3.15")
        raise


def fail_if_skipped(report):
    """With RACHEL_FAIL_ON_SKIP set, as in .ci/run, a missing library, browser or data set fails its tests."""
    if os.environ.get("RACHEL_FAIL_ON_SKIP") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"RACHEL_FAIL_ON_SKIP is set. {report.longrepr[2]}"
    return report


class CliResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Run `rachel` in this process, in an empty directory. An uncaught exception fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rachel", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared_data(root):
    directory = root.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def cards_agent():
    return rachel.NeuralQ(seed=0).learn(Cards(4))


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("no Chromium is on the PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)
