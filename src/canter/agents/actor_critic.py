"""A stochastic actor for any action space, alone or with a critic of states."""

from dataclasses import replace
from typing import Annotated, Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from canter.agents.neural import NetworkAgent
from canter.core.agent import Model
from canter.core.observations import Observation
from canter.core.settings import FIXED, Positive
from canter.core.spec import Spec
from canter.core.types import Trajectory
from canter.nets.layers import MLP, Activation
from canter.nets.network import Network, split_memory
from canter.ops.distributions import Hybrid, Squash


class Actor(Model):
    """The order of its fields is that of a stored optimiser's state."""

    actor: Network
    critic: Any  # None if it has none; only a head, if that shares the actor's encoder and memory
    log_std: Array
    spec: Spec = eqx.field(static=True)
    squash: Squash = eqx.field(static=True)

    def distribution(self, features: Array, obs: Observation) -> Hybrid:
        logits, mean = jnp.split(self.actor.head(features), [sum(self.spec.actions.sizes)], axis=-1)
        mask = self.spec.mask(obs)
        return Hybrid(self.spec.actions, logits, mean, self.log_std, self.squash, mask)

    def along(self, batch: Trajectory) -> Hybrid:
        """The policy at each step of a batch of sequences."""
        memory, _ = split_memory(batch.memory[0], self.actor)
        return self.distribution(self.actor.unroll(batch.obs, memory, batch.first)[0], batch.obs)

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        features, memory = self.actor.features(obs, memory)
        return self.distribution(features, obs), memory


class ActorCritic(Actor):
    @property
    def critic_fields(self) -> tuple[str, ...]:
        return self.actor.unseen(self.spec)

    def outputs(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        """The policy, critic's outputs and memory after a step, or given `first` a sequence."""

        def run(network: Network, memory: Array) -> tuple[Array, Array]:
            if first is None:
                return network.features(obs, memory)
            return network.unroll(obs, memory, first)

        actor_memory, critic_memory = split_memory(memory, self.actor)
        features, memory = run(self.actor, actor_memory)
        policy = self.distribution(features, obs)
        if isinstance(self.critic, MLP):
            return policy, self.critic(features), memory
        features, critic_memory = run(self.critic, critic_memory)
        return policy, self.critic.head(features), jnp.concatenate([memory, critic_memory], axis=-1)

    def judge(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        """The policy, the value and the memory."""
        policy, outputs, memory = self.outputs(obs, memory, first)
        return policy, outputs[..., 0], memory

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        return self.outputs(obs, memory)[::2]

    def value(self, obs: Observation, memory: Array) -> Array:
        return self.judge(obs, memory)[1]

    def with_values_times(self, factor: Array) -> ActorCritic:
        if isinstance(critic := self.critic, MLP):
            return replace(self, critic=critic.times(factor))
        return replace(self, critic=critic.with_head(critic.heads[0].times(factor)))


class ActorAgent(NetworkAgent):
    """A method whose actor gives a distribution over any action space."""

    initial_std: Positive = 1.0  # of continuous actions, where their range is -1 to 1
    squash: Annotated[Squash, FIXED] = "clip"
    activation: Annotated[Activation, FIXED] = "tanh"

    def actor(self, spec: Spec, key: Array, without: tuple[str, ...] = ()) -> Actor:
        outputs = sum(spec.actions.sizes) + spec.actions.dimensions
        network = self.build(spec, outputs, key, gain=0.01, without=without)
        log_std = jnp.full(spec.actions.dimensions, jnp.log(self.initial_std), jnp.float32)
        return Actor(network, None, log_std, spec, self.squash)

    def model(self, spec: Spec, key: Array) -> Any:
        return self.actor(spec, key)
