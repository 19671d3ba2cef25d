"""Infrastructure shared by `rl`, `estimators` and `tables`."""
