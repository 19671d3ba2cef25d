"""The lecture notes' rents: a line, a polynomial that overfits, and the same one with ridge regularization."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import rachel

areas = np.array([[40.0], [65], [80], [81], [100], [120]])
rents = np.array([500.0, 620, 855, 910, 1100, 1250])

line = rachel.LinearRegression().fit(areas, rents)
print(f"rent = {line.coef_[0]:.4f} · area + {line.intercept_:.4f}")
models = {
    "a line": line,
    "degree 5": make_pipeline(PolynomialFeatures(5), rachel.LinearRegression()).fit(areas, rents),
    "degree 5, ridge": make_pipeline(PolynomialFeatures(5), StandardScaler(), rachel.Ridge(0.1)).fit(areas, rents),
}

grid = np.linspace(35, 125, 200)[:, None]
for (name, model), style in zip(models.items(), ["-", ":", "--"], strict=True):
    plt.plot(grid, model.predict(grid), style, label=name)
plt.scatter(areas, rents, color="black", zorder=3)
plt.gca().set(xlabel="area (m²)", ylabel="rent", ylim=(0, 2000))
plt.legend()
plt.savefig("rents.png")
