"""Changes to rewards.

As add-ons they change what the method learns from, and scores stay raw. Called on an environment,
they wrap it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import Space
from jax import Array

from canter.core.agent import Addon
from canter.core.settings import Positive
from canter.core.spec import Spec
from canter.core.types import Trajectory
from canter.envs.portable import Portable


class EachReward(Addon, Portable):
    def relabel(self, stats: Any, batch: Trajectory) -> Trajectory:
        return batch._replace(reward=self.pay((), batch.reward, jnp)[1])


class ScaleReward(EachReward):
    """Multiplies the rewards that the method learns from. Scores and values stay raw."""

    factor: Positive = 0.1

    def pay(self, state: Any, reward: Any, xp: Any) -> tuple[Any, Any]:
        return state, self.factor * reward

    def raw_value(self, stats: Any, value: Array) -> Array:
        return value / self.factor


class ClipReward(EachReward):
    """Clips the rewards that the method learns from, and so its values. Logged scores stay raw."""

    clip: Positive = 1.0

    def pay(self, state: Any, reward: Any, xp: Any) -> tuple[Any, Any]:
        return state, xp.clip(reward, -self.clip, self.clip)


class BestProgress(Addon, Portable):
    """Pays only for rises in an episode's best running total, so going back costs nothing."""

    def begin(self, action_space: Space, xp: Any) -> Any:
        return xp.zeros((), xp.float32)  # how far the total lies below its best

    def pay(self, state: Any, reward: Any, xp: Any) -> tuple[Any, Any]:
        return xp.maximum(state - reward, 0), xp.maximum(reward - state, 0)

    def init(self, spec: Spec, lanes: int) -> tuple[Any, Array]:
        return (), jnp.zeros(lanes, jnp.float32)

    def record(self, carry: Array, rollout: Trajectory) -> tuple[Array, Trajectory]:
        def step(behind: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            return self.pay(jnp.where(row[1], 0, behind), row[0], jnp)

        carry, reward = jax.lax.scan(step, carry, (rollout.reward, rollout.first))
        return carry, rollout._replace(reward=reward)
