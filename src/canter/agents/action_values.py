"""Models that value actions: one value for each discrete action, or a critic of continuous ones."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.replaying import ReplayAgent, features_after
from canter.core.agent import Model
from canter.core.observations import Observation
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import MLP, Dense
from canter.nets.network import Network, split_memory, step_both
from canter.nets.noisy import with_factorised_noise
from canter.ops.distributions import EpsilonGreedy, Hybrid, Squash, choose
from canter.ops.losses import project
from canter.ops.returns import at_times, n_step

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

    def drawn(self, key: Array) -> QModel:
        """With one draw of a noisy head's weights."""
        if self.deviations is None:
            return self
        return self.with_head(with_factorised_noise(self.q.heads[0], self.deviations, key))

    def with_head(self, head: MLP) -> QModel:
        return replace(self, q=self.q.with_head(head))

    def with_values_times(self, factor: Array) -> QModel:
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


class SoftActorCritic(ActorAndQ):
    """Under SAC its value is soft: it includes the entropy bonus of later steps."""

    squash: Squash = eqx.field(static=True)

    def distribution(self, features: Array) -> Hybrid:
        mean, log_std = jnp.split(self.actor.head(features), 2, axis=-1)
        log_std = jnp.clip(log_std, -20, 2)
        return Hybrid(self.spec.actions, mean[..., :0], mean, log_std, self.squash)

    def actor_loss(
        self, batch: Trajectory, temperature: Any, key: Array
    ) -> Callable[[Network], tuple[Array, Metrics]]:
        """The loss of an actor under this critic (Haarnoja et al. 2018, eq. 7)."""
        actor_memory, critic_memory = split_memory(batch.memory[0], self.actor)
        situation, _ = self.critic.unroll(batch.obs, critic_memory, batch.first)

        def loss(actor: Network) -> tuple[Array, Metrics]:
            features, _ = actor.unroll(batch.obs, actor_memory, batch.first)
            policy = replace(self, actor=actor).distribution(features)
            action, log_prob = policy.sample_with_log_prob(key)
            q = self.critic.head(situation, action.continuous).min(-1)
            loss = jnp.mean(temperature * log_prob - q)
            return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}

        return loss


def q_targets(agent: ReplayAgent, chooser: QModel, target: QModel, batch: Trajectory) -> Array:
    """Of each step's value, or of the probabilities of its atoms.

    One model chooses the next action, and the other values it (van Hasselt et al. 2016).
    """
    reward, discount, last = n_step(batch, agent.gamma, agent.n_step)
    features = features_after(chooser.q, batch, batch.memory[0], last)
    best = chooser.policy(features, at_times(batch.next_obs, last), 0.0).best()
    ahead = row_of(target.outputs(features_after(target.q, batch, batch.memory[0], last)), best)
    if not target.atoms:
        return reward + discount * ahead[..., 0]
    atoms = jnp.array(target.atoms)
    return project(atoms, reward[..., None] + discount[..., None] * atoms, jax.nn.softmax(ahead))


def row_of(outputs: Array, action: Array) -> Array:
    """One action's row of [..., action, atom]."""
    return choose(outputs.swapaxes(-1, -2), action[..., None])


def joint_values(heads: Sequence[MLP], *inputs: Array) -> Array:
    """For actions of any kind, [..., head, joint choice]. Their numbers are among the inputs."""
    x = jnp.concatenate(inputs, axis=-1)
    values = jnp.stack([head(x.reshape(-1, x.shape[-1])) for head in heads], axis=1)
    return values.reshape(*x.shape[:-1], *values.shape[1:])


def q_loss(
    agent: ReplayAgent, batch: Trajectory, memory: Array, target: Array, critic: Network
) -> tuple[Array, Metrics]:
    """The squared error of every head of a critic of continuous actions."""
    features, _ = critic.unroll(batch.obs, memory, batch.first)
    q = critic.head(features, batch.action.continuous)
    error = q - target[..., None]
    loss, priority = agent.weighted(batch, (error**2).mean(-1), jnp.abs(error).mean(-1))
    return loss, {"critic_loss": loss, "q": q.mean(), **priority}
