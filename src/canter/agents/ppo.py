"""Proximal policy optimisation (Schulman et al. 2017)."""

from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.policy_gradient import CriticAgent, State, log_prob_of
from canter.core.curves import Clock
from canter.core.settings import Count, Scheduled, Share, Weight
from canter.core.types import Metrics, Trajectory
from canter.ops.losses import approximate_kl, clipped_surrogate
from canter.ops.minibatches import descend_in_minibatches, into_sequences, minibatch_indices
from canter.ops.returns import gae
from canter.ops.statistics import standardize


class PPO(CriticAgent):
    """On-policy, for any action space. The usual first choice when simulation is cheap."""

    search_space: ClassVar[dict[str, Any]] = CriticAgent.search_space | {
        "gae_lambda": "near_one(0.7, 0.99)",
        "clip_range": "uniform(0.1, 0.4)",
    }

    epochs: Count = 10
    minibatches: Count = 16
    gae_lambda: Share = 0.95
    value_lambda: Share | None = None  # of the critic's targets, if not `gae_lambda`
    clip_range: Scheduled = 0.2
    value_weight: Weight = 0.5
    clip_values: bool = False
    normalize_advantage: bool = True

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        value, next_value = self.values(model, batch)
        estimate = partial(gae, batch, value, next_value, self.gamma)
        advantage = estimate(self.gae_lambda)
        target = value + (advantage if self.value_lambda is None else estimate(self.value_lambda))
        targets = state.targets.add(target)
        unit = self.unit(targets)
        data = into_sequences((batch, advantage, value / unit, target / unit), self.span)

        model, optimizer, metrics = descend_in_minibatches(
            self.descent,
            lambda model, minibatch: self.loss(model, clock, *minibatch),
            (model.with_values_times(1 / unit), state.optimizer),
            data,
            minibatch_indices(key, data[1].shape[1], self.epochs, self.minibatches),
            clock,
        )
        return model.with_values_times(unit), State(optimizer, targets), metrics

    def loss(
        self,
        model: ActorCritic,
        clock: Clock,
        batch: Trajectory,
        advantage: Array,
        old_value: Array,
        target: Array,
    ) -> tuple[Array, Metrics]:
        policy, value, _ = model.judge(batch.obs, batch.memory[0], batch.first)
        log_ratio = log_prob_of(policy, batch) - batch.extras["log_prob"]
        if self.normalize_advantage:
            advantage = standardize(advantage)
        clip = clock.read(self.clip_range)
        policy_loss = clipped_surrogate(log_ratio, advantage, clip).mean()
        entropy = policy.entropy().mean()

        error = (value - target) ** 2
        if self.clip_values:
            near = jnp.clip(value, old_value - clip, old_value + clip)
            error = jnp.maximum(error, (near - target) ** 2)
        value_loss = error.mean()

        bonus = clock.read(self.entropy_weight) * entropy
        return policy_loss + self.value_weight * value_loss - bonus, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": approximate_kl(log_ratio).mean(),
        }
