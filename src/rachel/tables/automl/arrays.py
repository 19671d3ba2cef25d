"""Array types. `rachel.core.jit` has `Array` too, but imports Numba, which predicting does not need."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]


class Dataset(NamedTuple):
    features: Array
    y: Array
    weights: Array | None = None
