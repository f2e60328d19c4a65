"""LinUCB with a linear model for each arm (Li et al. 2010, algorithm 1)."""

import math
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import SAMPLING_EPSILON
from canter.agents.needs import require_discrete
from canter.core.actions import Action
from canter.core.agent import Agent, Model
from canter.core.curves import Clock
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import Metrics, Schedule, Trajectory
from canter.nets.encoders import Encoder
from canter.nets.towers import Design
from canter.ops.distributions import EpsilonGreedy, choose, joint_index


class Arms(Model):
    encoder: Encoder
    weights: Array  # [arm, feature]
    spec: Spec = eqx.field(static=True)

    def features(self, obs: Observation) -> Array:
        """The observation's numbers, and a 1 if there is an intercept."""
        x = self.encoder(obs)
        return jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1)[..., : self.weights.shape[1]]

    def __call__(self, obs: Observation, memory: Array) -> tuple[EpsilonGreedy, Array]:
        means = self.features(obs) @ self.weights.T
        return EpsilonGreedy(
            self.spec.actions, means, SAMPLING_EPSILON, self.spec.mask(obs)
        ), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        return self(obs, memory)[0].best_value()


class LinUCB(Agent):
    """A contextual bandit: for discrete actions whose only effect is their own reward.

    Its state is a square root of each arm's inverse covariance (Potter 1963), which float32 cannot
    round into a negative variance.
    """

    search_space: ClassVar[dict[str, Any]] = {"alpha": "log(0.03, 10)", "ridge": "log(0.01, 10)"}

    alpha: Scheduled = 1.0  # of the bonus for uncertainty
    ridge: Annotated[Positive, FIXED] = 1.0
    intercept: Annotated[bool, FIXED] = True
    rollout: Annotated[Count, FIXED] = 1

    def check(self, spec: Spec) -> None:
        require_discrete(self, spec)

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(self.rollout)

    def model(self, spec: Spec, key: Array) -> Arms:
        encoder = Encoder.of(spec, spec.obs.fields, Design("flat"), None, key)
        shape = math.prod(spec.actions.sizes), encoder.size + self.intercept
        return Arms(encoder, jnp.zeros(shape, jnp.float32), spec)

    def init(self, model: Arms) -> Array:
        arms, size = model.weights.shape
        return jnp.tile(jnp.eye(size) / jnp.sqrt(self.ridge), (arms, 1, 1))

    def explorer(self, model: Arms, state: Array) -> tuple[Arms, Array]:
        return model, state

    def act(
        self, model: tuple[Arms, Array], obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        arms, roots = model
        x = arms.features(obs)
        bonus = clock.read(self.alpha) * jnp.linalg.norm(
            jnp.einsum("ni,aij->naj", x, roots), axis=-1
        )
        policy = EpsilonGreedy(
            arms.spec.actions, x @ arms.weights.T + bonus, 0.0, arms.spec.mask(obs)
        )
        return policy.mode(), memory, {"bonus": choose(bonus, policy.best())}

    def update(
        self, model: Arms, state: Array, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Arms, Array, Metrics]:
        def observe(carry: tuple[Array, Array], pull: tuple[Array, ...]) -> tuple[Any, Array]:
            """One step of recursive ridge regression."""
            (weights, roots), (x, arm, reward) = carry, pull
            spread, error = x @ roots[arm], reward - x @ weights[arm]
            variance = 1 + spread @ spread
            gain = roots[arm] @ spread / variance
            shrink = jnp.outer(gain, spread) / (1 + jax.lax.rsqrt(variance))
            return (weights.at[arm].add(gain * error), roots.at[arm].add(-shrink)), error

        x, arm = model.features(batch.obs), joint_index(model.spec.actions, batch.action)
        pulls = x.reshape(arm.size, -1), arm.ravel(), batch.reward.ravel()
        (weights, roots), errors = jax.lax.scan(observe, (model.weights, state), pulls)
        metrics = {"squared_error": errors**2, "bonus": batch.extras["bonus"]}
        return Arms(model.encoder, weights, model.spec), roots, metrics
