"""Numba kernels of the estimators."""
