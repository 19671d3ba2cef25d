"""XOR: no line separates it, and one small hidden layer does."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.inspection import DecisionBoundaryDisplay

import rachel

X = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
y = np.array([0, 1, 1, 0])

models = {
    "Logistic regression": rachel.LogisticRegression(),
    "Eight hidden units": rachel.MLPClassifier(8, "tanh", solver="lbfgs", random_state=0),
}
_, panels = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for (name, model), axes in zip(models.items(), panels, strict=True):
    print(f"{name}: {model.fit(X, y).score(X, y):.0%} right")
    plot_options = {"plot_method": "pcolormesh", "cmap": "PuOr", "vmin": 0, "vmax": 1, "alpha": 0.6}
    DecisionBoundaryDisplay.from_estimator(model, X, response_method="predict_proba", eps=0.5, ax=axes, **plot_options)
    axes.scatter(*X.T, c=y, cmap="PuOr", edgecolors="white", s=150)
    axes.set_title(name)
plt.savefig("xor.png")
