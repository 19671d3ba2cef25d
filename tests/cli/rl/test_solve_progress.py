from contextlib import nullcontext

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("env", "expected_phases"),
    [
        ("cards", [" expanded of 256 found", "computing the values of 256 states"]),
        ("kuhn", ["building the game tree", ", exploitability "]),
    ],
)
def test_solve_reports_progress(run_cli, monkeypatch, env, expected_phases):
    statuses = []
    monkeypatch.setattr("rachel.cli.rl.solve.show_spinner", lambda verb: nullcontext(statuses.append))
    assert run_cli("solve", env).status == 0
    assert any(expected_phases[0] in status for status in statuses)
    assert expected_phases[1] in statuses[-1]
