"""A shared thread pool for kernels that release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from rachel.core.jit.blas import get_thread_limit, limit_blas_threads


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "rachel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def map_on_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on up to `get_thread_limit()` threads, with serial BLAS.

    Each thread, the caller's included, takes the next item when it is free. So a thread that gets little CPU time
    takes few items, and nested calls cannot deadlock. After an exception, no further item starts.
    """
    pending, results = deque(range(len(items))), dict[int, Result]()

    def process_items() -> None:
        try:
            while True:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                results[index] = function(items[index])
        finally:
            pending.clear()

    helper_count = min(get_thread_limit(), len(items)) - 1 if len(items) > 1 else 0
    with limit_blas_threads():
        futures = [_get_pool().submit(process_items) for _ in range(helper_count)]
        try:
            process_items()
        finally:
            started = [future for future in futures if not future.cancel()]
            wait(started)
    for future in started:
        future.result()
    return [results[index] for index in range(len(items))]
