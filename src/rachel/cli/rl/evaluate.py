"""`rachel evaluate`"""

from pathlib import Path

from rachel.cli.output import print_json, print_summary
from rachel.cli.rl.loading import load_agent
from rachel.reports.summary import Summary
from rachel.rl.agents.base import Agent
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.evaluation.report import create_evaluation_report
from rachel.rl.reporting import summarize_evaluation


def evaluate_agent(
    agent: Agent,
    env_factory: EnvFactory,
    episodes: int | None,
    against: list[str],
    opening: int | None,
    seed: int,
    as_json: bool,
) -> None:
    opponents = {
        name: load_agent(Path(name)) if Path(name).suffix or Path(name).is_file() else name for name in against
    }
    evaluation = create_evaluation_report(agent, env_factory, episodes, seed, opponents, opening)
    if as_json:
        return print_json({"agent": agent.command_name, "steps": agent.steps} | evaluation.as_dict())
    summary, name = Summary(), type(agent).__name__
    summary.add_text(
        f"{name} on {env_factory.name}, after {agent.steps:,} {agent.step_name}s of training.", style="headline"
    )
    print_summary(summarize_evaluation(evaluation, summary))
