"""Each function returns a Matplotlib figure. None uses pyplot, so none opens a window.

A plot that shows only part of its data says so in its title.
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator
from numpy.typing import ArrayLike

from rachel.reports.labels import shorten_label, shorten_labels

# Okabe and Ito's palette, which is safe for color-blind readers.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#B8A800"]
MARKERS = "os^Dv<>pX"  # a count coprime to that of the colors, so that 72 pairs are distinct
FIGURE_WIDTH = 5.4  # inches
STYLE: Any = {
    "text.parse_math": False,  # a label such as $x_ is text
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 8),
    "grid.color": "#ECECEC",
    "legend.frameon": False,
    "font.size": 9.5,
}
_MAX_POINTS = 3000
_MAX_CLASSES = 30
_MAX_COLUMNS = 15
_MAX_COMPONENTS = 40
_MAX_LEGEND_CLUSTERS = 30
_MAX_CATEGORIES = 60
_MAX_BINS = 40


def _apply_style[**Parameters](plot: Callable[Parameters, Axes]) -> Callable[Parameters, Figure]:
    @wraps(plot)
    def draw(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Figure:
        with matplotlib.rc_context(STYLE):
            return plot(*args, **kwargs).figure  # type: ignore[return-value]

    return draw


def _create_axes(title: str, x_label: str, y_label: str, height: float = 3.5, width: float = FIGURE_WIDTH) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.set(title=title, xlabel=shorten_label(x_label, 60), ylabel=shorten_label(y_label, 45))
    return axes


def _format_title(title: str, shown_count: int, total_count: int, selection: str = "first") -> str:
    return title if shown_count >= total_count else f"{title}\n({selection} {shown_count:,} of {total_count:,})"


def _set_log_scale(axis: Axis) -> None:
    """Matplotlib's own labels for a log axis are formulas, which the style turns off."""
    axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter("")


def _format_steps_axis(axes: Axes) -> None:
    """Use suffixes such as 1.5M, unless the range is so narrow that rounding would make labels equal."""
    low, high = axes.get_xlim()
    is_narrow = high - low < 0.01 * high
    axes.xaxis.set_major_locator(MaxNLocator(4 if is_narrow else 7, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}" if is_narrow else EngFormatter(sep=""))


@_apply_style
def learning_curve(
    history: Sequence[Mapping[str, float]], measure: str = "return", optimum: float | None = None, label: str = ""
) -> Axes:
    """Plot the running average of "return" or "length", or "reward_per_step", from `agent.history`."""
    key = measure if measure == "reward_per_step" else f"running_{measure}"
    axes = _create_axes("Learning curve", "steps of training", label or measure.replace("_", " "))
    values = np.array([point[key] for point in history], float)
    axes.plot([point["steps"] for point in history], values, label="in training, exploring")
    if optimum is not None:
        axes.axhline(optimum, color=COLORS[1], linestyle="--", label=f"optimum: {optimum:.5g}")
    if measure == "length" and np.nanmax(values, initial=0) > 20 * np.nanmin(values, initial=np.inf):
        _set_log_scale(axes.yaxis)
    _format_steps_axis(axes)
    axes.legend()
    return axes


@_apply_style
def curves_with_bands(curves: Mapping[str, Sequence[tuple[Any, Any]]], label: str) -> Axes:
    """Plot the mean and the range of each name's runs, which are (steps, values). The first 8 names are shown."""
    names = list(curves)[: len(COLORS)]
    legend_labels = [textwrap.fill(text, 60) for text in shorten_labels(names, 170)]
    title = _format_title("Learning curves, with the range across seeds", len(names), len(curves), "top")
    legend_height = 0.17 * sum(text.count("\n") + 1.3 for text in legend_labels)
    axes, lines = _create_axes(title, "steps of training", label, 3.5 + legend_height), []
    for runs in map(curves.__getitem__, names):
        steps = np.linspace(max(run[0][0] for run in runs), min(run[0][-1] for run in runs), 100)
        values = np.array([np.interp(steps, run[0], np.array(run[1], float)) for run in runs])
        lines += axes.plot(steps, values.mean(axis=0))
        color = lines[-1].get_color()
        axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=color, alpha=0.15, linewidth=0)
    _format_steps_axis(axes)
    axes.figure.legend(lines, legend_labels, loc="outside lower left", fontsize=8.5)
    return axes


@_apply_style
def training_curves(training: Sequence[float], validation: Sequence[float] = ()) -> Axes:
    """Plot a network's cost after each epoch, such as `loss_curve_` and `validation_loss_curve_`."""
    axes = _create_axes("Cost during a network's training", "epoch", "cost")
    for label, values, line_style in ("training", training, "-"), ("validation", validation, "--"):
        if len(values):
            axes.plot(np.arange(len(values)) + 1, values, line_style, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return axes


@_apply_style
def cost_against(
    name: str, settings: Sequence[float], training: Sequence[float], validation: Sequence[float], cost: str = "cost"
) -> Axes:
    """Plot training and validation cost for each value in `settings`: on a log axis, unless all are integers."""
    axes, order = _create_axes(f"Cost against {name}", name, cost), np.argsort(settings)
    for label, values, line_style in ("training", training, "o-"), ("validation", validation, "s--"):
        axes.plot(np.take(settings, order), np.take(values, order), line_style, label=label)
    if all(isinstance(setting, int) for setting in settings):
        axes.set_xticks(list(settings))
    else:
        _set_log_scale(axes.xaxis)
    if 0 < 100 * min(*training, *validation) < max(*training, *validation):
        _set_log_scale(axes.yaxis)
    axes.legend()
    return axes


@_apply_style
def predicted_against_actual(actual: ArrayLike, predicted: ArrayLike, name: str = "value") -> Axes:
    stride = math.ceil(np.size(actual) / _MAX_POINTS)
    x, y = np.asarray(actual)[::stride], np.asarray(predicted)[::stride]
    title = _format_title("Test rows", len(x), np.size(actual), "a sample of")
    axes = _create_axes(title, f"actual {name}", "predicted")
    axes.scatter(x, y, s=9 if len(x) > 300 else 20, alpha=0.45, linewidths=0, rasterized=True)
    axes.axline((x.mean(), x.mean()), slope=1, color=COLORS[1], linestyle="--", label="a perfect prediction")
    axes.locator_params(axis="x", nbins=5)  # so that long tick labels do not overlap
    axes.legend()
    return axes


@_apply_style
def confusion_matrix(actual: ArrayLike, predicted: ArrayLike, labels: Sequence[str]) -> Axes:
    """`actual` and `predicted` are indices into `labels`. The 30 most frequent classes are shown."""
    actual, predicted = np.asarray(actual), np.asarray(predicted)
    totals = np.bincount(actual, minlength=len(labels))
    classes = np.sort(np.argsort(-totals, kind="stable")[:_MAX_CLASSES])
    counts = np.array([np.bincount(predicted[actual == index], minlength=len(labels))[classes] for index in classes])
    fractions = counts / np.maximum(totals[classes, None], 1)
    names = shorten_labels((labels[index] for index in classes), 20)
    # The figure grows so that each cell fits its count at the normal font size. Sizes are in inches.
    cell_width, label_width = 0.07 + 0.085 * max(len(str(counts.max())), 2), 0.085 * max(map(len, names))
    width = max(FIGURE_WIDTH, 0.8 + label_width + cell_width * len(classes))
    is_rotated = label_width * len(classes) > width - 1 - label_width
    height = max(3.5, 1.2 + 0.24 * len(classes) + (label_width if is_rotated else 0))
    title = _format_title("Test rows, by class", len(classes), len(labels), "most frequent")
    axes = _create_axes(title, "predicted", "actual", height, width)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(classes)), names, rotation=90 if is_rotated else 0)
    axes.set_yticks(range(len(classes)), names)
    axes.grid(False)
    borders = np.arange(1, len(classes)) - 0.5
    axes.hlines(borders, *axes.get_xlim(), color="white")
    axes.vlines(borders, *axes.get_ylim(), color="white")
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    return axes


@_apply_style
def importance(falls: Mapping[str, float], measure: str = "score") -> Axes:
    """Plot each column's permutation importance: the decrease in `measure`. The first 15 are shown."""
    names = list(falls)[:_MAX_COLUMNS]
    title = _format_title("Which columns matter", len(names), len(falls), "top")
    axes = _create_axes(title, f"fall in {measure} when shuffled", "", max(3.5, 1.2 + 0.18 * len(names)))
    axes.barh(range(len(names)), [falls[name] for name in names])
    axes.set_yticks(range(len(names)), shorten_labels(names, 28))
    axes.invert_yaxis()
    axes.locator_params(axis="x", nbins=5)
    axes.grid(False, axis="y")
    return axes


@_apply_style
def scatter(points: ArrayLike, clusters: ArrayLike | None = None) -> Axes:
    """Plot the first two columns of `points`, which are principal components, marked by `clusters` if given."""
    points = np.asarray(points)
    stride = math.ceil(len(points) / _MAX_POINTS)
    sample = np.pad(points[::stride, :2], ((0, 0), (0, 1)))  # y = 0 if there is only one component
    title = _format_title("Rows on the first two components", len(sample), len(points), "a sample of")
    axes = _create_axes(title, "component 1", "component 2")
    labels = np.zeros(len(points)) if clusters is None else np.asarray(clusters)
    groups = np.unique(labels)
    for index, group in enumerate(groups):
        x, y = sample[labels[::stride] == group, :2].T
        marker = MARKERS[index % len(MARKERS)]
        axes.scatter(x, y, 14, marker=marker, alpha=0.6, linewidths=0, rasterized=True, label=str(group))
    if clusters is not None and len(groups) <= _MAX_LEGEND_CLUSTERS:
        axes.figure.legend(
            title="cluster", loc="outside right center", ncols=math.ceil(len(groups) / 12), columnspacing=0.3
        )
    return axes


@_apply_style
def silhouettes(by_count: Mapping[int, float]) -> Axes:
    """Plot the silhouette coefficient for each number of clusters."""
    axes = _create_axes("How distinct the clusters are", "number of clusters", "silhouette (higher is better)")
    axes.plot(*zip(*sorted(by_count.items()), strict=True), "o-")
    axes.xaxis.set_major_locator(MaxNLocator(14, integer=True))
    return axes


@_apply_style
def explained_variance(ratios: Sequence[float]) -> Axes:
    """Plot a PCA's `explained_variance_ratio_`. The first 40 components are shown."""
    percents = 100 * np.asarray(ratios[:_MAX_COMPONENTS])
    title = _format_title("Explained variance", len(percents), len(ratios))
    axes, components = _create_axes(title, "component", "% of the variance"), np.arange(len(percents)) + 1
    axes.bar(components, percents, label="each")
    axes.plot(components, percents.cumsum(), "o-", color=COLORS[1], markersize=4, label="together")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return axes


@_apply_style
def plot_intervals(
    title: str,
    x_label: str,
    categories: Sequence[str],
    series: Mapping[str, ArrayLike],
    reference: tuple[str, float] | None = None,
) -> Axes:
    """Plot a point and an interval for each category and series. The first 8 series and 60 categories are shown.

    Each series has a row (mean, low, high) for each category, or NaN. `reference` labels a vertical line.
    """
    names, count = list(series)[: len(COLORS)], min(len(categories), _MAX_CATEGORIES)
    title = _format_title(_format_title(title, count, len(categories)), len(names), len(series))
    row_height = 0.12 + 0.05 * len(names)
    axes = _create_axes(title, x_label, "", max(2.8, 1.5 + row_height * count + 0.1 * len(names)))
    for index, (name, label) in enumerate(zip(names, shorten_labels(names, 36), strict=True)):
        means, lows, highs = np.asarray(series[name], float)[:count].T
        positions = np.arange(count) + 0.5 * ((index + 0.5) / len(names) - 0.5)
        errors = np.nan_to_num([means - lows, highs - means], posinf=0).clip(0)
        axes.errorbar(means, positions, xerr=errors, fmt=MARKERS[index], markersize=5, capsize=2, label=label)
    if reference:
        axes.axvline(reference[1], color="#555555", linestyle="--", linewidth=1, label=reference[0])
    axes.set_yticks(range(count), shorten_labels(categories[:count], 24))
    axes.set_ylim(count - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=6)
    if len(names) > 1 or reference:
        axes.figure.legend(loc="outside lower center", ncols=3 if max(map(len, names)) < 16 else 2)
    return axes


@_apply_style
def plot_distributions(title: str, x_label: str, series: Mapping[str, Sequence[tuple[int, int]]]) -> Axes:
    """Plot histograms of (integer value, count) pairs. The last bar also holds all above the 99.5th percentile."""
    names = list(series)[: len(COLORS)]
    axes = _create_axes(_format_title(title, len(names), len(series)), x_label, "% of games")
    columns = [np.transpose(series[name]) for name in names]
    low = min(values.min() for values, _ in columns)
    high = max(np.quantile(values, 0.995, weights=counts, method="inverted_cdf") for values, counts in columns)
    bin_width = math.ceil((high - low + 1) / _MAX_BINS)
    edges = np.arange(low, high + bin_width + 1, bin_width) - 0.5
    for label, color, (values, counts) in zip(shorten_labels(names, 36), COLORS, columns, strict=False):
        percents = np.histogram(np.minimum(values, high), edges, weights=100 * counts / counts.sum())[0]
        axes.stairs(percents, edges, fill=True, color=color, alpha=0.15)
        axes.stairs(percents, edges, color=color, linewidth=1.5, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.legend()
    return axes
