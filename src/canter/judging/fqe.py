"""Fitted Q evaluation (Le et al. 2019), as a method that learns the values of another's actions."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import joint_values
from canter.agents.replaying import ReplayAgent
from canter.core.agent import Model
from canter.core.curves import Clock, Piecewise
from canter.core.hashing import mix
from canter.core.observations import Observation
from canter.core.settings import Natural, Scheduled, Share
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Metrics, Trajectory
from canter.nets.network import Network
from canter.ops.distributions import choose, joint_index
from canter.ops.gradient import blend
from canter.ops.returns import at_times, n_step
from canter.replay.dataset import EPISODE, OPEN, TIME

SPLITS = 3  # of the episodes into halves, each of which has a Q-function


class Intent(NamedTuple):
    """What the policy would do in some states."""

    chances: Any  # of each joint choice
    numbers: Any  # one draw of its continuous part
    memory: Any


class Scale(NamedTuple):
    """What a log's steps are measured against."""

    horizon: Any
    unit: Any  # of values
    least: Any  # the extremes of a reward, and of none
    most: Any


def learns_from(episode: Array) -> Array:
    """Whether each Q-function does, [..., function]. Those of a pair share no episode."""
    half = jnp.stack([mix(split, episode) >> 31 > 0 for split in range(SPLITS)], axis=-1)
    return jnp.concatenate([half, ~half], axis=-1)


class Values(Model):
    """Q-functions of the state, the time that remains, and any memory of the policy's."""

    q: Network
    spec: Spec = eqx.field(static=True)

    def __call__(self, obs: Observation, memory: Array) -> Any:
        raise NotImplementedError

    def table(self, obs: Observation, left: Array, intent: Intent, scale: Scale) -> Array:
        """In the scale's unit, [..., function, joint choice]."""
        clock = [left / scale.horizon, jnp.log1p(left) / jnp.log1p(scale.horizon), 1 / (1 + left)]
        inputs = self.q.encoder(obs), 4 * jnp.stack(clock, -1) - 2, intent.memory, intent.numbers
        return joint_values(self.q.heads, *inputs)

    def of_action(self, steps: Trajectory, scale: Scale) -> Array:
        intent = steps.extras["now"]._replace(numbers=steps.action.continuous)
        table = self.table(steps.obs, scale.horizon - steps.extras[TIME], intent, scale)
        return choose(table, joint_index(self.spec.actions, steps.action)[..., None])

    def of_state(self, obs: Observation, time: Array, intent: Intent, scale: Scale) -> Array:
        left = jnp.maximum(scale.horizon - time, 0)
        return (self.table(obs, left, intent, scale) * intent.chances[..., None, :]).sum(-1)


class FQE(ReplayAgent):
    """A batch's extras hold the policy's intent `now` and `next`, and the log's `scale`."""

    policy_memory: Natural = 0
    tau: Share = 0.1
    gamma: Share = 1.0
    layer_norm: bool = True
    # The long tail averages away the noise of single batches, which adds up along an episode.
    learning_rate: Scheduled = Piecewise((0, 0.5, 0.7, 1), (3e-3, 5e-4, 5e-5, 0))

    def model(self, spec: Spec, key: Array) -> Values:
        inputs, outputs = 3 + self.policy_memory + spec.actions.dimensions, spec.actions.sizes
        q = self.build(
            spec, math.prod(outputs), key, gain=0.01, heads=2 * SPLITS, extra_inputs=inputs
        )
        return Values(q, spec)

    def init(self, model: Values) -> Any:
        return model, self.descent.init(model)

    def update(
        self, model: Values, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Values, Any, Metrics]:
        old, optimizer = state
        # A sum of rewards runs on for as long as the log did what the policy surely would.
        chosen = choose(batch.extras["now"].chances, joint_index(model.spec.actions, batch.action))
        strays = (chosen < 1) | bool(model.spec.actions.dimensions) | batch.extras[OPEN]
        reward, discount, last = n_step(
            batch._replace(first=batch.first | strays), self.gamma, self.n_step
        )
        end, batch = at_times(batch, last), rows_of(batch, slice(1))
        scale, time = end.extras["scale"], end.extras[TIME] + 1
        left = (scale.horizon - time)[..., None]
        ahead = old.of_state(end.next_obs, time, end.extras["next"], scale)
        reach = jnp.minimum(left, 1 / (1 - self.gamma + 1e-12)) / scale.unit[..., None]
        low, high = reach * scale.least[..., None], reach * scale.most[..., None]
        ahead = jnp.clip(ahead, low - 1, high + 1)  # any tighter, and clipped noise is a bias
        goes_on = ~(end.terminated | end.truncated) & (time < scale.horizon)
        target = (reward / scale.unit)[..., None] + (discount * goes_on)[..., None] * ahead
        counted = learns_from(end.extras[EPISODE]) & ~(end.extras[OPEN] & goes_on)[..., None]

        def loss(model: Values) -> tuple[Array, Metrics]:
            loss = jnp.mean(counted * (model.of_action(batch, scale) - target) ** 2)
            return loss, {"loss": loss}

        model, optimizer, metrics = self.descent.step(loss, model, optimizer, clock)
        return model, (blend(old, model, self.tau), optimizer), metrics
