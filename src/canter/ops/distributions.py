"""Distributions over actions."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action, Actions

Squash = Literal["clip", "tanh", "softsign"]
ILLEGAL = -1e30  # finite, so that zero probability times this logit is zero


@dataclass(frozen=True)
class Hybrid:
    """A categorical for each discrete choice, and a Gaussian for each continuous dimension.

    A draw is an action before squashing. `log_prob` and `entropy` are those of the draw.
    """

    actions: Actions
    logits: Array  # [..., options], every choice's options side by side
    mean: Array  # [..., dimensions]
    log_std: Array
    squash: Squash
    mask: Array | None = None

    def draw(self, key: Array) -> Action:
        discrete_key, continuous_key = jax.random.split(key) if self._mixed else (key, key)
        logits = self._table()
        discrete = _best(logits + jax.random.gumbel(discrete_key, logits.shape))
        noise = jax.random.normal(continuous_key, self.mean.shape)
        return Action(discrete, self.mean + jnp.exp(self.log_std) * noise)

    def squashed(self, draw: Action) -> Action:
        """Bring the bounded dimensions of a draw into [-1, 1]."""
        squash = {"clip": jax.nn.hard_tanh, "tanh": jnp.tanh, "softsign": jax.nn.soft_sign}
        inside = squash[self.squash](draw.continuous)
        return Action(draw.discrete, jnp.where(self.actions.bounded, inside, draw.continuous))

    def sample(self, key: Array) -> Action:
        return self.squashed(self.draw(key))

    def mode(self) -> Action:
        return self.squashed(Action(_best(self._table()), self.mean))

    def with_noise(self, noise: Array) -> Action:
        """The sample that standard normal `noise` [..., choices + dimensions] stands for."""
        discrete, continuous = jnp.split(noise, [len(self.actions.sizes)], axis=-1)
        chosen = _quantile(jax.nn.softmax(self._table()), discrete)
        return self.squashed(Action(chosen, self.mean + jnp.exp(self.log_std) * continuous))

    def probabilities(self) -> Array:
        """Of each option of each choice, side by side."""
        return self._side_by_side(jax.nn.softmax(self._table()))

    def probability_of(self, action: Action) -> Array:
        """That of an action's discrete part."""
        return choose(jax.nn.softmax(self._table()), action.discrete).prod(-1)

    def averaged(self) -> Hybrid:
        """Over the first axis: the mean probability of each option, and the mean Gaussian."""
        logits = self._side_by_side(jax.nn.logsumexp(jax.nn.log_softmax(self._table()), axis=0))
        log_std = jnp.broadcast_to(self.log_std, self.mean.shape).mean(0)
        mask = None if self.mask is None else self.mask[0]
        return replace(self, logits=logits, mean=self.mean.mean(0), log_std=log_std, mask=mask)

    def log_prob(self, draw: Action) -> Array:
        noise = (draw.continuous - self.mean) * jnp.exp(-self.log_std)
        gaussian = -0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        return self.log_prob_of_choices(draw) + gaussian.sum(-1)

    def log_prob_of_choices(self, action: Action) -> Array:
        return choose(jax.nn.log_softmax(self._table()), action.discrete).sum(-1)

    def entropy(self) -> Array:
        log_p = jax.nn.log_softmax(self._table())
        gaussian = self.log_std + 0.5 * math.log(2 * math.pi * math.e)
        return -(jnp.exp(log_p) * log_p).sum((-2, -1)) + gaussian.sum(-1)

    def kl(self, other: Hybrid) -> Array:
        """KL(self, other), exactly."""
        log_p, log_q = jax.nn.log_softmax(self._table()), jax.nn.log_softmax(other._table())
        spread, shift = (
            self.log_std - other.log_std,
            (self.mean - other.mean) * jnp.exp(-other.log_std),
        )
        gaussian = 0.5 * (jnp.expm1(2 * spread) + shift**2) - spread
        return (jnp.exp(log_p) * (log_p - log_q)).sum((-2, -1)) + gaussian.sum(-1)

    def joint(self) -> Array:
        """The probability of each combination of the discrete choices."""
        sizes = self.actions.sizes
        return (
            self.probabilities()[..., _options_of(sizes)].prod(-1)
            if sizes[1:]
            else self.probabilities()
        )

    def sample_with_log_prob(self, key: Array) -> tuple[Action, Array]:
        """A differentiable sample and its density after a smooth squash (Haarnoja et al. 2018)."""
        draw = self.draw(key)
        x = draw.continuous
        if self.squash == "tanh":
            log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
        else:
            log_slope = -2 * jnp.log1p(jnp.abs(x))
        return self.squashed(draw), self.log_prob(draw) - (self.actions.bounded * log_slope).sum(-1)

    @property
    def _mixed(self) -> bool:
        return bool(self.actions.sizes and self.actions.dimensions)

    def _table(self) -> Array:
        """Logits as [..., choices, most options], with padding and illegal options ruled out."""
        logits = self.logits if self.mask is None else jnp.where(self.mask, self.logits, ILLEGAL)
        sizes = np.array(self.actions.sizes, int)
        options = np.arange(sizes.max(initial=1))
        if (sizes == len(options)).all():
            return logits.reshape(*logits.shape[:-1], len(sizes), len(options))
        real = options < sizes[:, None]
        columns = np.where(real, (np.cumsum(sizes) - sizes)[:, None] + options, 0)
        return jnp.where(real, logits[..., columns], 2 * ILLEGAL)

    def _side_by_side(self, table: Array) -> Array:
        real = np.arange(table.shape[-1]) < np.array(self.actions.sizes, int)[:, None]
        return table[(..., *real.nonzero())]


@dataclass(frozen=True)
class EpsilonGreedy:
    """The best legal joint action, or with probability `epsilon` any legal one."""

    actions: Actions
    q: Array  # [..., joint actions]
    epsilon: Array | float
    mask: Array | None = None  # [..., options]

    def best(self) -> Array:
        """The index of the best legal joint action."""
        return self._legal_best(self.q)

    def best_value(self) -> Array:
        return choose(self.q, self.best())

    def mode(self) -> Action:
        return self._action(self.best())

    def sample(self, key: Array) -> Action:
        noise = jax.random.uniform(key, (*self.q.shape[:-1], 1 + self.q.shape[-1]))
        explore = noise[..., :1] < self.epsilon
        return self._action(self._legal_best(jnp.where(explore, noise[..., 1:], self.q)))

    def with_noise(self, noise: Array) -> Action:
        """The sample that the first column of standard normal `noise` stands for."""
        return self._action(_quantile(self.joint(), noise[..., 0]))

    def probabilities(self) -> Array:
        """Of each option of each choice, side by side."""
        joint = self.joint().reshape(*self.q.shape[:-1], *self._sizes)
        axes = range(-len(self._sizes), 0)
        return jnp.concatenate([joint.sum([a for a in axes if a != kept]) for kept in axes], -1)

    def probability_of(self, action: Action) -> Array:
        return choose(self.joint(), joint_index(self.actions, action))

    def averaged(self) -> EpsilonGreedy:
        """Over the first axis: the mean value of each action."""
        return replace(self, q=self.q.mean(0), mask=None if self.mask is None else self.mask[0])

    def joint(self) -> Array:
        """The probability of each joint action."""
        legal = self.legal(jnp.ones_like(self.q), 0)
        best = jax.nn.one_hot(self.best(), self.q.shape[-1])
        return (1 - self.epsilon) * best + self.epsilon * legal / legal.sum(-1, keepdims=True)

    def legal(self, values: Array, otherwise: float) -> Array:
        """`values` of the joint actions, with `otherwise` for those that the mask forbids."""
        if self.mask is None:
            return values
        return jnp.where(self.mask[..., _options_of(self._sizes)].all(-1), values, otherwise)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.actions.sizes

    def _legal_best(self, scores: Array) -> Array:
        return _best(self.legal(scores, -jnp.inf))

    def _action(self, index: Array) -> Action:
        discrete = jnp.stack(jnp.unravel_index(index, self._sizes), axis=-1)
        return Action(discrete, jnp.zeros((*index.shape, 0)))


def joint_index(actions: Actions, action: Action) -> Array:
    """The place of a discrete action among all combinations of its choices."""
    if not actions.sizes:
        return jnp.zeros(action.discrete.shape[:-1], jnp.int32)
    return jnp.ravel_multi_index(jnp.unstack(action.discrete, axis=-1), actions.sizes, "clip")


def _options_of(sizes: tuple[int, ...]) -> np.ndarray:
    """For each joint action, the places of its parts among all options, [joint, choices]."""
    return np.indices(sizes).reshape(len(sizes), -1).T + np.cumsum(sizes) - sizes


def _best(scores: Array) -> Array:
    return jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)


def choose(table: Array, index: Array) -> Array:
    """The entry at `index` along the last axis."""
    return jnp.where(index[..., None] == jnp.arange(table.shape[-1]), table, 0.0).sum(-1)


def _quantile(probabilities: Array, noise: Array) -> Array:
    """The option that a standard normal number falls on. It is never one of no probability."""
    reached = probabilities.cumsum(-1)
    goal = (0.5 + 0.5 * jax.lax.erf(noise / math.sqrt(2)))[..., None] * reached[..., -1:]
    order = jnp.arange(1.0, reached.shape[-1] + 1)  # if rounding reaches none, the last is taken
    return _best(
        jnp.where(probabilities > 0, jnp.where(reached >= goal, 1 / order, -1 / order), -2)
    )
