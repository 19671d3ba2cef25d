"""Training of a network: by mini-batch gradient descent, or full-batch through SciPy."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.nn.network import get_layer_matrices
from rachel.core.random import shuffle
from rachel.errors import TrainingError
from rachel.estimators.chunking import Matrix
from rachel.estimators.kernels.descent import DescentState, Objective, train_block
from rachel.estimators.neural.batching import (
    BatchLoader,
    Dataset,
    FullBatchEvaluator,
    NetworkParameters,
    get_block_size,
)
from rachel.estimators.neural.parallel import ParallelDescent

_DEAD_UNIT_STEPS = 30  # a unit is dead after this many steps, and a full epoch, with zero gradient
_AVERAGED_EPOCHS = 4


@dataclass(frozen=True)
class TrainingConfig:
    """An estimator's training parameters, with every "auto" value resolved except the schedule."""

    solver: str  # adam, sgd, lbfgs or cg
    schedule: str  # auto, constant, invscaling or adaptive
    rate: float
    power: float  # of invscaling
    batch_size: int
    epochs: int
    n_iter_no_change: int
    tolerance: float  # an improvement must exceed tolerance + relative_tolerance · loss
    relative_tolerance: float
    shuffle: bool = True
    dropout: float = 0.0
    revive: bool = False
    start_time: float = 1.0  # of invscaling
    max_evaluations: int = 15_000
    is_rate_automatic: bool = False


@dataclass
class TrainingHistory:
    """The counters and loss curves of all training calls."""

    rows_seen: int = 0
    losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    reinitialized_count: int = 0


class Trainer:
    """Mini-batch gradient descent. It updates `state` in place, so that `partial_fit` continues from `fit`."""

    def __init__(
        self,
        params: NetworkParameters,
        objective: Objective,
        config: TrainingConfig,
        state: DescentState,
        history: TrainingHistory,
        X: Matrix,
    ) -> None:
        self.params, self.objective, self.config, self.history = params, objective, config, history
        self.state = state
        self.workspace: BatchLoader | ParallelDescent
        if ParallelDescent.is_applicable(params, X, config.batch_size):
            self.workspace = ParallelDescent(params, objective, state)
        else:
            capacity = config.batch_size * max(get_block_size(params) // config.batch_size, 1)
            self.workspace = BatchLoader(params, sparse.issparse(X), capacity, config.batch_size, config.dropout > 0)
        self.matrices = get_layer_matrices(params.sizes, params.weights)
        self.largest_product = max(matrix.size for matrix in self.matrices)
        self._last_reinitialization_step = int(state.optimizer.steps[0])

    def run_epoch(
        self,
        data: Dataset,
        indices: Array,
        first_factor: float = 1.0,
        last_factor: float = 1.0,
        drop_remainder: bool = False,
    ) -> float:
        """Train once on each row, interpolating the learning rate's factor from `first_factor` to `last_factor`.

        `drop_remainder` skips a final batch of less than half the batch size. It would get a full step and
        penalty, which adds noise to the weights just before they are evaluated.
        """
        config, params, workspace, total = self.config, self.params, self.workspace, 0.0
        if config.shuffle and len(indices) > config.batch_size:
            shuffle(self.state.rng_state, indices)
            if drop_remainder and (remainder := len(indices) % config.batch_size) < config.batch_size / 2:
                indices = indices[: len(indices) - remainder]
        if isinstance(workspace, ParallelDescent) and data.weights is not None:
            indices = indices[data.weights[indices] > 0]
        product_size, change = (self.largest_product * min(config.batch_size, len(indices)), last_factor - first_factor)
        with limit_blas_threads() if product_size > 100_000 else nullcontext():
            for start in range(0, len(indices), workspace.capacity):
                count = len(rows := indices[start : start + workspace.capacity])
                first = self._get_learning_rate(start, first_factor + change * start / len(indices))
                last = self._get_learning_rate(start + count, first_factor + change * (start + count) / len(indices))
                if isinstance(workspace, ParallelDescent):
                    total += workspace.train_chunk(data, rows, first, last)
                else:
                    workspace.load_rows(data, rows)
                    total += workspace.call_kernel(
                        train_block, params.weights, self.objective, self.state, count, first, last
                    )
        if self.objective.batch_decay and len(indices) > 1:
            squares = sum(float(np.einsum("ij,ij", matrix[:-1], matrix[:-1])) for matrix in self.matrices)
            total += self.objective.batch_decay / 2 * squares * math.ceil(len(indices) / config.batch_size)
        loss = total / (len(indices) if data.weights is None else data.weights[indices].sum())
        if not math.isfinite(loss):
            raise TrainingError("Training diverged: the loss is NaN or infinite. Lower the learning rate.")
        self.history.rows_seen += len(indices)
        self.history.losses.append(loss)
        return loss

    def _get_learning_rate(self, row: int, rate_factor: float) -> float:
        if self.config.schedule != "invscaling":
            return self.config.rate * rate_factor
        return self.config.rate / (self.history.rows_seen + row + self.config.start_time) ** self.config.power

    def fit(
        self,
        data: Dataset,
        indices: Array,
        validation: FullBatchEvaluator | None,
        restore_best: bool,
        report_progress: Callable[[int], None],
    ) -> bool:
        """Train until the loss stops decreasing. Return False if `config.epochs` is reached first.

        The "auto" schedule then anneals the learning rate to 0 over half as many epochs again, which removes the
        mini-batch noise. Unless `restore_best` is set, those epochs also train on the held-out rows.
        """
        config, weights, annealing = self.config, self.params.weights, self.config.schedule == "auto"
        best_loss, best_epoch, best_weights = math.inf, 0, weights.copy()
        reference_loss, reference_epoch, rate_factor = math.inf, 0, 1.0
        stalled, epoch = False, 0

        def evaluate_epoch(loss: float) -> float:
            nonlocal best_loss, best_epoch
            if validation:
                self.history.validation_losses.append(loss := validation.compute_mean_loss(self.objective))
            if loss < best_loss:
                best_loss, best_epoch, best_weights[:] = loss, epoch, weights
            report_progress(epoch)
            return loss

        while not stalled and epoch < (config.epochs * 2 // 3 if annealing else config.epochs):
            if config.revive:
                self.reinitialize_dead_units()
            epoch += 1
            self._limit_step_sizes(len(indices), epoch)
            loss = evaluate_epoch(self.run_epoch(data, indices, rate_factor, rate_factor, annealing))
            if loss < reference_loss - config.tolerance - config.relative_tolerance * abs(loss):
                reference_loss, reference_epoch = loss, epoch
            stalled = epoch - reference_epoch >= config.n_iter_no_change
            if stalled and config.schedule == "adaptive" and rate_factor * config.rate > 1e-6:
                rate_factor, reference_epoch, stalled = rate_factor / 5, epoch, False
        if annealing:
            # A network whose best epoch was early would overfit during long annealing.
            annealing_epochs = max(best_epoch // 2, min(config.n_iter_no_change, best_epoch + 1))
            count = min(config.epochs - epoch, annealing_epochs) if stalled else config.epochs - epoch
            if validation and stalled:
                weights[:] = best_weights
            if validation and validation.data is data and not restore_best:
                indices, validation = np.r_[indices, validation.indices], None
            for done in range(count):
                epoch += 1
                evaluate_epoch(self.run_epoch(data, indices, 1 - done / count, 1 - (done + 1) / count, True))
        if restore_best:
            weights[:] = best_weights
        return stalled or annealing

    def _limit_step_sizes(self, row_count: int, epoch: int) -> None:
        """Raise Adam's second moments v so that rate / √v ≤ 1 / (decay · t), Bottou's schedule, for each weight.

        A rare feature has a small v. Without the limit, its decay erases each gradient within a few steps, so the
        weight reflects only the last batches. t counts the steps of at most _AVERAGED_EPOCHS epochs.
        """
        config, optimizer, decays = self.config, self.state.optimizer, self.objective.per_weight_decay
        if config.is_rate_automatic and decays.size:
            epoch_steps, squares = row_count / config.batch_size, optimizer.squares[: decays.size]
            bias_correction = 1 - optimizer.beta2 ** (optimizer.steps[0] + epoch_steps)
            factor = (config.rate * epoch_steps * min(epoch, _AVERAGED_EPOCHS)) ** 2 * bias_correction
            np.maximum(squares, factor * decays**2, out=squares)

    def reinitialize_dead_units(self) -> None:
        """Draw new incoming weights for each dead unit. Its outgoing weights become 0, so predictions are unchanged."""
        params, state, steps = self.params, self.state, int(self.state.optimizer.steps[0])
        if steps - self._last_reinitialization_step < _DEAD_UNIT_STEPS:
            return
        matrices, second_moments = self.matrices, get_layer_matrices(params.sizes, state.optimizer.squares)
        for layer, received in enumerate(get_layer_matrices(params.sizes, state.received_gradient)[:-1]):
            if (dead := ~received[-1]).any():
                random = np.random.default_rng([abs(int(state.rng_state[0])), steps, layer])
                bound, fan_in = math.sqrt(6 / sum(matrices[layer].shape)), len(matrices[layer]) - 1
                matrices[layer][:-1, dead] = random.uniform(-bound, bound, (fan_in, dead.sum()))
                matrices[layer][-1, dead], matrices[layer + 1][:-1][dead] = 0.01, 0
                # With second moments of 0, Adam's first steps would be very large.
                incoming, outgoing = second_moments[layer : layer + 2]
                incoming[:, dead], outgoing[:-1][dead] = incoming.mean(), outgoing.mean()
                self.history.reinitialized_count += int(dead.sum())
        state.received_gradient[:], self._last_reinitialization_step = False, steps


def fit_full_batch(
    evaluator: FullBatchEvaluator,
    objective: Objective,
    config: TrainingConfig,
    history: TrainingHistory,
    validation: FullBatchEvaluator | None,
    restore_best: bool,
    report_progress: Callable[[int], None],
) -> bool:
    """Minimize by L-BFGS or conjugate gradients. Return False if `config.epochs` is reached first."""
    from scipy.optimize import OptimizeResult, minimize

    weights = evaluator.params.weights
    best_loss, best_iteration, best_weights, first = math.inf, 0, weights.copy(), len(history.losses)

    def evaluate(point: Array) -> tuple[float, Array]:
        value, gradient = evaluator.compute_value_and_gradient(objective, point.astype(weights.dtype))
        return value, gradient.astype(np.float64, copy=False)

    def on_iteration_end(intermediate_result: OptimizeResult) -> None:
        nonlocal best_loss, best_iteration
        weights[:] = intermediate_result.x
        history.losses.append(float(intermediate_result.fun))
        report_progress(done := len(history.losses) - first)
        if validation:
            history.validation_losses.append(loss := validation.compute_mean_loss(objective))
            if loss < best_loss:
                best_loss, best_iteration, best_weights[:] = loss, done, weights
            if restore_best and done - best_iteration >= config.n_iter_no_change:
                raise StopIteration

    options = {"maxiter": config.epochs, "gtol": config.tolerance}
    options |= {"maxfun": config.max_evaluations} if config.solver == "lbfgs" else {}
    method, initial = "L-BFGS-B" if config.solver == "lbfgs" else "CG", weights.astype(float)
    with limit_blas_threads():
        result = minimize(evaluate, initial, jac=True, method=method, options=options, callback=on_iteration_end)
    weights[:] = best_weights if restore_best and best_iteration else result.x
    history.rows_seen += len(evaluator.indices) * result.nit
    if len(history.losses) == first:
        history.losses.append(float(result.fun))
    return result.status != 1


@contextmanager
def show_progress(title: str, epochs: int, history: TrainingHistory) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances it to an epoch."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = title, BarColumn(), MofNCompleteColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=epochs)

        def report(epoch: int) -> None:
            suffix = f", validation {history.validation_losses[-1]:.4g}" if history.validation_losses else ""
            bar.update(task, completed=epoch, description=f"loss {history.losses[-1]:.4g}{suffix}")

        yield report
        bar.update(task, total=bar.tasks[0].completed)
