import numpy as np
import polars as pl
import pytest

from rachel.tables.automl.pipeline import FitSettings, fit_table
from rachel.tables.automl.unsupervised import cluster_table
from rachel.tables.figures import plot_fit
from rachel.tables.reporting import summarize_clustering
from rachel.tables.schema.table import build_table

FRAME = pl.DataFrame(np.random.default_rng(0).normal(size=(1000, 2)), ["x", "y"])


def test_summary_lists_every_cluster():
    parts = summarize_clustering(cluster_table(build_table(FRAME[:100]), 14)).parts
    headers = [part.header for part in parts if getattr(part, "header", [""])[0] == "Cluster"]
    assert [name for header in headers for name in header[1:]] == [str(number) for number in range(1, 15)]


def test_training_curves_exclude_penalty():
    settings = FitSettings(model="network", parameters={"alpha": 3.0, "max_iter": 6})
    figures = plot_fit(fit_table(build_table(FRAME, target="y"), settings))
    axes = next(figure.axes[0] for figure in figures if figure.axes[0].get_xlabel() == "epoch")
    for line in axes.lines:  # the target is noise of variance 1
        assert line.get_ydata() == pytest.approx(np.ones(6), abs=0.25)
