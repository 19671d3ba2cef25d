"""`rachel solve`"""

import math
from pathlib import Path

from rachel._export import export
from rachel.cli.output import print_json, print_line, show_spinner
from rachel.cli.rl.loading import print_game_warnings
from rachel.errors import RachelError, UnsolvableError
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.game_tree.information import detect_information
from rachel.rl.solvers.equilibrium import Equilibrium
from rachel.rl.solvers.solution import solve

_JSON_KEYS = "value", "length", "states", "gamma", "average", "upper_bound", "exploitability"


def is_model_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".rachel"


def solve_env(
    env_factory: EnvFactory, gamma: float, average: bool, tolerance: float | None, out: Path | None, as_json: bool
) -> None:
    game = env_factory.game
    step_name = game.step_name if game else "step"
    print_game_warnings(env_factory)
    try:
        with show_spinner("Solving:") as set_status:
            set_status("compiling the rules")
            solution = solve(env_factory, gamma, average=average, tolerance=tolerance, on_progress=set_status)
    except UnsolvableError as error:
        if game and (optimum := game.optimum()):
            description = f"a return of {optimum.value:.6g} in {optimum.length:.6g} {step_name}s"
            raise UnsolvableError(f"{error} The game supplies its own optimum: {description}.") from error
        raise
    if out and not is_model_path(out):
        export(solution, out)
    elif out and isinstance(solution, Equilibrium):
        solution.save(out)
    elif out:
        raise RachelError(f"Only an equilibrium is saved as a model. Write this policy to a .csv file, not to {out}.")
    if as_json:
        returns = {"returns": solution.returns} if isinstance(solution, Equilibrium) else {}
        return print_json({"env": env_factory.name} | {key: getattr(solution, key) for key in _JSON_KEYS} | returns)
    if isinstance(solution, Equilibrium):
        return _print_equilibrium(solution, env_factory, out)
    objective = f"reward of a {step_name}" if average else "return" if gamma == 1 else f"return at gamma {gamma}"
    if env_factory.spaces.players > 1:
        objective += " for the first seat, against perfect play,"
    qualifier = "at most " if solution.upper_bound else ""
    print_line(f"{env_factory.name} has {solution.states:,} states in play.")
    print_line(f"The best expected {objective} is {qualifier}{solution.value:.7g}.", "bold")
    if math.isfinite(solution.length):
        print_line(f"That takes {solution.length:.7g} {step_name}s on average.")
    if solution.upper_bound:
        print_line("It is an upper bound: the best move depends on something that the observation hides.")
    if out:
        print_line(f"The policy is in {out}.")


def _print_equilibrium(solution: Equilibrium, env_factory: EnvFactory, out: Path | None) -> None:
    print_line(f"{env_factory.name} has {detect_information(env_factory)}.")
    print_line(f"CFR ran {solution.iterations:,} iterations on its tree of {solution.states:,} nodes.")
    returns = ", ".join(f"{value:.6g}" for value in solution.returns)
    print_line(f"The best expected return of each seat, against the others' play, is {returns}.", "bold")
    print_line(f"The exploitability is {solution.exploitability:.3g}: the mean gain of a best response.")
    if out:
        print_line(f"The policy is in {out}.")
