"""Cache keys for a sweep's runs: any change to an env's code, constants or attributes gives another key."""

from functools import cache
from pathlib import Path

import gymnasium
import numpy as np

import rachel
from rachel.core.jit.cache import compute_hash
from rachel.rl.compiler.dependencies import Dependencies


@cache
def hash_release() -> str:
    sources = [path.read_bytes() for path in sorted(Path(rachel.__file__).parent.rglob("*.py"))]
    return compute_hash(sources, np.__version__, gymnasium.__version__)


def hash_env(env: object) -> str:
    """Installed code counts by its version."""
    return Dependencies(env).hash
