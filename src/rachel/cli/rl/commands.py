"""The commands for games and agents. Each imports its implementation only when it runs, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rachel.cli.options import File, Force, Json, Param, Report, Seed
from rachel.cli.settings import parse_alternatives, parse_settings
from rachel.cli.tables.commands import evaluate_table_model
from rachel.cli.tables.options import add_read_options
from rachel.errors import RachelError
from rachel.tables.io.options import ReadOptions

app = typer.Typer()
ENV_HELP = (
    "cards, gridworld, tictactoe, connect4, kuhn, leduc, openspiel:NAME, a Gymnasium id, or path/to/file.py:Name."
)
Env = Annotated[str, Argument(metavar="ENV", help=ENV_HELP)]
EnvOption = Annotated[str | None, Option("--env", metavar="ENV", help="The env, if the file does not name it.")]
Set = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="An option of the game.")]
AgentName = Annotated[
    str | None, Option("--agent", help="neural-q, q-learning, dyna-q, ppo, cfr or alphazero. Left out, it is chosen.")
]
Steps = Annotated[int | None, Option(help="Steps to train for. Left out, it trains until play stops improving.")]
Episodes = Annotated[int | None, Option(help="Episodes to score on. Left out, it depends on their length.")]


@app.command()
def train(
    env: Env,
    settings: Set = None,
    agent_name: AgentName = None,
    param: Param = None,
    preset: Annotated[str | None, Option(help="paper: the settings of the paper's own program.")] = None,
    steps: Steps = None,
    seconds: Annotated[float | None, Option(help="Seconds to train for.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same agent. [default: 0]")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Where to save. Left out, a new file here.")] = None,
    resume: Annotated[Path | None, Option(metavar="FILE", help="Continue a saved or interrupted run.")] = None,
    episodes: Episodes = None,
    report: Report = None,
    tensorboard: Annotated[Path | None, Option(metavar="DIR", help="Log the run for TensorBoard.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train an agent, and show how close to optimal it plays."""
    from rachel.cli.rl.train import TrainingJob, create_agent, restore_agent

    parameters = parse_settings(param, "--param")
    agent, env_factory, reason = (
        restore_agent(resume, env, settings, agent_name, parameters, seed)
        if resume
        else create_agent(env, settings, agent_name, parameters, seed, preset)
    )
    job = TrainingJob(agent, env_factory, steps, seconds, episodes, out, resume, report)
    job.validate(env, force)
    job.print_result(*job.train(tensorboard), reason, json)


@app.command()
@add_read_options
def evaluate(
    options: ReadOptions,
    file: File,
    data: Annotated[Path | None, Option("--data", metavar="DATA", help="Labeled rows, for a table model.")] = None,
    env: EnvOption = None,
    settings: Set = None,
    episodes: Episodes = None,
    against: Annotated[
        list[str] | None, Option(metavar="PLAYER", help="random, lookahead:DEPTH, mcts:N, exact or a saved agent.")
    ] = None,
    opening: Annotated[int | None, Option(help="Random moves at the start of each game against an opponent.")] = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Score a saved agent on fresh episodes, or a model from `rachel fit` on labeled rows."""
    if data is not None:
        if env or settings or episodes or against or opening is not None:
            raise RachelError("--data scores a table model, so it takes none of the options for games.")
        return evaluate_table_model(file, data, options, json)
    from rachel.cli.rl.evaluate import evaluate_agent
    from rachel.cli.rl.loading import load_agent_and_env

    evaluate_agent(*load_agent_and_env(file, env, settings), episodes, against or [], opening, seed, json)


@app.command()
def play(
    file: File,
    env: EnvOption = None,
    settings: Set = None,
    human: Annotated[
        bool | None, Option("--human/--watch", help="Play yourself, with hints, or watch. With opponents you play.")
    ] = None,
    seat: Annotated[int, Option(min=1, help="Your seat, counting from 1.")] = 1,
    speed: Annotated[float, Option(min=0.01, help="Steps a second, when watching in a terminal.")] = 5,
    seed: Annotated[int | None, Option(min=0, help="The same seed deals the same game.")] = None,
) -> None:
    """Watch a saved agent, or play with or against it."""
    from rachel.cli.rl.loading import load_agent_and_env
    from rachel.cli.rl.play import play_episode

    play_episode(*load_agent_and_env(file, env, settings), human, seat, speed, seed)


@app.command()
def solve(
    env: Env,
    settings: Set = None,
    gamma: Annotated[float, Option(help="The discount.")] = 1.0,
    average: Annotated[bool, Option("--average", help="Maximise the long-run reward of a step.")] = False,
    tolerance: Annotated[float | None, Option(help="With hidden information, the exploitability to reach.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write the policy as a table, or an equilibrium as FILE.rachel.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Find a game's exact value and optimal policy."""
    from rachel.cli.outputs import OutputKind, check_output
    from rachel.cli.rl.loading import create_env, get_env_file
    from rachel.cli.rl.solve import is_model_path, solve_env

    kind = OutputKind.AGENT if is_model_path(out) else OutputKind.POLICY_TABLE
    check_output(out, kind, inputs=[get_env_file(env)], force=force)
    solve_env(create_env(env, parse_settings(settings, "--set")), gamma, average, tolerance, out, json)


@app.command()
def check(
    env: Env,
    settings: Set = None,
    games: Annotated[int, Option(min=1, help="The most games to play.")] = 200,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Play random games, and report broken rules."""
    from rachel.cli.rl.check import check_env
    from rachel.cli.rl.loading import create_env

    check_env(create_env(env, parse_settings(settings, "--set")), games, seed, json)


@app.command()
def sweep(
    env: Env,
    out: Annotated[Path, Option(metavar="DIR", help="The directory for results. Finished runs in it are reused.")],
    settings: Annotated[list[str] | None, Option("--set", metavar="NAME=A,B", help="Options of the game.")] = None,
    param: Annotated[list[str] | None, Option(metavar="NAME=A,B", help="Parameters of the agent.")] = None,
    agent: AgentName = None,
    steps: Steps = None,
    seeds: Annotated[int, Option(help="Runs of each setting.")] = 3,
    samples: Annotated[int | None, Option(help="Draw this many settings. A value may then be LOW..HIGH.")] = None,
    seed: Seed = 0,
    episodes: Episodes = None,
    jobs: Annotated[int, Option(help="Processes to use. -1 is one for each core.")] = -1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Dask cluster.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Compare settings over several seeds."""
    import rachel
    from rachel.cli.outputs import check_sweep_directory
    from rachel.cli.rl.sweep import report_sweep, show_sweep_progress

    check_sweep_directory(out, force)
    with show_sweep_progress() as progress:
        result = rachel.sweep(
            env,
            out=out,
            options=parse_alternatives(settings, "--set"),
            parameters=parse_alternatives(param, "--param"),
            agent=agent,
            steps=steps,
            seeds=seeds,
            samples=samples,
            seed=seed,
            episodes=episodes,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        )
    report_sweep(result, env, out, json)
