"""A callback that logs training for TensorBoard."""

import math
import os

from rachel.core.files import PathLike
from rachel.core.validation import import_extra
from rachel.rl.training.history import Progress


class TensorBoard:
    """`agent.learn(env, callback=rachel.TensorBoard("runs/first"))`. It needs the extra `tensorboard`."""

    def __init__(self, folder: PathLike) -> None:
        self._writer = import_extra("tensorboardX", "tensorboard").SummaryWriter(os.fspath(folder))

    def __call__(self, progress: Progress) -> None:
        for name in "running_return", "running_length", "episodes":
            if math.isfinite(value := getattr(progress, name)):
                self._writer.add_scalar(f"train/{name}", value, progress.steps)
        if progress.fraction == 1:
            self._writer.close()  # flushes; the writer reopens if training continues
