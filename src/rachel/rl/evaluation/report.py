"""A trained agent's evaluation, compared with the optimum, with random play and with opponents."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rachel.core.statistics import Estimate, compute_mean_interval
from rachel.errors import RachelError, UnsolvableError
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import PolicyLike
from rachel.rl.evaluation.best_response import estimate_exploitability
from rachel.rl.evaluation.evaluation import Evaluation, PlayerResult, evaluate
from rachel.rl.evaluation.exploitability import grade_on_tree
from rachel.rl.evaluation.gap import Gap, compute_optimality_gap, solve_for_report
from rachel.rl.evaluation.ladder import Rung, play_ladder
from rachel.rl.evaluation.opponents import limit_search, resolve_policy
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.information import Information, detect_information
from rachel.rl.search.mcts import SearchPolicy
from rachel.rl.solvers.equilibrium import Equilibrium, solve_equilibrium

_SELF_PLAY = "itself"
_MAX_SIMULATIONS_COMPILED, _MAX_SIMULATIONS_PYTHON = 400, 32  # for each move of an AlphaZero agent
_EQUILIBRIUM_TOLERANCE = 1e-4  # of the range of returns
_MAX_SOLVED_NODES = 1_000_000  # a larger tree is not solved just to provide an opponent


@dataclass
class EvaluationReport:
    name: str
    step_name: str
    evaluation: Evaluation
    random: Evaluation | None = None  # with several players, in the same seats against random opponents
    gap: Gap | None = None
    matches: dict[str, Evaluation] = field(default_factory=dict)  # by opponent
    game_value: float | None = None  # to the first player, under perfect play
    information: Information | None = None  # with several players
    exploitability: float | None = None  # exact
    exploitability_bound: Estimate | None = None  # against a trained best response, where there is no tree
    is_equilibrium: bool = False
    unsolved_reason: str | None = None  # why there is no gap or game value
    ladder: list[Rung] = field(default_factory=list)  # where there is no exact grade
    simulations: int | None = None  # for each move, if the agent searches

    def format_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows. Each ± is a 95% interval."""
        if self.matches:
            rows = [
                [name if number == 1 else "", str(number), *_format_player_result(seat)]
                for name, match in self.matches.items()
                for number, seat in enumerate(match.seats, 1)
            ]
            return ["Against", "Seat", "Won", "Drawn", "Lost", "Return"], rows
        rows = [
            [
                name,
                *(str(compute_mean_interval(values)) for values in (result.lengths, result.returns)),
                _format_episodes(result),
            ]
            for name, result in (("Rachel", self.evaluation), ("Random", self.random))
            if result
        ]
        if self.gap and not self.gap.exact:
            optimal = f"{self.gap.optimal:.6g}"
            rows.insert(1, ["Optimal", *([optimal, ""] if self.gap.measure == "length" else ["", optimal]), "exact"])
        return ["Player", f"{self.step_name.capitalize()}s", "Return", "Episodes"], rows

    def format_ladder(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                f"mcts:{rung.simulations}",
                f"{rung.score.mean:.0%}",
                f"{rung.score.low:.0%} to {rung.score.high:.0%}",
                str(rung.games),
            ]
            for rung in self.ladder
        ]
        return ["Ladder", "Score", "Interval", "Games"], rows

    def format_conclusions(self) -> list[str]:
        conclusions, gap = [], self.gap
        if gap and gap.exact:
            measure = f"number of {self.step_name}s" if gap.measure == "length" else gap.measure
            bound = "a player who saw the whole state could reach" if gap.upper_bound else "the optimum is"
            conclusions.append(
                f"Its exact {measure}, with no time limit, is {gap.achieved:.6g}, and {bound} {gap.optimal:.6g}."
            )
            size = f"{gap.percent:.2f}%" if gap.percent >= 0.01 else f"{gap.shortfall:.4g}"
            qualifier = "at most " if gap.upper_bound else ""
            optimal = gap.shortfall <= 0
            conclusions.append("It plays optimally." if optimal else f"The gap to optimal is {qualifier}{size}.")
        elif gap and self.evaluation.capped == self.evaluation.episodes:
            conclusions.append("The gap to optimal is unknown, because every episode was cut off before its end.")
        elif gap:
            estimate = compute_mean_interval(
                self.evaluation.lengths if gap.measure == "length" else self.evaluation.returns
            )
            margin = 100 * (estimate.high - estimate.mean) / (abs(gap.optimal) or 1)
            at_least = "at least " if self.evaluation.capped else ""
            conclusions.append(f"The gap to optimal is {at_least}{round(gap.percent, 1) + 0.0}% ± {margin:.1f}%.")
        if self.random and (match := self.matches.get("random")):
            conclusions.append(
                f"Against random play its return is {compute_mean_interval(match.returns)}. A random player's, in the "
                f"same seats, is {compute_mean_interval(self.random.returns)}."
            )
        if self.information and self.information.is_hidden:
            conclusions += [f"{self.name} has {self.information}.", *self._format_exploitability()]
        elif _SELF_PLAY in self.matches:
            conclusions.append(
                "Against itself, up to one first move for each player is random, so that the games differ."
            )
        if self.game_value is not None:
            conclusions.append(f"With perfect play on both sides, the first seat's return is {self.game_value:.4g}.")
        if self.simulations:
            conclusions.append(f"In these games it searched with {self.simulations:,} simulations a move.")
        if self.unsolved_reason:
            conclusions.append(f"The gap to optimal is unknown. {self.unsolved_reason}")
        if not self.beats_random:
            conclusions.append("It plays no better than at random. Try more steps, or see docs/agents.md.")
        return conclusions

    def _format_exploitability(self) -> list[str]:
        if self.exploitability is not None:
            return [f"Its exact exploitability is {self.exploitability:.3g}: the mean gain of a best response to it."]
        if self.exploitability_bound is None:
            return []
        return [
            f"A best response trained against it gains {self.exploitability_bound}. That is a lower bound on its "
            "exploitability, since the game is too large for an exact one."
        ]

    @property
    def beats_random(self) -> bool:
        """Whether the return is significantly higher. Also True if that was not tested, or play is nearly optimal."""
        if self.is_equilibrium:  # it need not win, as in rock-paper-scissors
            return True
        if self.random and self.matches:
            return self.matches["random"].gain_over(self.random).low > 0
        if self.random is None or (self.gap and (self.gap.percent < 1 or self.gap.shortfall == 0)):
            return True
        gain = self.evaluation.gain_over(self.random)
        shorter = self.evaluation.length_interval[1] < self.random.length_interval[0]
        if gain.low == gain.high == 0:  # the returns tie, so the lengths decide
            return self.evaluation.mean_return > 0 and shorter
        return gain.low > 0 or (gain.mean > 0 and shorter)

    def as_dict(self) -> dict[str, Any]:
        gap = self.gap and asdict(self.gap) | {"shortfall": self.gap.shortfall, "percent": self.gap.percent}
        result = {"env": self.name, **self.evaluation.as_dict(), "beats_random": self.beats_random}
        result["unsolved_reason"] = self.unsolved_reason
        result["random"] = self.random and self.random.as_dict()
        result |= {"simulations": self.simulations} if self.simulations else {}
        if self.matches:
            against = {name: match.as_dict() for name, match in self.matches.items()}
            bound = self.exploitability_bound
            return result | {
                "against": against,
                "ladder": [rung.as_dict() for rung in self.ladder],
                "game_value": self.game_value,
                "hidden_information": bool(self.information and self.information.is_hidden),
                "exploitability": max(bound.mean, 0.0) if bound else self.exploitability,
                "exploitability_is_lower_bound": bound is not None,
                "exploitability_interval": bound and bound[1:],
            }
        return result | {"gap": gap}


def create_evaluation_report(
    agent: PolicyLike,
    env_factory: EnvFactory,
    episodes: int | None = None,
    seed: int = 0,
    opponents: Mapping[str, PolicyLike] | None = None,
    opening: int | None = None,
) -> EvaluationReport:
    step_name = env_factory.game.step_name if env_factory.game else "step"
    max_simulations = _MAX_SIMULATIONS_COMPILED if env_factory.compiled else _MAX_SIMULATIONS_PYTHON
    policy = limit_search(agent, max_simulations)
    simulations = policy.simulations if isinstance(policy, SearchPolicy) else None
    if env_factory.spaces.players == 1:
        if opponents:
            raise RachelError(f"{env_factory.name} has one player, so there is no seat for an opponent.")
        evaluation = evaluate(policy, env_factory, episodes, seed=seed)
        random_episodes, max_steps = (None, 10_000) if env_factory.compiled else (20, 2000)
        baseline = evaluate("random", env_factory, random_episodes, seed=seed, max_steps=max_steps)
        report = EvaluationReport(env_factory.name, step_name, evaluation, baseline, simulations=simulations)
        try:
            report.gap = compute_optimality_gap(agent, env_factory, evaluation)
        except UnsolvableError as error:
            report.unsolved_reason = str(error)
        return report

    def play_match(opponent: PolicyLike) -> Evaluation:
        opponent = limit_search(opponent, max_simulations)
        return evaluate(policy, env_factory, episodes, seed=seed, opponent=opponent, opening=opening)

    matches = {name: play_match(opponent) for name, opponent in (opponents or {"random": "random"}).items()}
    report = EvaluationReport(env_factory.name, step_name, next(iter(matches.values())), matches=matches)
    report.information, report.simulations = detect_information(env_factory), simulations
    strong: dict[str, PolicyLike]
    if report.information.is_hidden:
        equilibrium = _grade_mixed_strategy(report, agent, env_factory, seed)
        strong = {"exact": equilibrium} if equilibrium else {}
    else:
        try:
            solution = solve_for_report(env_factory)
        except UnsolvableError as error:
            solution, report.unsolved_reason = None, str(error)
        report.game_value = solution.value if solution and solution.gamma == 1 else None
        strong = {"exact": "exact"} if solution else {"lookahead:2": "lookahead:2"} if env_factory.compiled else {}
        if env_factory.game and not solution and not opponents:
            report.ladder = play_ladder(resolve_policy(policy, env_factory), env_factory, seed, episodes)
    if not opponents:
        matches |= {name: play_match(opponent) for name, opponent in (strong | {_SELF_PLAY: agent}).items()}
    if match := matches.get("random"):
        report.random = evaluate("random", env_factory, match.seats[0].games, seed=seed, opening=opening)
    return report


def _grade_mixed_strategy(
    report: EvaluationReport, agent: PolicyLike, env_factory: EnvFactory, seed: int
) -> Equilibrium | None:
    """Set the report's exploitability and game value. Return an equilibrium to play against, if one was computed."""
    try:
        grade, tree = grade_on_tree(agent, env_factory), build_game_tree(env_factory)
    except UnsolvableError:
        report.exploitability_bound = estimate_exploitability(agent, env_factory, seed=seed)
        return None
    tolerance = _EQUILIBRIUM_TOLERANCE * tree.return_range
    report.exploitability, report.is_equilibrium = grade.exploitability, grade.exploitability <= tolerance
    if tree.spaces.players != 2 or not tree.is_constant_sum:
        return None
    equilibrium, value = None, float(grade.returns[0])
    if not report.is_equilibrium:
        if tree.node_count > _MAX_SOLVED_NODES:
            return None
        try:
            equilibrium = solve_equilibrium(env_factory, None)
        except UnsolvableError:  # the observation forgets something that an equilibrium needs
            return None
        value = equilibrium.value
    report.game_value = value if abs(value) > (equilibrium or grade).exploitability else 0.0
    return equilibrium


def _format_player_result(result: PlayerResult) -> list[str]:
    fractions = result.wins, result.draws, result.losses
    percentages = [f"{mean:.1%} ± {100 * max(mean - low, high - mean):.1f}" for mean, low, high in fractions]
    return [*percentages, str(result.returns)]


def _format_episodes(evaluation: Evaluation) -> str:
    return f"{evaluation.episodes:,}" + (f", {evaluation.capped:,} cut off" if evaluation.capped else "")
