"""A trained next-frame model as an environment."""

from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from canter.agents.next_frame import Predictor
from canter.api import load
from canter.core.env import Env, Step
from canter.core.errors import SettingError
from canter.core.parsing import coerce
from canter.core.settings import Count
from canter.worlds.drawing import as_rgb


class Dream(Env):
    """Episodes begin from observations that the model learned from, and last `horizon` steps, or
    until its reward head says that they end. The state is the observation and the time.
    """

    def __init__(self, run: str | PathLike[str], horizon: int = 50) -> None:
        policy, self.horizon = load(run), coerce("horizon", horizon, Count)
        if not isinstance(model := policy.pure.model, Predictor):
            raise SettingError(
                f"{run} predicts no frames. Train a model: canter model next_frame ENV"
            )
        if not isinstance(space := policy.observation_space, Box):
            raise SettingError(
                f"{run} predicts only the image in {space}, so it cannot stand in for the whole. "
                "Train it on an environment whose observation is just that image."
            )
        self.model, (self.image,) = jax.tree.map(np.asarray, model), policy.spec.images.values()
        self.observation_space, self.action_space = space, policy.action_space
        self._spec = policy.spec

    def reset(self, key: Array) -> tuple[Any, Array]:
        obs = jax.random.choice(key, self.model.starts)
        return (obs, jnp.int32(0)), obs

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Step]:
        (obs, time), batch = state, jax.tree.map(lambda x: jnp.asarray(x)[None], action)
        frames = self.model.frames({"obs": obs[None]})
        frames, found = self.model.advanced(frames, self._spec.actions.encode(batch, jnp))
        obs = self.image.in_own_layout(jnp.round(255 * frames).astype(jnp.uint8))[0]
        return (obs, time + 1), Step(
            obs, found.reward[0], found.end[0] > 0, time + 1 >= self.horizon
        )

    def render(self, state: Any) -> np.ndarray:
        frame = as_rgb(self.image, self.image.channels_last(np.asarray(state[0])[None]) / 255)[0]
        times = max(512 // max(frame.shape), 1)
        return frame.repeat(times, 0).repeat(times, 1)
