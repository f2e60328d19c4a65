"""Conservative Q-learning (Kumar et al. 2020)."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import QModel, SoftActorCritic, q_loss, q_targets
from canter.agents.logged import OfflineAgent
from canter.agents.needs import require_bounded, require_discrete
from canter.agents.replaying import features_after
from canter.core.curves import Clock
from canter.core.settings import Count, Positive, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.network import Network, split_memory
from canter.ops.distributions import ILLEGAL, choose, joint_index
from canter.ops.gradient import blend
from canter.ops.returns import n_step


class State(NamedTuple):
    target: Any
    critic_optimizer: Any
    actor_optimizer: Any


class CQL(OfflineAgent):
    """Offline, for discrete or bounded continuous actions. Doubts what the log did not do.

    This is the paper's CQL(H), eq. 4, with values measured in units of `softness`. That is also
    the actor's fixed temperature, so the actor follows the distribution that is penalised.
    """

    search_space: ClassVar[dict[str, Any]] = OfflineAgent.search_space | {
        "conservative_weight": "log(0.1, 10)",
        "softness": "log(0.005, 0.5)",
    }

    conservative_weight: Weight = 1.0
    softness: Positive | None = None  # by default 0.2 for discrete actions, and else 0.02
    samples: Count = 4  # continuous actions from the policy, and as many uniform ones
    tau: Share = 0.01

    def check(self, spec: Spec) -> None:
        super().check(spec)
        (require_bounded if spec.actions.dimensions else require_discrete)(self, spec)

    def model(self, spec: Spec, key: Array) -> QModel | SoftActorCritic:
        if spec.actions.sizes:
            return QModel(self.build(spec, math.prod(spec.actions.sizes), key, gain=0.01), spec)
        (actor_key, critic_key), size = jax.random.split(key), spec.actions.dimensions
        actor = self.build(spec, 2 * size, actor_key, gain=0.01)
        critic = self.build(spec, 1, critic_key, gain=0.01, heads=2, extra_inputs=size)
        return SoftActorCritic(actor, critic, spec, "tanh")

    def init(self, model: Any) -> State:
        if isinstance(model, QModel):
            return State(model, self.descent.init(model), None)
        return State(model.critic, self.descent.init(model.critic), self.descent.init(model.actor))

    def update(
        self, model: Any, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Any, State, Metrics]:
        batch = self.burnt_in(model, batch)
        if isinstance(model, QModel):
            return self.discrete_update(model, state, batch, clock)
        return self.continuous_update(model, state, batch, key, clock)

    def penalty(
        self, unit: float, others: Array, logged: Array, log_density: Any = 0.0
    ) -> tuple[Array, Array]:
        """The loss, and how far the soft maximum of the `others` lies above the logged value."""
        gap = unit * jax.nn.logsumexp(others / unit - log_density, -1) - logged
        return self.conservative_weight * unit * gap.mean(), gap

    def discrete_update(
        self, model: QModel, state: State, batch: Trajectory, clock: Clock
    ) -> tuple[QModel, State, Metrics]:
        unit = 0.2 if self.softness is None else self.softness
        target = q_targets(self, model, state.target, batch)
        batch = self.without_tail(batch)

        def loss(model: QModel) -> tuple[Array, Metrics]:
            features, _ = model.q.unroll(batch.obs, batch.memory[0], batch.first)
            policy = model.policy(features, batch.obs, 0.0)
            q = choose(policy.q, joint_index(model.spec.actions, batch.action))
            penalty, gap = self.penalty(unit, policy.legal(policy.q, ILLEGAL), q)
            loss, priority = self.weighted(batch, (q - target) ** 2, q - target)
            return loss + penalty, {"critic_loss": loss, "q": q, "gap": gap, **priority}

        model, optimizer, metrics = self.descent.step(loss, model, state.critic_optimizer, clock)
        return model, State(blend(state.target, model, self.tau), optimizer, None), metrics

    def continuous_update(
        self, model: SoftActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[SoftActorCritic, State, Metrics]:
        unit = 0.02 if self.softness is None else self.softness
        keys, step = jax.random.split(key, 4), self.descent.step
        actor_memory, critic_memory = split_memory(batch.memory[0], model.actor)
        reward, discount, last = n_step(batch, self.gamma, self.n_step)
        ahead = model.distribution(features_after(model.actor, batch, actor_memory, last))
        situation = features_after(state.target, batch, critic_memory, last)
        best = state.target.head(situation, ahead.sample(keys[0]).continuous).min(-1)
        batch = self.without_tail(batch)

        # The integral over actions is importance-sampled, from the policy and from the whole box.
        features, _ = model.actor.unroll(batch.obs, actor_memory, batch.first)
        drawn, log_prob = jax.vmap(model.distribution(features).sample_with_log_prob)(
            jax.random.split(keys[1], self.samples)
        )
        uniform = jax.random.uniform(keys[2], drawn.continuous.shape, minval=-1, maxval=1)
        tried = jnp.concatenate([drawn.continuous, uniform])  # [sample, time, window, dimension]
        flat = jnp.full_like(log_prob, -uniform.shape[-1] * math.log(2))
        log_density = jnp.moveaxis(jnp.concatenate([log_prob, flat]), 0, -1)[..., None, :]

        def critic_loss(critic: Network) -> tuple[Array, Metrics]:
            loss, metrics = q_loss(self, batch, critic_memory, reward + discount * best, critic)
            situation, _ = critic.unroll(batch.obs, critic_memory, batch.first)
            others = critic.head(jnp.broadcast_to(situation, (len(tried), *situation.shape)), tried)
            logged = critic.head(situation, batch.action.continuous)
            penalty, gap = self.penalty(unit, jnp.moveaxis(others, 0, -1), logged, log_density)
            return loss + penalty, metrics | {"gap": gap}

        critic, critic_optimizer, fit = step(
            critic_loss, model.critic, state.critic_optimizer, clock, "critic"
        )
        actor_loss = replace(model, critic=critic).actor_loss(batch, unit, keys[3])
        actor, actor_optimizer, acting = step(
            actor_loss, model.actor, state.actor_optimizer, clock, "actor"
        )
        state = State(blend(state.target, critic, self.tau), critic_optimizer, actor_optimizer)
        return replace(model, actor=actor, critic=critic), state, fit | acting
