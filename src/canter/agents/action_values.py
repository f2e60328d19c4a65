"""Models that value actions: one value for each discrete action, or a critic of continuous ones."""

from abc import abstractmethod
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.replaying import ReplayAgent
from canter.core.agent import Model
from canter.core.observations import Observation
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import MLP, Dense
from canter.nets.network import Network, split_memory, step_both
from canter.nets.noisy import with_factorised_noise
from canter.ops.distributions import EpsilonGreedy, Hybrid

SAMPLING_EPSILON = 0.05  # of a trained policy that is asked to sample


class QModel(Model):
    q: Network
    spec: Spec = eqx.field(static=True)
    dueling: bool = eqx.field(static=True, default=False)
    atoms: tuple[float, ...] = eqx.field(static=True, default=())  # the returns that it can predict
    deviations: list[Dense] | None = None  # of the weights of a noisy head

    def outputs(self, features: Array) -> Array:
        """For each joint action, its value or the logits of its atoms, [..., action, 1 or atom]."""
        outputs = self.q.head(features).reshape(*features.shape[:-1], -1, len(self.atoms) or 1)
        if not self.dueling:
            return outputs
        value, advantage = outputs[..., :1, :], outputs[..., 1:, :]  # Wang et al. 2016, eq. 9
        return value + advantage - advantage.mean(-2, keepdims=True)

    def expected(self, outputs: Array) -> Array:
        if not self.atoms:
            return outputs[..., 0]
        return (jax.nn.softmax(outputs) * jnp.array(self.atoms)).sum(-1)

    def values(self, features: Array) -> Array:
        """The value of each joint action."""
        return self.expected(self.outputs(features))

    def policy(self, features: Array, obs: Observation, epsilon: Array | float) -> EpsilonGreedy:
        return EpsilonGreedy(self.spec.actions, self.values(features), epsilon, self.spec.mask(obs))

    def __call__(
        self, obs: Observation, memory: Array, epsilon: Array | float = SAMPLING_EPSILON
    ) -> tuple[EpsilonGreedy, Array]:
        features, memory = self.q.features(obs, memory)
        return self.policy(features, obs, epsilon), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        return self(obs, memory)[0].best_value()

    def drawn(self, key: Array) -> "QModel":
        """With one draw of a noisy head's weights."""
        if self.deviations is None:
            return self
        return self.with_head(with_factorised_noise(self.q.heads[0], self.deviations, key))

    def with_head(self, head: MLP) -> "QModel":
        return replace(self, q=self.q.with_head(head))

    def with_values_times(self, factor: Array) -> "QModel":
        return self.with_head(self.q.heads[0].times(factor))


class ActorAndQ(Model):
    actor: Network
    critic: Network  # each head is a Q-function
    spec: Spec = eqx.field(static=True)

    @abstractmethod
    def distribution(self, features: Array) -> Hybrid: ...

    @property
    def critic_fields(self) -> tuple[str, ...]:
        return self.actor.unseen(self.spec)

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        features, memory = step_both(self.actor, self.critic, obs, memory)
        return self.distribution(features), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        """That of the greedy action."""
        features, _ = self.critic.features(obs, split_memory(memory, self.actor)[1])
        return self.critic.head(features, self(obs, memory)[0].mode().continuous).min(-1)


def q_loss(
    agent: ReplayAgent, batch: Trajectory, memory: Array, target: Array, critic: Network
) -> tuple[Array, Metrics]:
    """The squared error of every head of a critic of continuous actions."""
    features, _ = critic.unroll(batch.obs, memory, batch.first)
    q = critic.head(features, batch.action.continuous)
    error = q - target[..., None]
    loss, priority = agent.weighted(batch, (error**2).mean(-1), jnp.abs(error).mean(-1))
    return loss, {"critic_loss": loss, "q": q.mean(), **priority}
