"""Timing functions, and the rows of the Markdown tables."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT.parent / "shared" / "data" / "tables"
RACHEL_COMMAND = [sys.executable, "-m", "rachel"]


def measure_seconds(function: Callable[[], object], repeats: int = 5, calls: int = 1) -> float:
    """Return the minimum time per call over `repeats` batches of `calls` calls, after one warm-up call."""
    function()
    time.sleep(0.15)  # lets the previous library's threads stop spinning
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        for _ in range(calls):
            function()
        times.append((time.perf_counter() - start_time) / calls)
    return min(times)


def measure_command(arguments: list[object], **variables: str) -> tuple[float, float]:
    """Run a command in an empty directory, and return its wall time in seconds and its peak memory in MB."""
    # Use a small parent process, because a child's peak memory starts from its parent's.
    script = (
        "import resource, subprocess, sys, time; start_time = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-c", script, *map(str, arguments)]
        result = subprocess.run(
            command,
            cwd=directory,
            env=environment | {"PYTHONPATH": str(ROOT)} | variables,
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(result.stderr)
    elapsed, memory = map(float, result.stdout.split())
    return elapsed, memory


def measure_warm_command(arguments: list[object], repeats: int = 2) -> tuple[float, float]:
    measure_command(arguments)
    return min(measure_command(arguments) for _ in range(repeats))


def format_duration(duration: float) -> str:
    unit, factor = next(
        (unit, f) for unit, f in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)) if duration * f >= 1 or f == 1e9
    )
    return f"{float(f'{duration * factor:.3g}'):g} {unit}"


def print_row(label: str, rachel_time: float, peer_times: dict[str, float] | None = None, note: str = "") -> None:
    """Print Rachel's time, and each peer's time with its ratio to Rachel's."""
    comparisons = [
        f"{name} {format_duration(peer_time)} (**{float(f'{peer_time / rachel_time:.2g}'):g}×**)"
        for name, peer_time in (peer_times or {}).items()
    ]
    print(f"| {label} | {format_duration(rachel_time)} | {', '.join(comparisons)} | {note} |", flush=True)
