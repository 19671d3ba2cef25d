"""Learning online: each batch is first predicted and then learned. A third class appears halfway."""

import matplotlib.pyplot as plt
import numpy as np

import rachel

rng = np.random.default_rng(0)
centers = {"ash": (0, 0), "birch": (4, 0), "cedar": (2, 4)}
model, accuracies = rachel.MLPClassifier(random_state=0), []
for batch in range(100):
    y = rng.choice(list(centers)[: 2 if batch < 50 else 3], 50)
    X = np.array([centers[label] for label in y]) + rng.normal(size=(50, 2))
    if batch:
        accuracies.append(model.score(X, y))
    model.partial_fit(X, y)
print(f"Classes: {', '.join(model.classes_)}. Accuracy over the last 20 batches: {np.mean(accuracies[-20:]):.0%}")

plt.plot(range(1, 100), accuracies)
plt.axvline(50, color="grey", linestyle="--", label="cedar appears")
plt.gca().set(xlabel="batch", ylabel="accuracy before learning the batch")
plt.legend()
plt.savefig("stream.png")
