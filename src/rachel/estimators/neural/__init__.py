"""Estimators trained by gradient descent on a dense network."""
