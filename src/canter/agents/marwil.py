"""Monotonic advantage re-weighted imitation learning (Wang et al. 2018)."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.logged import CloningAgent, advantage_weights, cloning_loss
from canter.agents.replaying import value_targets
from canter.core.curves import Clock
from canter.core.settings import Count, Positive, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.network import split_memory


class MARWIL(CloningAgent):
    """Offline, for any actions. Clones most the steps that went better than usual.

    Returns are summed over `n_step` steps and then bootstrapped, so episodes may be unfinished.
    """

    search_space: ClassVar[dict[str, Any]] = CloningAgent.search_space | {"beta": "log(0.3, 5)"}

    beta: Weight = 1.0  # 0 is behaviour cloning
    max_weight: Positive = 20.0
    n_step: Count = 5

    def model(self, spec: Spec, key: Array) -> ActorCritic:
        actor_key, critic_key = jax.random.split(key)
        critic = self.build(spec, 1, critic_key, gain=0.01)
        return ActorCritic(**vars(replace(self.actor(spec, actor_key), critic=critic)))

    def init(self, model: ActorCritic) -> Any:
        return self.descent.init(model)

    def update(
        self, model: ActorCritic, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, Any, Metrics]:
        batch = self.burnt_in(model, batch)
        _, memory = split_memory(batch.memory[0], model.actor)
        target = value_targets(self, model.critic, batch, memory)
        batch = self.without_tail(batch)

        def loss(model: ActorCritic) -> tuple[Array, Metrics]:
            policy, value, _ = model.judge(batch.obs, batch.memory[0], batch.first)
            advantage = target - value
            weight, metrics = advantage_weights(advantage, self.beta, self.max_weight)
            cloning = cloning_loss(policy, batch, weight)
            loss, priority = self.weighted(batch, cloning + advantage**2, advantage)
            return loss, {"cloning_loss": cloning, "value_loss": advantage**2} | metrics | priority

        return self.descent.step(loss, model, state, clock)
