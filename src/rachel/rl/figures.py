"""Report figures for training runs and sweeps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from rachel.reports import plots

if TYPE_CHECKING:
    from rachel.rl.agents.base import Agent
    from rachel.rl.evaluation.report import EvaluationReport
    from rachel.rl.sweeps.sweep import Sweep


def plot_training(agent: Agent, report: EvaluationReport) -> Iterator[Figure]:
    if points := [point for point in agent.history if "exploitability" in point]:
        curve = [{"steps": point["steps"], "running_exploitability": point["exploitability"]} for point in points]
        figure = plots.learning_curve(curve, "exploitability")
        figure.axes[0].set(xlabel="iterations", yscale="log" if points[-1]["exploitability"] > 0 else "linear")
        figure.axes[0].legend().remove()
        yield figure
        return
    gap, label = report.gap, f"{report.step_name}s in an episode"
    measure = {"length": "length", "reward per step": "reward_per_step"}.get(gap.measure if gap else "", "return")
    optimum = gap.optimal if gap and gap.measure != "discounted return" else report.game_value
    yield plots.learning_curve(agent.history, measure, optimum, label if measure == "length" else "")
    if measure == "return":
        yield plots.learning_curve(agent.history, "length", label=label)


def plot_sweep(sweep: Sweep) -> Iterator[Figure]:
    for key, label in ("running_return", "return"), ("running_length", "steps in an episode"):
        runs = {
            setting.label: [(run["curve"]["steps"], run["curve"][key]) for run in setting.runs]
            for setting in sweep.ranking
        }
        values = {value for curves in runs.values() for _, curve in curves for value in curve if value == value}
        if len(values - {None}) > 1:  # skip constant curves
            yield plots.curves_with_bands(runs, label)
