"""Model selection: evaluate the policy during training, and keep the best snapshot."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from rachel.core.jit import Array
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_int
from rachel.rl.envs.policies import Policy
from rachel.rl.training.comparison import MIN_EPISODES, Evaluator, compute_paired_z_score
from rachel.rl.training.interfaces import StateDict, Trainable
from rachel.rl.training.stopping import StoppingDecision, decide_stopping

_MAX_EVALUATION_FRACTION = 0.15  # mid-round evaluations are skipped beyond this fraction of the training steps


@dataclass(frozen=True)
class Snapshot:
    parameters: StateDict
    steps: int
    scores: Array | None = None  # of its mid-round evaluation

    def state_dict(self) -> StateDict:
        return {"model": self.parameters, "steps": self.steps, "scores": self.scores}


class Selector:
    """State changes only after an evaluation's last episode, so an interrupted evaluation can be repeated."""

    def __init__(self, agent: Trainable) -> None:
        self.agent = agent
        self.evaluation_steps = 0
        self.round_best: Snapshot | None = None  # of the mid-round evaluations of this round
        self.best: Snapshot | None = None  # of the finished rounds
        self.beats_random: bool | None = None

    def evaluate_mid_round(self, evaluator: Evaluator) -> None:
        min_cost = self.evaluation_steps + MIN_EPISODES * evaluator.episode_length
        if self.agent.spaces.players > 1 or min_cost > _MAX_EVALUATION_FRACTION * evaluator.trained_steps:
            return
        best_scores = self.round_best.scores if self.round_best else None
        episodes = evaluator.get_episode_count(0.02) if best_scores is None else len(best_scores)
        scores = evaluator.score_policy(self.agent, episodes, seed=0)
        if best_scores is None or compute_paired_z_score(scores, best_scores) >= 0:
            self.round_best = self._take_snapshot(scores)
        self.evaluation_steps += evaluator.step_count

    def finish_round(self, evaluator: Evaluator, automatic_budget: bool, keep_best: bool) -> StoppingDecision:
        snapshot, decision = self._select_round_result(evaluator), StoppingDecision(False)
        if automatic_budget:
            previous_best = self._get_policy(self.best) if self.best else None
            decision = decide_stopping(evaluator, self._get_policy(snapshot), previous_best)
        if not (keep_best and decision.regressed):
            self.best = snapshot
        self.round_best, self.beats_random = None, decision.beats_random
        self.evaluation_steps += evaluator.step_count
        return decision

    def _select_round_result(self, evaluator: Evaluator) -> Snapshot:
        """Return the current policy, unless `round_best` beats it on its own episodes and again on new ones."""
        if (best := self.round_best) and best.scores is not None:
            scores = evaluator.score_policy(self.agent, len(best.scores), seed=0)
            if compute_paired_z_score(scores, best.scores) < 0:
                episodes, seed = 2 * evaluator.get_episode_count(0.05), evaluator.trained_steps + 1
                best_scores = evaluator.score_policy(self._get_policy(best), episodes, seed)
                if compute_paired_z_score(best_scores, evaluator.score_policy(self.agent, episodes, seed)) > 1:
                    return best
        return self._take_snapshot()

    def _take_snapshot(self, scores: Array | None = None) -> Snapshot:
        return Snapshot(deepcopy(self.agent.get_parameters()), self.agent.steps, scores)

    def _get_policy(self, snapshot: Snapshot) -> Policy:
        return self.agent if snapshot.steps == self.agent.steps else self.agent.copy_with(snapshot.parameters)

    def state_dict(self) -> StateDict:
        return {
            "evaluation_steps": self.evaluation_steps,
            "round_best": self.round_best and self.round_best.state_dict(),
            "best": self.best and self.best.state_dict(),
            "beats_random": self.beats_random,
        }

    def load_state_dict(self, state: StateDict) -> None:
        validate_int("evaluation_steps", state["evaluation_steps"], 0)
        self.evaluation_steps, self.beats_random = state["evaluation_steps"], state["beats_random"]
        self.round_best, self.best = self._load_snapshot(state["round_best"]), self._load_snapshot(state["best"])

    def _load_snapshot(self, state: StateDict | None) -> Snapshot | None:
        if state is None:
            return None
        validate_int("a snapshot's steps", state["steps"], 0)
        if state["scores"] is not None:
            validate_int("len(scores)", len(validate_array(state["scores"], "scores", (None, 2), np.float64)), 2)
        self.agent.copy_with(state["model"])  # validates the parameters
        return Snapshot(state["model"], state["steps"], state["scores"])
