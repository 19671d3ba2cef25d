"""`rachel check`"""

from dataclasses import asdict

import typer

from rachel.cli.output import print_json, print_line
from rachel.rl.compiler.checks import CheckReport, check_rules
from rachel.rl.compiler.runner import wrap_rules_error
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import RandomPolicy
from rachel.rl.envs.rollout import play_episodes
from rachel.rl.game_tree.information import detect_information


def check_env(env_factory: EnvFactory, games: int, seed: int, as_json: bool) -> None:
    def check() -> CheckReport:
        runner = env_factory.runner
        return check_rules(runner, games, seed) if runner else _check_outputs(env_factory, games, seed)

    report, name = env_factory.run_with_widening(check), env_factory.name
    is_judged = env_factory.game and env_factory.spaces.players > 1 and not report.problems
    information = detect_information(env_factory) if is_judged else None
    if as_json:
        hidden = {"hidden_information": information.is_hidden} if information else {}
        print_json({"env": name, "ok": not report.problems} | asdict(report) | hidden)
    elif report.problems:
        print_line("\n".join(report.problems), "red")
    else:
        print_line(f"{name} broke no rule in {report.games:,} random games and {report.steps:,} steps.", "bold")
        print_line(f"It has {env_factory.spaces}{', and it compiles' if report.compiled else ''}.")
        if information:
            print_line(f"It has {information}.")
        for warning in report.remarks:
            print_line(warning, "yellow")
    if report.problems:
        raise typer.Exit(1)


def _check_outputs(env_factory: EnvFactory, games: int, seed: int) -> CheckReport:
    """Validate what `reset` and `step` return, for an env that does not expose its rules."""
    try:
        results = play_episodes(RandomPolicy(), env_factory, min(games, 50), seed, 2000)
    except Exception as error:
        problem = wrap_rules_error(env_factory.name, error, "playing at random", f"The seed {seed} replays it.")
        return CheckReport(problems=[str(problem)])
    return CheckReport(len(results.lengths), int((~results.capped).sum()), int(results.lengths.sum()))
