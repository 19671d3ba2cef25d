"""Compilation of the network's training kernels in a subprocess, while the first fit on a machine does its other work.

Numba compiles one function at a time in a process. The subprocess hands its result over through the disk cache.
"""

import atexit
import gc
import os
import subprocess
import sys
from functools import cache

import numpy as np

from rachel.core.jit.blas import get_thread_limit
from rachel.core.jit.cache import hash_module_sources, read_entry, write_entry
from rachel.core.nn.network import count_weights
from rachel.core.nn.optimizers import create_optimizer
from rachel.core.random import create_rng_state, shuffle
from rachel.estimators.chunking import as_kernel_array
from rachel.estimators.kernels.descent import DescentState, Objective, compute_loss, train_block
from rachel.estimators.neural.batching import BatchLoader, Dataset, NetworkParameters
from rachel.estimators.neural.scaling import compute_column_moments
from rachel.tables.automl.traversal import sum_leaf_values


@cache
def start_precompilation() -> subprocess.Popen[bytes] | None:
    """Start the subprocess, unless an earlier run did, there is one thread, or the cache is not writable."""
    key = f"{__name__} {hash_module_sources(train_block.__module__)}"
    if read_entry(key) or get_thread_limit() == 1:
        return None
    write_entry(key, b"started")
    if not read_entry(key):
        return None
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command, null = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, env=environment)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return process


def finish_precompilation() -> None:
    """Compile the small kernels that a fit needs later, and then wait for the subprocess."""
    if (process := start_precompilation()) and process.poll() is None:
        matrix, indices = as_kernel_array(np.zeros((1, 1))), np.arange(1)
        compute_column_moments(matrix, np.ones(1))
        shuffle(create_rng_state(0), indices)
        _create_loader().load_rows(Dataset(matrix), indices)
        nodes = np.zeros(1, np.uint32), np.zeros(1), np.zeros((1, 2), np.uint32), np.zeros((1, 2), np.uint32)
        sum_leaf_values(matrix, *nodes, 1)
        process.wait()


def compile_training_kernels() -> None:
    """Call each kernel on no rows, with the argument types of an MLP estimator."""
    loader = _create_loader()
    weights = loader.params.weights
    objective = Objective(0, 0.0, 0.0, weights[:0])
    state = DescentState(1, 0.0, create_optimizer(weights), create_rng_state(0), np.zeros(weights.size, bool))
    loader.call_kernel(train_block, weights, objective, state, 0, 0.0, 0.0)
    loader.call_kernel(compute_loss, weights, objective, 0, 0, 1.0)


def _create_loader() -> BatchLoader:
    weights = np.zeros(count_weights((1, 1)), np.float32)
    return BatchLoader(NetworkParameters((1, 1), "relu", weights, *np.ones((4, 1))), False, 1)


if __name__ == "__main__":
    gc.disable()
    compile_training_kernels()
    os._exit(0)  # finalizing the interpreter would delay the parent
