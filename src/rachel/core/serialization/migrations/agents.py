"""Migrations of an agent's state, with the training run that a checkpoint holds. Formats 1 to 3 are the same."""

from typing import Any

# Each table maps keys of format 3 to those of format 4. Other keys are unchanged.
_MODEL_KEYS = {
    "units": "popart",
    "extremes": "reward_bounds",
    "initial": "initial_value",
    "passed_on": "propagated_values",
    "queued": "queued_states",
}
_TRAINER_KEYS = {
    "steps_before": "initial_steps",
    "round": "round_index",
    "stage": "stage_index",
    "chunk_left": "chunk_remaining",
    "tests_done": "round_evaluations",
}
_SELECTOR_KEYS = {"steps": "evaluation_steps", "best": "round_best", "champion": "best"}
_BATCH_KEYS = {"controls": "continuous_actions", "streams": "rng_states"}
# A learner's keys are dotted paths. The first part is dropped, and each other part is renamed.
_LEARNER_KEYS = {
    "stream": "rng_state",
    "repeats": "repeat_counts",
    "current": "current_states",
    "mover": "acting_players",
    "waiting_row": "pending_states",
    "waiting_action": "pending_actions",
    "waiting_reward": "pending_rewards",
    "awaiting_reward": "awaits_first_reward",
    "path_length": "episode_lengths",
    "path_row": "episode_states",
    "path_action": "episode_actions",
    "path_reward": "episode_rewards",
    "trail": "buffer",
    "written": "write_counts",
    "newest": "head_rows",
    "controls": "continuous_actions",
    "optimiser": "optimizer",
    "actor_optimiser": "actor_optimizer",
    "critic_optimiser": "critic_optimizer",
    "velocity": "first_moment",
    "squares": "second_moment",
}


def migrate_agent(version: int, state: dict[str, Any]) -> None:
    if version >= 4:
        return
    state["model"] = _rename_keys(state["model"], _MODEL_KEYS)
    if not (run := state.get("run")):
        return
    trainer = run["trainer"] = _rename_keys(run.pop("position"), _TRAINER_KEYS)
    trainer["budget"] = [trainer.pop("steps"), trainer.pop("seconds")]
    # Only a compiled game stored "states", and only a compiled game was trained with the defaults for games.
    trainer["compiled"] = trainer["game_defaults"] = "states" in run["batch"]
    run["batch"], run["learner"] = _rename_keys(run["batch"], _BATCH_KEYS), _migrate_learner(run["learner"])
    selector = run["selector"] = _rename_keys(run["selector"], _SELECTOR_KEYS)
    for snapshot in filter(None, (selector["round_best"], selector["best"])):
        snapshot |= {"model": _rename_keys(snapshot["model"], _MODEL_KEYS), "scores": snapshot.get("scores")}


def _rename_keys(state: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in state.items()}


def _migrate_learner(old: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys, and split the arrays that had several meanings. A learner ignores keys that it does not use."""
    new = {".".join(_LEARNER_KEYS.get(part, part) for part in key.split(".")[1:]): old[key] for key in old}
    schedule, hunger = old["explorer.schedule"], old["explorer.hunger"]
    new |= {"learning_rate": schedule[:1], "rate_horizon": schedule[:1], "epsilon": schedule[1:]}
    new |= {"remaining_reward_signals": hunger[:1], "last_reward": hunger[1:]}
    if "replay.counters" in old:
        new |= {"step_count": old["replay.counters"][:1], "update_count": old["replay.counters"][1:]}
        new |= {"is_greedy": old["replay.trail.greedy"], "stored_values": old["replay.trail.belief"]}
    if "rollout.trail.belief" in old:
        new |= {"log_probabilities": old["rollout.trail.belief"]}
        new |= {"entropy_weight": schedule[1:], "repeat_actions": hunger[:1] > 0}
    return new
