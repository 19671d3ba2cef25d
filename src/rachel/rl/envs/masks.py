"""Reading an env's legal-action mask from its info, its observation or its `action_masks` method."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rachel.core.jit import Array
from rachel.errors import TrainingError
from rachel.rl.envs.spaces import ActionCodec, Spaces

EMPTY_MASK_MESSAGE = "The environment's mask allows no action, but the episode is not over."


class MaskReader:
    """`fallback(observation)` returns the mask where info has none. It is None if the env has no other source."""

    def __init__(self, env: object, spaces: Spaces, observation: object) -> None:
        self.fallback: Callable[[object], Any] | None = None
        if not spaces.action.count:
            return
        if spaces.extract_mask(observation) is not None:
            self.fallback = spaces.extract_mask
        elif isinstance(env, Env) and env.has_wrapper_attr("action_masks"):
            get_mask = env.get_wrapper_attr("action_masks")
            self.fallback = lambda _: get_mask()
        elif isinstance(env, VectorEnv):
            base = env.unwrapped
            if get_masks := getattr(env, "action_masks", None):
                self.fallback = lambda _: get_masks()
            elif isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
                base.call("has_wrapper_attr", "action_masks")
            ):
                self.fallback = lambda _: list(base.call("action_masks"))

    def read_mask(self, observation: object, info: Mapping[str, Any]) -> Any:
        """Return the mask in the env's own format, or None if every action is legal."""
        mask = info.get("action_mask")
        return self.fallback(observation) if mask is None and self.fallback else mask


def write_mask(legal: Array, mask: object, codec: ActionCodec, done: bool) -> None:
    """Write one env's mask into `legal` (actions,). An empty mask is an error unless the episode is `done`."""
    if mask is None or not legal.size:
        legal[:] = True
        return
    is_flat = isinstance(mask, np.ndarray) and mask.shape == legal.shape and len(codec.sizes) == 1
    legal[:] = mask if is_flat else codec.legal(mask, 1)[0]
    if not np.count_nonzero(legal):
        if not done:
            raise TrainingError(EMPTY_MASK_MESSAGE)
        legal[:] = True
