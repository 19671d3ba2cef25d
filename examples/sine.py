"""A network learns the sine curve from noisy points, with early stopping on a validation set."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import train_test_split

import rachel
from rachel.reports.plots import training_curves

rng = np.random.default_rng(0)
X = rng.uniform(-6, 6, (1000, 1))
y = np.sin(X[:, 0]) + rng.normal(0, 0.1, 1000)
X, X_val, y, y_val = train_test_split(X, y, random_state=0)

network = rachel.MLPRegressor(early_stopping=True, random_state=0).fit(X, y, X_val=X_val, y_val=y_val)
grid = np.linspace(-6, 6, 300)[:, None]
print(f"Mean distance from the true curve: {np.abs(network.predict(grid) - np.sin(grid[:, 0])).mean():.3f}")
print(f"Dead units in each layer: {network.count_dead_units(X)}")

plt.scatter(X, y, s=6, alpha=0.4, label="training points")
plt.plot(grid, network.predict(grid), color="black", label="the network")
plt.legend()
plt.savefig("sine.png")
training_curves(network.loss_curve_, network.validation_loss_curve_).savefig("sine_cost.png")
