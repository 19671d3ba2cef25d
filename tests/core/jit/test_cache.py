import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rachel
from rachel.core.jit import cache
from rachel.core.jit.numba_compat import Dispatcher

pytestmark = pytest.mark.slow

# Two variants of one kernel, in an order that the argument chooses.
PROGRAM = """
import sys, numpy as np
from rachel.estimators.kernels.rows import gather_rows
for dtype in ("float32", "float64")[:: int(sys.argv[1])]:
    block = np.zeros((1, 2), dtype)
    gather_rows(np.array([[1, 2], [3, 4]], dtype), np.array([1]), np.ones(2), np.full(2, 10.0), block)
    print(*block[0])
"""
EXPECTED_OUTPUT = "20.0 30.0\n" * 2


def start_process(cache, order=1, **variables):
    environment = os.environ | {"RACHEL_CACHE_DIR": str(cache)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PROGRAM, str(order)], env=environment, **pipes)


def test_concurrent_processes_share_the_cache(tmp_path):
    results = [process.communicate() for process in [start_process(tmp_path, order) for order in (1, -1, 1, -1)]]
    assert [out for out, _ in results] == [EXPECTED_OUTPUT] * 4
    assert any("Compiling" in err for _, err in results)
    assert start_process(tmp_path).communicate() == (EXPECTED_OUTPUT, "")

    for file in tmp_path.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    out, err = start_process(tmp_path).communicate()
    assert (out, "Compiling" in err) == (EXPECTED_OUTPUT, True)


def test_unwritable_cache_is_tolerated(tmp_path):
    (tmp_path / "file").touch()
    assert start_process(tmp_path / "file" / "cache").communicate()[0] == EXPECTED_OUTPUT


def test_edit_to_an_imported_module_recompiles(tmp_path):
    shutil.copytree(Path(rachel.__file__).parent, tmp_path / "rachel", ignore=shutil.ignore_patterns("__pycache__"))
    assert start_process(tmp_path / "cache", PYTHONPATH=str(tmp_path)).communicate()[0] == EXPECTED_OUTPUT
    with (tmp_path / "rachel" / "core" / "jit" / "intrinsics.py").open("a") as other_file:
        other_file.write("# an edit\n")
    assert "Compiling" in start_process(tmp_path / "cache", PYTHONPATH=str(tmp_path)).communicate()[1]


def test_numba_settings_select_the_directory(tmp_path):
    def get_directory(**variables):
        program = "from rachel.core.jit.cache import get_cache_directory; print(get_cache_directory())"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment | variables)

    default, checked = get_directory(), get_directory(NUMBA_BOUNDSCHECK="1")
    assert get_directory(NUMBA_NUM_THREADS="7") == default != checked
    pytest.importorskip("yaml")  # without it Numba ignores the file
    (tmp_path / ".numba_config.yaml").write_text("boundscheck: 1")
    assert get_directory() == checked


def test_disabled_jit_is_refused(tmp_path):
    last_line = start_process(tmp_path, NUMBA_DISABLE_JIT="1").communicate()[1].splitlines()[-1]
    assert "RachelError" in last_line
    assert "compiled = False" in last_line


def test_every_kernel_key_covers_its_module_and_callees(monkeypatch):
    """A callee is a kernel among the globals that the caller's code names."""
    names = [
        module.name for module in pkgutil.walk_packages(rachel.__path__, "rachel.") if "__main__" not in module.name
    ]
    modules = [importlib.import_module(name) for name in names if ".kernels" in name or ".core." in name]
    kernels = {value.py_func for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
    edges = {(kernel.__module__, kernel.__module__) for kernel in kernels}
    for kernel in kernels:
        callees = [kernel.__globals__.get(name) for name in kernel.__code__.co_names]
        edges |= {(kernel.__module__, callee.__module__) for callee in callees if isinstance(callee, Dispatcher)}
    assert len(edges) > 40
    read_module, hash_sources = cache._read_module, cache.hash_module_sources.__wrapped__
    for caller, edited in edges:
        original = hash_sources(caller)
        with monkeypatch.context() as patch:
            patch.setattr(
                cache,
                "_read_module",
                lambda name, edited=edited: (b"edit", []) if name == edited else read_module(name),
            )
            assert hash_sources(caller) != original, (caller, edited)
