"""Actor-critic with experience replay (Wang et al. 2017), for discrete actions."""

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.needs import require_discrete
from canter.agents.policy_gradient import CorrectedAgent, values_after
from canter.core.actions import Action
from canter.core.curves import Clock
from canter.core.observations import Observation
from canter.core.settings import FIXED, Natural, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.ops.distributions import Hybrid, choose, joint_index
from canter.ops.gradient import blend
from canter.ops.returns import retrace
from canter.ops.statistics import Moments

TINY = 1e-6


class ActionCritic(ActorCritic):
    """Its critic values each joint action."""

    def judge(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        policy, q, memory = self.outputs(obs, memory, first)
        return policy, (policy.joint() * q).sum(-1), memory


class State(NamedTuple):
    optimizer: Any
    targets: Moments
    average: ActionCritic


class ACER(CorrectedAgent):
    """An actor-critic for discrete actions that replays rollouts, inside a trust region."""

    replay_ratio: Annotated[Natural, FIXED] = 4
    max_ratio: Positive = 10.0  # the paper's c
    trust_region: Positive | None = 1.0  # its delta
    average_decay: Share = 0.99  # of the policy that the trust region is around
    value_weight: Weight = 0.5
    entropy_weight: Scheduled = 0.001

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_discrete(self, spec)

    def model(self, spec: Spec, key: Array) -> ActionCritic:
        return ActionCritic(**self.parts(spec, key, math.prod(spec.actions.sizes)))

    def init(self, model: ActionCritic) -> State:
        return State(self.descent.init(model), Moments.empty(), model)

    def act(
        self, model: ActionCritic, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, memory = model(obs, memory)
        return policy.sample(key), memory, {"behavior": policy.joint()}

    def ratios(self, pi: Array, behavior: Array) -> Array:
        return pi / (behavior + TINY)

    def ascent(
        self, pi: Array, ratio: Array, taken: Array, gain: Array, advantages: Array
    ) -> Array:
        """The policy gradient with respect to each action's probability (eq. 9).

        The action that was taken has a truncated ratio, and the critic makes up for the rest.
        """
        sampled = jnp.minimum(ratio, self.max_ratio) * gain[..., None] / (pi + TINY)
        correction = jnp.maximum(1 - self.max_ratio / (ratio + TINY), 0) * advantages
        return jax.nn.one_hot(taken, pi.shape[-1]) * sampled + correction

    def update(
        self, model: ActionCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        policy, q, _ = model.outputs(batch.obs, batch.memory[0], batch.first)
        pi, taken = policy.joint(), joint_index(model.spec.actions, batch.action)
        value, ratio = (pi * q).sum(-1), self.ratios(pi, batch.extras["behavior"])
        trace = jnp.minimum(choose(ratio, taken), 1)
        target = retrace(
            batch, choose(q, taken), values_after(model, batch, value), self.gamma, trace
        )
        targets = state.targets.add(target)
        unit = self.unit(targets)

        ascent = self.ascent(pi, ratio, taken, target - value, q - value[..., None]) / unit
        ascent -= clock.read(self.entropy_weight) * (jnp.log(pi + TINY) + 1)
        average, excess = state.average.along(batch), jnp.zeros(())
        if self.trust_region is not None:  # eq. 12
            away = -average.joint() / (pi + TINY)  # the slope of the KL from the average policy
            excess = jnp.maximum((away * ascent).sum(-1, keepdims=True) - self.trust_region, 0)
            ascent -= excess / ((away**2).sum(-1, keepdims=True) + TINY) * away

        def loss(model: ActionCritic) -> tuple[Array, Metrics]:
            policy, q, _ = model.outputs(batch.obs, batch.memory[0], batch.first)
            value_loss = jnp.mean((choose(q, taken) - target / unit) ** 2)
            gain = jnp.mean((ascent * policy.joint()).sum(-1))
            return self.value_weight * value_loss - gain, {"value_loss": value_loss}

        scaled, optimizer, metrics = self.descent.step(
            loss, model.with_values_times(1 / unit), state.optimizer, clock
        )
        metrics |= {
            "entropy": policy.entropy(),
            "average_kl": average.kl(policy),
            "projected": 1.0 * (excess > 0),
        }
        state = State(optimizer, targets, blend(state.average, scaled, 1 - self.average_decay))
        return scaled.with_values_times(unit), state, metrics
