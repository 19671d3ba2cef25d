import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_limits

from rachel.core.jit import threads
from rachel.core.jit.threads import map_on_threads


def test_thread_limit_is_at_most_the_usable_cpu_count():
    script = (
        "from rachel.core.jit.blas import get_thread_limit; from threadpoolctl import threadpool_limits; "
        "threadpool_limits(4); print(get_thread_limit())"
    )
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}  # joblib applies it as it does a cgroup's quota
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"


@pytest.mark.parametrize("thread_count", [1, 2])
def test_nested_calls_return_results_in_order(thread_count):
    with threadpool_limits(thread_count):
        table = map_on_threads(lambda row: map_on_threads(lambda column: row * column, range(5)), range(40))
    assert table == [[row * column for column in range(5)] for row in range(40)]


def test_exception_in_a_pool_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_limit", lambda: 2)
    barrier, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def raise_in_pool_thread(item):
        barrier.wait()
        if threading.current_thread() is not caller:
            raise KeyError(item)

    with pytest.raises(KeyError):
        map_on_threads(raise_in_pool_thread, range(2))
