import numba
import numpy as np

import rachel
from rachel.estimators.neural import batching
from rachel.tables.automl.precompilation import compile_training_kernels


def test_subprocess_compiles_the_signatures_that_a_fit_calls(monkeypatch):
    signatures, get_entry_point = [], batching.get_entry_point

    def record_signature(kernel, *arguments):
        signatures.append((kernel, *map(numba.typeof, arguments)))
        return get_entry_point(kernel, *arguments)

    monkeypatch.setattr(batching, "get_entry_point", record_signature)
    compile_training_kernels()
    X = np.random.default_rng(0).normal(size=(40, 2))
    rachel.TableRegressor(model="network", model_params={"max_iter": 1, "early_stopping": True}).fit(X, X[:, 0])
    assert len(signatures) > 3
    assert set(signatures[2:]) == set(signatures[:2])
