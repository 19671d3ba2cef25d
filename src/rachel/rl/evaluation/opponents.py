"""Resolving the policies and opponents that callers name, such as "mcts:1000"."""

from collections.abc import Sequence

from rachel.errors import RachelError
from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import Policy, PolicyLike, as_policy
from rachel.rl.game_tree.information import detect_information
from rachel.rl.search.mcts import MCTS, SearchPolicy, validate_searchable

type OpponentLike = PolicyLike | Sequence[PolicyLike]


def resolve_policy(policy: PolicyLike, env_factory: EnvFactory, role: str = "policy") -> Policy:
    """Return the policy that `policy` names. An AlphaZero agent becomes its search. `role` is for error messages."""
    if isinstance(policy, AlphaZero):
        policy = policy.create_search_policy()
    elif isinstance(policy, str):
        policy = _create_named_policy(policy, env_factory, role)
    if isinstance(policy, SearchPolicy):
        validate_searchable(policy.name, env_factory)
    return as_policy(policy)


def get_policy_names(policy: PolicyLike, opponent: OpponentLike | None) -> set[str]:
    """Return the names among the arguments, without their numbers: "mcts" for "mcts:1000"."""
    opponents = opponent if isinstance(opponent, list | tuple) else [opponent]
    return {each.partition(":")[0] for each in (policy, *opponents) if isinstance(each, str)}


def limit_search(policy: PolicyLike, max_simulations: int) -> PolicyLike:
    """Return an AlphaZero agent's search with at most `max_simulations`, and any other policy unchanged."""
    if isinstance(policy, AlphaZero):
        return policy.create_search_policy(min(policy.simulations, max_simulations))
    return policy


def create_lineups(policy: Policy, opponent: OpponentLike | None, env_factory: EnvFactory) -> list[list[Policy]]:
    """Return the policies of all seats, once for each seat that `policy` takes.

    A list of opponents has one for each seat, which `policy` replaces in turn, or one for each of the other seats.
    """
    players = env_factory.spaces.players
    if not isinstance(opponent, Sequence) or isinstance(opponent, str):
        opponents = [resolve_policy("random" if opponent is None else opponent, env_factory, "opponent")] * players
    elif len(opponent) in (players - 1, players):
        opponents = [resolve_policy(each, env_factory, "opponent") for each in opponent]
    else:
        raise RachelError(
            f"{env_factory.name} has {players} seats, so a list of opponents needs {players} entries, or "
            f"{players - 1} for the other seats, not {len(opponent)}."
        )
    replaced_count = 1 if len(opponents) == players else 0
    return [[*opponents[:seat], policy, *opponents[seat + replaced_count :]] for seat in range(players)]


def _create_named_policy(name: str, env_factory: EnvFactory, role: str) -> Policy:
    kind, _, number = name.partition(":")
    has_valid_number = number.isdecimal() or not number
    if name == "random":
        return as_policy(name)
    if name == "exact":
        from rachel.rl.solvers.solution import solve

        return solve(env_factory)
    if kind == "mcts" and has_valid_number:
        return MCTS(int(number or 1000), seed=0)
    if kind == "lookahead" and has_valid_number:
        from rachel.rl.solvers.lookahead import LookAhead

        if (information := detect_information(env_factory)).is_hidden:
            raise RachelError(
                f"lookahead reads the whole state, but {env_factory.name} has {information}. "
                "Use random, exact or an agent."
            )
        return LookAhead(int(number or 2))
    raise RachelError(
        f"Unknown {role} {name!r}. Choose from: random, exact, lookahead, lookahead:DEPTH, mcts, mcts:SIMULATIONS."
    )
