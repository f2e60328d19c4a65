"""IMPALA's learner: an actor-critic with V-trace (Espeholt et al. 2018)."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.policy_gradient import (
    CorrectedAgent,
    State,
    actor_critic_loss,
    log_prob_of,
    values_after,
)
from canter.core.curves import Clock
from canter.core.settings import Positive, Share, Weight
from canter.core.types import Metrics, Trajectory
from canter.ops.losses import approximate_kl
from canter.ops.returns import v_trace


class IMPALA(CorrectedAgent):
    """An actor-critic for any action space that can learn from an older policy's rollouts."""

    max_ratio: Positive = 1.0  # the paper's rho-bar
    max_trace: Positive = 1.0  # its c-bar
    trace_lambda: Share = 1.0
    value_weight: Weight = 0.5

    def ratios(self, log_ratio: Array) -> tuple[Array, Array]:
        """The weight of each step's error, and of the trace through it."""
        ratio = jnp.exp(log_ratio)
        return jnp.minimum(ratio, self.max_ratio), self.trace_lambda * jnp.minimum(
            ratio, self.max_trace
        )

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        policy, value, _ = model.judge(batch.obs, batch.memory[0], batch.first)
        log_ratio = log_prob_of(policy, batch) - batch.extras["log_prob"]
        next_value = values_after(model, batch, value)
        target, advantage = v_trace(batch, value, next_value, self.gamma, *self.ratios(log_ratio))
        targets = state.targets.add(target)
        unit = self.unit(targets)
        model, optimizer, metrics = self.descent.step(
            partial(actor_critic_loss, self, clock, (batch, advantage / unit, target / unit)),
            model.with_values_times(1 / unit),
            state.optimizer,
            clock,
        )
        metrics["lag_kl"] = approximate_kl(jnp.minimum(log_ratio, 10))
        return model.with_values_times(unit), State(optimizer, targets), metrics
