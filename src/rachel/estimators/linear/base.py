"""The base class of estimators that predict from `coef_` and `intercept_`."""

import numpy as np

from rachel.core.jit import Array
from rachel.estimators.base import Estimator, MatrixLike
from rachel.estimators.linear_scores import compute_linear_scores


class LinearModel(Estimator):
    coef_: Array
    intercept_: Array

    def _compute_scores(self, X: MatrixLike) -> Array:
        X = self._validate_predict_input(X, trust_csr=True)
        return compute_linear_scores(self, X, self.coef_.T, self.intercept_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        intercept, output_shape = np.asarray(self.intercept_), self.coef_.shape[:-1]
        if not self.coef_.size or {self.coef_.dtype.kind, intercept.dtype.kind} - set("fi"):
            raise ValueError("coef_ and intercept_ must be numeric")
        if self.coef_.shape[-1] != self.n_features_in_ or len(output_shape) > 1:
            raise ValueError("coef_ does not match n_features_in_")
        if intercept.shape not in ((), (1,), output_shape):
            raise ValueError("intercept_ does not match coef_")
