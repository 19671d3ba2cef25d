"""The estimators' base class, with input validation, serialization and rollback."""

import operator
import pkgutil
from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from numbers import Real
from typing import Any, ClassVar, Concatenate, NoReturn, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, assert_all_finite, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

import rachel
from rachel.core.files import PathLike
from rachel.core.jit import Array
from rachel.core.serialization import model_file
from rachel.core.validation import get_option_names, validate_bool, validate_choice, validate_int
from rachel.estimators.chunking import FLOAT_DTYPES, Matrix
from rachel.estimators.precision import PRECISIONS, Precision, infer_precision

type MatrixLike = Any  # what scikit-learn accepts: an array, a sparse matrix, a data frame or nested lists
type Seed = int | np.random.RandomState | None

NO_TARGET = "no_validation"
_BOOLEAN_OPTIONS = ("copy", "copy_X", "copy_x", "fit_intercept", "positive", "whiten", "warm_start", "shuffle")
_SCALAR_TYPES = (type(None), bool, int, float, str)


class Estimator(BaseEstimator):
    """Subclasses are dataclasses, whose constructors store each parameter unvalidated, as scikit-learn requires."""

    _fitted_keys: ClassVar[tuple[str, ...]]  # the class's keys under "fitted" in the model file
    _input_precision: Precision = "any"

    def save(self, path: PathLike) -> None:
        """Write the fitted estimator as data only. `rachel.load` opens it."""
        check_is_fitted(self)
        model_file.save(self, path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_input(self, X: MatrixLike, y: Any = NO_TARGET, *, reset: bool, **checks: Any) -> Any:
        """Validate as scikit-learn does, without copying. The caller must check dense X for NaN and infinity.

        A float array skips `validate_data`, which takes longer than a small prediction.
        """
        if type(X) is np.ndarray and self._matches_fit(X, reset) and len(X) >= checks.get("ensure_min_samples", 1):
            no_target = isinstance(y, str)
            is_valid_target = type(y) is np.ndarray and y.shape == (len(X),) and y.dtype.kind in "fiubU"
            if no_target or (is_valid_target and (y.dtype.kind != "f" or np.isfinite(y).all())):
                if reset:
                    self.n_features_in_, self._input_precision = X.shape[1], infer_precision(X)
                    self.__dict__.pop("feature_names_in_", None)
                return X if no_target else (X, y)
        validated = validate_data(self, X, y, reset=reset, accept_sparse="csr", ensure_all_finite=False, **checks)
        X = validated if isinstance(y, str) else validated[0]
        if sparse.issparse(X):
            self._require_finite(X)
            X = sparse.csr_array(X, dtype=X.dtype if X.dtype in FLOAT_DTYPES else np.float64)
            X.check_format()  # kernels do not check the indices
            if not X.has_canonical_format:
                X = X.copy()
                X.sum_duplicates()
        elif X.dtype.kind == "O":
            X = X.astype(np.float64)
        if reset:
            self._input_precision = infer_precision(X)
        if isinstance(y, str):
            return X
        return X, validated[1].toarray() if sparse.issparse(validated[1]) else validated[1]

    def _validate_options(self) -> None:
        """Validate the parameters that several estimators share, including those that have no effect."""
        options = vars(self)
        for name in _BOOLEAN_OPTIONS:
            validate_bool(name, options.get(name, False))
        if not isinstance(verbose := options.get("verbose", False), bool | np.bool_):
            validate_int("verbose", verbose, 0)
        if not isinstance(seed := options.get("random_state"), np.random.RandomState | None):
            validate_int("random_state", seed, 0, 2**32 - 1)

    def _cast_output(self, X: MatrixLike, values: Array) -> Array:
        """As in scikit-learn, return float32 if both X and the training data are float32."""
        if self._input_precision != "float32":
            return values
        if isinstance(X, np.ndarray) or sparse.issparse(X):
            is_float32 = X.dtype == np.float32
        else:  # a pandas or Polars frame, or nested lists
            is_float32 = {str(dtype).lower() for dtype in getattr(X, "dtypes", [])} == {"float32"}
        return values.astype(np.float32, copy=False) if is_float32 else values

    def _matches_fit(self, X: Matrix, reset: bool = False) -> bool:
        if X.ndim != 2 or X.dtype not in FLOAT_DTYPES or not X.size:
            return False
        return reset or (X.shape[1] == self.n_features_in_ and not hasattr(self, "feature_names_in_"))

    def _validate_predict_input(self, X: MatrixLike, trust_csr: bool = False) -> Matrix:
        """`trust_csr` skips the checks of CSR input, for a caller that only passes it to a SciPy product."""
        if not hasattr(self, "n_features_in_") or not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if trust_csr and getattr(X, "format", None) == "csr" and sparse.issparse(X) and self._matches_fit(X):
            return X
        return self._validate_input(X, reset=False)

    def _require_finite(self, X: Matrix, result: Array | None = None) -> None:
        """Raise if X contains NaN or infinity. A finite `result`, computed from all of X, saves the scan."""
        if result is None:
            assert_all_finite(X, estimator_name=type(self).__name__, input_name="X")
        elif not np.isfinite(result).all():
            self._raise_non_finite(X)

    def _raise_non_finite(self, X: Matrix) -> NoReturn:
        self._require_finite(X)
        raise ValueError("Input X contains a value too large to compute with.")

    def _to_state(self) -> dict[str, Any]:
        self._validate_fitted_attributes()
        attributes = vars(self)
        options = {name: getattr(self, name) for name in get_option_names(self._get_public_class())}
        if isinstance(options.get("random_state"), np.random.RandomState):
            options["random_state"] = None
        keys = "n_features_in_", "feature_names_in_", *self._fitted_keys
        fitted = {key: attributes[key] for key in keys if key in attributes}
        return {"options": options, "fitted": fitted, "input_precision": self._input_precision}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        estimator = cls(**state["options"])
        estimator._set_state(state)
        estimator._validate_fitted_attributes()
        return estimator

    def _set_state(self, state: dict[str, Any]) -> None:
        validate_choice("input_precision", state["input_precision"], PRECISIONS)
        self._input_precision = state["input_precision"]
        for name, value in state["fitted"].items():
            if not name.endswith("_") or name.startswith("_"):
                raise ValueError(f"{name} is not a fitted attribute")
            setattr(self, name, value)

    def _validate_fitted_attributes(self) -> None:
        validate_int("n_features_in_", self.n_features_in_)
        if np.shape(vars(self).get("feature_names_in_", range(0))) not in ((0,), (self.n_features_in_,)):
            raise ValueError("feature_names_in_ does not match n_features_in_")

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Refer to Rachel's own classes by their public names, so that a pickle survives the move of a module."""
        if type(self) is not self._get_public_class():
            return super().__reduce_ex__(protocol)
        return operator.call, (_PublicClass(type(self).__name__),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """Return the model file, and the attributes that it lacks or would return with another type.

        An estimator that no model file can hold (unfitted, or with a callable `init`) returns its attributes.
        """
        attributes = dict(vars(self))
        if not self.__sklearn_is_fitted__():
            return attributes
        try:
            state, content = self._to_state(), model_file.to_bytes(self)
        except ValueError, TypeError, AttributeError:
            return attributes
        stored = {
            name
            for name, value in (state["options"] | state["fitted"]).items()
            if type(value) in _SCALAR_TYPES and attributes.get(name) is value
        }
        stored |= {name for name, value in state["fitted"].items() if type(value) is np.ndarray}
        stored |= {"_network", "_input_precision"}
        return {name: value for name, value in attributes.items() if name not in stored} | {"$model_file": content}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "$model_file" in state:
            self.__dict__.update(vars(model_file.from_bytes(state["$model_file"], "The pickled estimator")))
        self.__dict__.update({name: value for name, value in state.items() if name != "$model_file"})

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy the attributes, which is faster than writing and reading a model file."""
        memo[id(self)] = copy = object.__new__(type(self))
        is_subclass = type(self) is not self._get_public_class()  # which may override __getstate__
        copy.__setstate__(deepcopy(self.__getstate__() if is_subclass else self.__dict__, memo))
        return copy

    @classmethod
    def _get_public_class(cls) -> type:
        return next(
            base for base in cls.__mro__ if base.__module__.startswith("rachel.") and base.__name__ in rachel.__all__
        )

    def __sklearn_is_fitted__(self) -> bool:
        raise NotImplementedError


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class _PublicClass:
    """Unpickles as the class `rachel.<name>`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> Estimator:
        return getattr(rachel, self.name)()

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"rachel:{self.name}",)


class Rollback:
    """Restores the attributes of `objects` if the block raises any exception, including KeyboardInterrupt."""

    def __init__(self, *objects: object) -> None:
        self._attributes = [(vars(target), vars(target).copy()) for target in objects]
        self.undo: Callable[[], None] | None = None  # for values that the block modifies in place

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            for attributes, saved in self._attributes:
                attributes.clear()
                attributes.update(saved)
            if self.undo:
                self.undo()


def rollback_on_error[E, **P](fit: Callable[Concatenate[E, P], E]) -> Callable[Concatenate[E, P], E]:
    @wraps(fit)
    def wrapper(estimator: E, /, *args: P.args, **kwargs: P.kwargs) -> E:
        with Rollback(estimator):
            return fit(estimator, *args, **kwargs)

    return wrapper


def validate_sample_weight(sample_weight: ArrayLike | None, rows: int) -> Array:
    """Return float64 weights. The result may be the caller's array, so it must not be modified."""
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(rows,)}!")
    if weights.min() < 0:
        raise ValueError("Negative values in data passed to sample_weight.")
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights if weights.flags.writeable else weights.copy()
