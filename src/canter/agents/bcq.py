"""Discrete batch-constrained Q-learning (Fujimoto et al. 2019)."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import QModel, q_targets
from canter.agents.logged import OfflineAgent
from canter.agents.needs import require_discrete
from canter.core.curves import Clock
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Positive, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import MLP
from canter.ops.distributions import ILLEGAL, EpsilonGreedy, choose, joint_index
from canter.ops.gradient import Tracked, blend
from canter.ops.losses import regression


class Constrained(QModel):
    """Chooses, in acting and in targets, among the actions that the log makes likely enough."""

    cloner: MLP = eqx.field(kw_only=True)
    threshold: Tracked = eqx.field(kw_only=True)  # which no optimiser touches

    def policy(self, features: Array, obs: Observation, epsilon: Array | float) -> EpsilonGreedy:
        policy = super().policy(features, obs, epsilon)
        logits = policy.legal(self.cloner(features), ILLEGAL)
        likely = jnp.exp(logits - logits.max(-1, keepdims=True)) >= self.threshold.value
        return replace(policy, q=jnp.where(likely, policy.q, ILLEGAL))


class State(NamedTuple):
    target: Constrained
    optimizer: Any


class BCQ(OfflineAgent):
    """Offline, for discrete actions. Q-learning among the actions that the log often took."""

    search_space: ClassVar[dict[str, Any]] = OfflineAgent.search_space | {"tau": "log(0.002, 0.05)"}

    threshold: Annotated[Share, FIXED] = 0.3  # of the likeliest action's cloned probability
    logit_penalty: Weight = 0.01
    huber_delta: Positive | None = 1.0
    tau: Share = 0.01
    n_step: Count = 3

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_discrete(self, spec)

    def model(self, spec: Spec, key: Array) -> Constrained:
        (q_key, cloner_key), count = jax.random.split(key), math.prod(spec.actions.sizes)
        q = self.build(spec, count, q_key, gain=0.01)
        cloner = self.head(q.size, count, cloner_key, 0.01)
        return Constrained(q, spec, cloner=cloner, threshold=Tracked(jnp.float32(self.threshold)))

    def init(self, model: Constrained) -> State:
        return State(model, self.descent.init(model))

    def update(
        self, model: Constrained, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Constrained, State, Metrics]:
        batch = self.burnt_in(model, batch)
        target = q_targets(self, model, state.target, batch)
        batch = self.without_tail(batch)
        taken = joint_index(model.spec.actions, batch.action)

        def loss(model: Constrained) -> tuple[Array, Metrics]:
            features, _ = model.q.unroll(batch.obs, batch.memory[0], batch.first)
            q, logits = choose(model.values(features), taken), model.cloner(features)
            legal = model.policy(features, batch.obs, 0.0).legal(logits, ILLEGAL)
            cloning = -choose(jax.nn.log_softmax(legal), taken)
            q_loss = regression(q - target, self.huber_delta)
            each = q_loss + cloning + self.logit_penalty * (logits**2).mean(-1)
            loss, priority = self.weighted(batch, each, q - target)
            return loss, {"q_loss": q_loss, "cloning_loss": cloning, "q": q, **priority}

        model, optimizer, metrics = self.descent.step(loss, model, state.optimizer, clock)
        return model, State(blend(state.target, model, self.tau), optimizer), metrics
