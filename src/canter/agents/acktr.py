"""Actor-critic with a Kronecker-factored trust region (Wu et al. 2017)."""

from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.policy_gradient import CriticAgent, actor_critic_loss, log_prob_of
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.noise import without_noise
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.curvature import decompose, measure, no_curvature, solve
from canter.ops.gradient import Rule, blend
from canter.ops.pooling import pooled
from canter.ops.sparse import when
from canter.ops.statistics import Moments


class State(NamedTuple):
    optimizer: Any
    targets: Moments
    curvature: list[Any]  # a running mean
    decomposed: list[Any]
    updates: Array


class ACKTR(CriticAgent):
    """On-policy, for any action space: A2C along natural gradients, so it needs fewer steps."""

    natural: ClassVar[bool] = True
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": "log(0.03, 1)",
        "gamma": "near_one(0.9, 0.999)",
        "max_kl": "log(1e-4, 1e-2)",
        "entropy_weight": "log(1e-5, 0.05)",
    }

    rollout: Annotated[Count, FIXED] = 32
    max_kl: Scheduled = 0.001
    damping: Positive = 0.01
    curvature_decay: Share = 0.99
    invert_every: Count = 10  # updates
    gae_lambda: Share = 0.95
    value_weight: Weight = 0.5
    normalize_advantage: bool = False  # otherwise they are in the critic's units
    optimizer: Annotated[Rule, FIXED] = "momentum"
    learning_rate: Scheduled = 0.25  # the longest step, in units of the natural gradient
    max_grad_norm: Positive | None = None

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.optimizer not in ("momentum", "sgd"):
            raise SettingError(
                "ACKTR sets the length of its own steps. Use optimizer=momentum or sgd."
            )

    def init(self, model: ActorCritic) -> State:
        curvature = no_curvature(model)
        shapes = jax.eval_shape(decompose, curvature)
        decomposed = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return State(self.descent.init(model), Moments.empty(), curvature, decomposed, jnp.int32(0))

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        how = self.gae_lambda, self.normalize_advantage
        data, targets, unit = self.estimates(model, state.targets, batch, *how)
        batch, model = data[0], model.with_values_times(1 / unit)

        def log_likelihoods(model: ActorCritic) -> Array:
            """Of the actions, and of values drawn from a unit Gaussian around the critic's."""
            policy, value, _ = model.judge(without_noise(batch.obs), batch.memory[0], batch.first)
            return jnp.sum(log_prob_of(policy, batch) + value * jax.random.normal(key, value.shape))

        share = jnp.maximum(1 - self.curvature_decay, 1 / (state.updates + 1))
        measured = pooled(measure(model, log_likelihoods, batch.reward.size))
        curvature = blend(state.curvature, measured, share)
        due = (state.updates % self.invert_every == 0) | (state.updates < self.invert_every)
        decomposed = when(due, lambda _: decompose(curvature), state.decomposed)

        def natural(gradient: Any) -> tuple[Any, Metrics]:
            step = solve(decomposed, gradient, self.damping)
            kl = 0.5 * clock.read(self.learning_rate) ** 2 * optax.tree.vdot(step, gradient)
            share = jnp.minimum(jnp.sqrt(clock.read(self.max_kl) / (kl + 1e-20)), 1.0)
            averaging = 1 - self.momentum if self.optimizer == "momentum" else 1.0
            return optax.tree.scale(share * averaging, step), {
                "kl": kl * share**2,
                "step_share": share,
            }

        model, optimizer, metrics = self.descent.step(
            partial(actor_critic_loss, self, clock, data),
            model,
            state.optimizer,
            clock,
            direction=natural,
        )
        state = State(optimizer, targets, curvature, decomposed, state.updates + 1)
        return model.with_values_times(unit), state, metrics
