"""What methods that learn from a log share."""

from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import ActorAgent
from canter.agents.replaying import ReplayAgent
from canter.core.settings import FIXED, Count, Natural, Scheduled
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import Activation
from canter.ops.distributions import Hybrid

LEAST_LOG_STD = -5.0  # a log of a deterministic policy would drive it down for ever


class OfflineAgent(ReplayAgent):
    """The settings of a replay apply once it goes on online."""

    offline: ClassVar[bool] = True

    normalize: Annotated[bool, FIXED] = True  # observations and rewards, by the log's statistics
    hidden: Annotated[tuple[Count, ...], FIXED] = (128, 128)
    learning_rate: Scheduled = 1e-3
    warmup: Natural = 0

    @property
    def own_addons(self) -> tuple[str, ...]:
        return ("normalize_obs", "normalize_reward(clip=1000)") if self.normalize else ()


class CloningAgent(OfflineAgent, ActorAgent):
    """One whose actor learns to repeat logged actions, of any kind."""

    squash: Annotated[Literal["clip"], FIXED] = "clip"
    activation: Annotated[Activation, FIXED] = "relu"


def cloning_loss(policy: Hybrid, batch: Trajectory, weight: Array | float = 1.0) -> Array:
    """Each logged action's weighted negative log-likelihood."""
    floor = jnp.sum(jnp.minimum(policy.log_std - LEAST_LOG_STD, 0) ** 2)
    return floor * 100 - weight * policy.log_prob(batch.action)


def advantage_weights(advantage: Array, beta: float, most: float) -> tuple[Array, Metrics]:
    """exp(beta * advantage), with advantages in units of their root mean square."""
    advantage = jax.lax.stop_gradient(advantage)
    size = jnp.sqrt(jnp.mean(advantage**2) + 1e-16)
    weight = jnp.exp(jnp.minimum(beta * advantage / size, jnp.log(most)))
    return weight / weight.mean(), {"advantage_size": size}
