import itertools

import numpy as np
import pytest

from rachel.reports import plots
from rachel.reports.labels import shorten_labels
from rachel.reports.summary import format_number


def get_texts(labels):
    return [label.get_text() for label in labels]


def assert_disjoint(artists):
    boxes = [artist.get_window_extent() for artist in artists]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize(
    "pattern", ["{}" + "x" * 60, "x" * 60 + "{}", "x" * 40 + "{}" + "y" * 40, "x" * 30 + "{0}" + "y" * 50 + "{0}z" * 9]
)
def test_shortened_labels_show_their_difference(pattern):
    labels = shorten_labels([pattern.format(word) for word in ("red", "blue")], 24)
    assert ("red" in labels[0], "blue" in labels[1], max(map(len, labels))) == (True, True, 24)


def test_labels_that_stay_equal_are_numbered():
    assert shorten_labels(["a b", "a\tb", "c"], 20) == ["a b #1", "a b #2", "c"]


def test_sweep_legend_fits_and_title_counts_settings():
    names = [f"learning_rate=0.00{a}, replay_size={b}0000, target_rate=0.0{c}, x=1" for a, b, c in np.ndindex(4, 2, 2)]
    figure = plots.curves_with_bands({name: [([0, 100], [0, 1])] for name in names}, "return")
    figure.draw_without_rendering()
    [legend], [axes] = figure.legends, figure.axes
    assert [text.replace("\n", " ") for text in get_texts(legend.get_texts())] == names[:8]
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    assert "top 8 of 16" in axes.get_title(loc="left")


@pytest.mark.parametrize("steps", [(1_000_000, 1_000_004), (1_000_000, 1_030_000), (0, 3), (0, 2_000_000)])
def test_step_ticks_are_distinct(steps):
    figure = plots.learning_curve([{"steps": step, "running_return": step} for step in steps])
    figure.draw_without_rendering()
    labels = get_texts(figure.axes[0].get_xticklabels())
    assert len(set(labels)) == len(labels) > 2


def test_confusion_matrix_of_26_classes_is_legible():
    actual = np.repeat(np.arange(26), 150)
    predicted = np.where(np.arange(len(actual)) % 150 < 120, actual, (actual + 1) % 26)
    figure = plots.confusion_matrix(actual, predicted, list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    figure.draw_without_rendering()
    [axes] = figure.axes
    assert sorted(get_texts(axes.texts)) == ["120"] * 26 + ["30"] * 26
    assert min(text.get_fontsize() for text in axes.texts) >= 9
    assert_disjoint(axes.texts)
    assert_disjoint(axes.get_yticklabels())


@pytest.mark.parametrize(
    ("plot", "arguments", "expected"),
    [
        (plots.importance, [dict.fromkeys(map(str, range(20)), 1.0)], "top 15 of 20"),
        (plots.explained_variance, [[0.02] * 50], "first 40 of 50"),
        (plots.scatter, [np.zeros((4000, 2))], "a sample of 2,000 of 4,000"),
        (plots.confusion_matrix, [range(31), range(31), list(map(str, range(31)))], "most frequent 30 of 31"),
    ],
)
def test_title_reports_omitted_data(plot, arguments, expected):
    assert expected in plot(*arguments).axes[0].get_title(loc="left")


def test_format_number_leaves_years_ungrouped():
    assert list(map(format_number, [1990.2, 12345.6, 0.123456])) == ["1990", "12,346", "0.1235"]
