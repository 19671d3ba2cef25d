"""The scikit-learn face of the kernels."""
