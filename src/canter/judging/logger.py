"""A model of the policy that wrote a log. That may be several, so its numbers are a mixture."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.logged import LEAST_LOG_STD
from canter.agents.replaying import ReplayAgent
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock, Linear
from canter.core.observations import Observation
from canter.core.settings import Scheduled
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.network import Network
from canter.ops.distributions import Hybrid
from canter.ops.likelihood import log_likelihood

COMPONENTS = 6
RARE, REACH = 0.02, 4  # of an even share, what counts as none; deviations that count as near


class Habits(Model):
    network: Network
    spec: Spec = eqx.field(static=True)

    def __call__(self, obs: Observation, memory: Array) -> Any:
        raise NotImplementedError

    def mixture(self, obs: Observation) -> tuple[Array, Hybrid]:
        """Each component's log weight and distribution, along a first axis."""
        actions, outputs = self.spec.actions, self.network.head(self.network.encoder(obs))
        count = COMPONENTS if actions.dimensions else 1
        outputs = jnp.stack(jnp.split(outputs, count, axis=-1))
        logits, numbers = jnp.split(outputs[..., 1:], [sum(actions.sizes)], axis=-1)
        mean, spread = jnp.split(numbers, 2, axis=-1)
        log_std = LEAST_LOG_STD + jax.nn.softplus(spread - LEAST_LOG_STD - 1)
        parts = Hybrid(actions, logits, mean, log_std, "clip", self.spec.mask(obs))
        return jax.nn.log_softmax(outputs[..., 0], axis=0), parts

    def log_likelihood(self, obs: Observation, action: Action) -> Array:
        log_weight, parts = self.mixture(obs)
        return jax.nn.logsumexp(log_weight + log_likelihood(parts, action), axis=0)

    def has_tried(self, obs: Observation, action: Action) -> Array:
        log_weight, parts = self.mixture(obs)
        near = jnp.abs(action.continuous - parts.mode().continuous) <= REACH * jnp.exp(
            parts.log_std
        )
        chance = (jnp.exp(log_weight) * parts.probability_of(action) * near.all(-1)).sum(0)
        return chance > RARE / max(math.prod(self.spec.actions.sizes), 2)


class Logger(ReplayAgent):
    learning_rate: Scheduled = Linear(3e-3, 0)
    layer_norm: bool = True
    max_grad_norm: float | None = 10.0

    def model(self, spec: Spec, key: Array) -> Habits:
        each = 1 + sum(spec.actions.sizes) + 2 * spec.actions.dimensions
        outputs = each * (COMPONENTS if spec.actions.dimensions else 1)
        return Habits(self.build(spec, outputs, key, gain=0.3), spec)

    def init(self, model: Habits) -> Any:
        return self.descent.init(model)

    def update(
        self, model: Habits, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Habits, Any, Metrics]:
        def loss(model: Habits) -> tuple[Array, Metrics]:
            return -model.log_likelihood(batch.obs, batch.action).mean(), {}

        return self.descent.step(loss, model, state, clock)
