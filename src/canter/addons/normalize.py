"""Observation and reward normalisation, from running statistics."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from canter.core.agent import Addon, Agent
from canter.core.observations import Observation
from canter.core.settings import Positive
from canter.core.spec import Spec
from canter.core.types import Trajectory
from canter.ops.returns import running_sum
from canter.ops.statistics import Moments


class NormalizeObs(Addon):
    """Gives each number of an observation zero mean and unit deviation.

    Images, discrete parts and action masks are left alone.
    """

    least_variance: ClassVar[float] = 1e-8

    clip: Positive = 10.0

    def init(self, spec: Spec, lanes: int) -> tuple[dict[str, Moments], Any]:
        return {f.name: Moments.empty(f.shape) for f in spec.obs.fields if f.kind == "number"}, ()

    def see(self, stats: dict[str, Moments], obs: Observation) -> Observation:
        scaled = {
            name: (obs[name] - m.mean) / jnp.sqrt(m.variance + self.least_variance)
            for name, m in stats.items()
        }
        return obs | {name: jnp.clip(x, -self.clip, self.clip) for name, x in scaled.items()}

    def update(
        self, stats: dict[str, Moments], carry: Any, rollout: Trajectory, agent: Agent
    ) -> tuple[dict[str, Moments], Any]:
        return {name: moments.add(rollout.obs[name]) for name, moments in stats.items()}, carry


class NormalizeReward(Addon):
    """Divides rewards by the deviation of their discounted sum. Logged scores stay raw."""

    clip: Positive = 10.0

    def init(self, spec: Spec, lanes: int) -> tuple[Moments, Array]:
        return Moments.empty(), jnp.zeros(lanes)

    def scale(self, stats: Moments) -> Array:
        # A sum that never varies has no deviation. The floor keeps it from being clipped away.
        return jnp.maximum(jnp.sqrt(stats.variance + 1e-8), jnp.abs(stats.mean) / self.clip)

    def relabel(self, stats: Moments, batch: Trajectory) -> Trajectory:
        reward = jnp.clip(batch.reward / self.scale(stats), -self.clip, self.clip)
        return batch._replace(reward=reward)

    def raw_value(self, stats: Moments, value: Array) -> Array:
        return value * self.scale(stats)

    def update(
        self, stats: Moments, carry: Array, rollout: Trajectory, agent: Agent
    ) -> tuple[Moments, Array]:
        sums = running_sum(carry, rollout.reward, rollout.first, agent.gamma)
        return stats.add(sums), sums[-1]
