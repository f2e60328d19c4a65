"""Implicit Q-learning (Kostrikov et al. 2022)."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import joint_values
from canter.agents.actor_critic import ActorCritic
from canter.agents.logged import CloningAgent, advantage_weights, cloning_loss
from canter.agents.needs import require_few_choices
from canter.agents.replaying import value_targets
from canter.core.curves import Clock
from canter.core.settings import Positive, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import MLP
from canter.nets.network import split_memory
from canter.ops.distributions import choose, joint_index
from canter.ops.gradient import blend


class Implicit(ActorCritic):
    q: list[MLP]  # two further heads on the critic's features

    def values_of(self, batch: Trajectory) -> tuple[Array, Array]:
        """Of each state, and by each head of the action that was taken in it."""
        _, memory = split_memory(batch.memory[0], self.actor)
        features, _ = self.critic.unroll(batch.obs, memory, batch.first)
        q = joint_values(self.q, features, batch.action.continuous)
        taken = joint_index(self.spec.actions, batch.action)
        return self.critic.head(features)[..., 0], choose(q, taken[..., None])


class State(NamedTuple):
    target: Implicit
    optimizer: Any


class IQL(CloningAgent):
    """Offline, for any actions. Values only logged actions, and clones the best of them.

    Advantages are in units of their root mean square, so that `beta` suits rewards of any size.
    """

    search_space: ClassVar[dict[str, Any]] = CloningAgent.search_space | {
        "expectile": "uniform(0.6, 0.95)",
        "beta": "log(0.3, 10)",
    }

    expectile: Share = 0.7  # of the logged actions' values, that a state's value is
    beta: Weight = 3.0
    max_weight: Positive = 100.0
    tau: Share = 0.01

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_few_choices(self, spec, "MARWIL")

    def model(self, spec: Spec, key: Array) -> Implicit:
        actor_key, critic_key, *keys = jax.random.split(key, 4)
        critic = self.build(spec, 1, critic_key, gain=0.01)
        sizes = critic.size + spec.actions.dimensions, math.prod(spec.actions.sizes)
        q = [self.head(*sizes, key, 0.01) for key in keys]
        return Implicit(**vars(replace(self.actor(spec, actor_key), critic=critic)), q=q)

    def init(self, model: Implicit) -> State:
        return State(model, self.descent.init(model))

    def update(
        self, model: Implicit, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Implicit, State, Metrics]:
        batch = self.burnt_in(model, batch)
        _, memory = split_memory(batch.memory[0], model.actor)
        q_target = value_targets(self, model.critic, batch, memory)
        batch = self.without_tail(batch)
        value_target = state.target.values_of(batch)[1].min(-1)

        def loss(model: Implicit) -> tuple[Array, Metrics]:
            value, q = model.values_of(batch)
            advantage, error = value_target - value, q - q_target[..., None]
            weight, metrics = advantage_weights(advantage, self.beta, self.max_weight)
            losses = {
                "value_loss": jnp.abs(self.expectile - (advantage < 0)) * advantage**2,
                "critic_loss": (error**2).mean(-1),
                "cloning_loss": cloning_loss(model.along(batch), batch, weight),
            }
            each = losses["value_loss"] + losses["critic_loss"] + losses["cloning_loss"]
            loss, priority = self.weighted(batch, each, jnp.abs(error).mean(-1))
            return loss, losses | {"q": q} | metrics | priority

        model, optimizer, metrics = self.descent.step(loss, model, state.optimizer, clock)
        return model, State(blend(state.target, model, self.tau), optimizer), metrics
