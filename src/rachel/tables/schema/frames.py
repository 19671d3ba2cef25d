"""Conversion of pandas objects and arrays to Polars, keeping their types. It needs neither pandas nor PyArrow."""

from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from rachel.errors import RachelError

_SCALAR_MODULES = "builtins", "datetime", "decimal"


def convert_frame(data: Any) -> tuple[pl.DataFrame, bool]:
    """Return a Polars frame, and whether `data` names its columns. Those of an array are named x0, x1 and so on."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data.lazy().collect(), True
    if _is_pandas(data) and data.ndim == 2:
        names = [str(name) for name in data.columns]
        if len(set(names)) < len(names):
            raise RachelError(f"X has the column {next(n for n in names if names.count(n) > 1)!r} more than once.")
        return pl.DataFrame({str(name): convert_series(column) for name, column in data.items()}), True
    if sparse.issparse(data):
        raise TypeError("X is a sparse matrix, but a table model needs a data frame or a dense array.")
    array = np.asarray(data, object if isinstance(data, list | tuple) else None)
    if array.ndim != 2:
        raise RachelError(f"X must be a data frame or a 2-D array, but its shape is {array.shape}.")
    return pl.DataFrame({f"x{index}": convert_series(column) for index, column in enumerate(array.T)}), False


def convert_series(data: Any) -> pl.Series:
    """Return a Polars series, with null for None, NaN, NaT and pandas.NA."""
    if isinstance(data, pl.Series):
        return data.fill_nan(None) if data.dtype.is_float() else data
    if _is_pandas(data):
        if getattr(data.dtype, "tz", None) is not None:
            return convert_series(data.array.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
        if data.dtype.name == "category":
            return convert_series(data.astype(object)).cast(pl.String).cast(pl.Categorical)
        if data.dtype.name.startswith("period"):
            return convert_series(data.array.to_timestamp().to_numpy())
        is_native = isinstance(data.dtype, np.dtype) and data.dtype.kind != "O"
        data = data.to_numpy() if is_native else np.where(data.isna(), None, data.to_numpy(object))
    array = np.asarray(data, object if isinstance(data, list | tuple) else None)
    if array.dtype.kind in "mM":
        return pl.Series(array.astype(f"{array.dtype.kind}8[us]"))
    if array.dtype.kind in "biuf":
        return pl.Series(array.astype(np.float64) if array.dtype.kind == "f" else array, nan_to_null=True)
    values = [value.item() if isinstance(value, np.generic) else value for value in array.tolist()]
    values = [None if isinstance(value, float) and value != value else value for value in values]
    types = {type(value) for value in values} - {type(None)}
    if types == {int, float}:
        return pl.Series(values, dtype=pl.Float64)
    if len(types) == 1 and types.pop().__module__ in _SCALAR_MODULES:
        return pl.Series(values, strict=False)
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)


def get_time_index(data: Any) -> pl.Series | None:
    """Return the index of a pandas frame if it holds times."""
    is_temporal = _is_pandas(data) and data.index.dtype.name.startswith(("datetime", "period"))
    return convert_series(data.index.to_series()) if is_temporal else None


def _is_pandas(data: object) -> bool:
    return any(
        base.__module__.partition(".")[0] == "pandas" and base.__name__ in ("DataFrame", "Series")
        for base in type(data).__mro__
    )
