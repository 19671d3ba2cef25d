"""A time limit for enumerating and solving, which their loops check."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rachel.errors import UnsolvableError

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def limit_solver_time(seconds: float) -> Iterator[None]:
    """Within this context, the solver raises UnsolvableError after `seconds`."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    if time.monotonic() > _deadline.get():
        raise UnsolvableError("The solver reached its time limit.")
