"""REINFORCE (Williams 1992)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import Actor
from canter.agents.policy_gradient import PolicyGradient, log_prob_of
from canter.core.curves import Clock
from canter.core.settings import Scheduled
from canter.core.types import Metrics, Trajectory
from canter.ops.minibatches import into_sequences
from canter.ops.pooling import learners, pooled
from canter.ops.returns import gae
from canter.ops.statistics import standardize


class Reinforce(PolicyGradient):
    """The plain policy gradient, from returns and with no critic. The simplest method.

    Where a time limit or the rollout's end cuts an episode, the missing tail counts as an average
    one, so a cut is not taken for an end.
    """

    learning_rate: Scheduled = 3e-3

    def init(self, model: Actor) -> Any:
        return self.descent.init(model)

    def advantages(self, batch: Trajectory) -> Array:
        """Returns, less the one value that best fits every step: v = r + gamma (1 - ends) v."""
        reward, ends = pooled((batch.reward.mean(), batch.terminated.mean()))
        fading = jnp.maximum(1 - self.gamma * (1 - ends), 1 / (batch.reward.size * learners()))
        usual = jnp.full_like(batch.reward, reward / fading)
        return gae(batch, usual, usual, self.gamma, 1.0)

    def update(
        self, model: Actor, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Actor, Any, Metrics]:
        batch, advantage = into_sequences((batch, standardize(self.advantages(batch))), self.span)

        def loss(model: Actor) -> tuple[Array, Metrics]:
            policy = model.along(batch)
            policy_loss = -jnp.mean(advantage * log_prob_of(policy, batch))
            entropy = policy.entropy().mean()
            bonus = clock.read(self.entropy_weight) * entropy
            return policy_loss - bonus, {"policy_loss": policy_loss, "entropy": entropy}

        return self.descent.step(loss, model, state, clock)
