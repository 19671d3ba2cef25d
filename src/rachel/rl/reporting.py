"""Text summaries of training runs, evaluations and sweeps."""

from typing import TYPE_CHECKING

from rachel.reports.summary import Summary

if TYPE_CHECKING:
    from rachel.rl.agents.base import Agent
    from rachel.rl.evaluation.report import EvaluationReport
    from rachel.rl.sweeps.sweep import Sweep


def summarize_evaluation(report: EvaluationReport, summary: Summary) -> Summary:
    summary.add_table(*report.format_table())
    if report.ladder:
        summary.add_table(*report.format_ladder())
    summary.add_text(*report.format_conclusions(), style="headline")
    summary.add_text("Intervals are 95%.", style="aside")
    return summary


def summarize_training(agent: Agent, report: EvaluationReport, seconds: float, reason: str = "") -> Summary:
    summary = Summary()
    summary.add_text(
        f"{type(agent).__name__} learned {report.name} in {seconds:.2f} s and {agent.steps:,} {agent.step_name}s.",
        style="headline",
    )
    summary.add_text(f"It uses {agent.describe()}{f', since {reason}' if reason else ''}.", *agent.notes)
    return summarize_evaluation(report, summary)


def summarize_sweep(sweep: Sweep) -> Summary:
    summary = Summary()
    summary.add_text(
        f"{len(sweep.runs):,} runs of {sweep.agent}: {sweep.reused:,} reused, {len(sweep.failed):,} failed.",
        style="headline",
    )
    rows = [
        [rank, setting.label, str(setting.returns), str(setting.lengths), len(setting.runs)]
        for rank, setting in enumerate(sweep.ranking, 1)
    ]
    summary.add_table(["Rank", "Setting", "Return", "Steps", "Seeds"], rows, 2)
    summary.add_text("Intervals are 95%, across seeds.", style="aside")
    summary.add_text(f"The best agent, on fresh episodes: {sweep.best_score}")
    return summary
