"""How likely a policy is to play an action, as the environment gets it.

For a number, that is a density in the environment's units. At a bound, where draws pile up, and
for a whole number, it is a probability. Two policies' likelihoods can therefore be divided.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from canter.core.actions import Action, Actions
from canter.core.errors import SettingError
from canter.ops.distributions import ILLEGAL, Hybrid

EDGE = 1e-6  # an action this near to a bound is at it
FAR = 1e4  # deviations that stand for infinity, whose gradient would be NaN


def require_probabilities(policy: Any) -> None:
    if not hasattr(policy, "joint"):
        raise SettingError(
            f"{type(policy).__name__} does not give the probabilities of its samples. Give it the "
            "methods joint and probability_of, or use greedy actions."
        )


def log_likelihood(policy: Any, action: Action) -> Array:
    require_probabilities(policy)
    if not isinstance(policy, Hybrid):
        return jnp.log(policy.probability_of(action))
    actions, x, discrete = policy.actions, action.continuous, policy.log_prob_of_choices(action)
    discrete = jnp.where(discrete > ILLEGAL / 2, discrete, -jnp.inf)
    if not actions.dimensions:
        return discrete
    smooth = actions.bounded & (policy.squash != "clip")

    def standard(x: Array) -> Array:
        inside = jnp.clip(x, EDGE - 1, 1 - EDGE)
        draw = jnp.arctanh(inside) if policy.squash == "tanh" else inside / (1 - jnp.abs(inside))
        return (jnp.where(smooth, draw, x) - policy.mean) * jnp.exp(-policy.log_std)

    slope = jnp.where(smooth, 1 - x**2 if policy.squash == "tanh" else (1 - jnp.abs(x)) ** 2, 1)
    density = -0.5 * standard(x) ** 2 - policy.log_std - jnp.log(math.sqrt(2 * math.pi) * slope)
    low, high, is_mass = _cell(actions, x)
    low = jnp.where(jnp.isfinite(low) & is_mass, standard(jnp.nan_to_num(low, neginf=0)), -FAR)
    high = jnp.where(jnp.isfinite(high) & is_mass, standard(jnp.nan_to_num(high, posinf=0)), FAR)
    low, high = jnp.where(low > 0, -high, low), jnp.where(low > 0, -low, high)  # the exact tail
    mass = log_ndtr(high) + jnp.log1p(-jnp.exp(log_ndtr(low) - log_ndtr(high)))
    return discrete + jnp.where(
        is_mass, mass, density - np.log(np.maximum(actions.scale, 1e-30))
    ).sum(-1)


def uniform_log_likelihood(actions: Actions, mask: Array | None, action: Action) -> Array:
    """That of any legal action alike. Every dimension is bounded."""
    low, high, is_mass = _cell(actions, action.continuous)
    mass = (jnp.minimum(high, 1) - jnp.maximum(low, -1)) / 2
    numbers = jnp.log(jnp.where(is_mass, mass, 0.5 / jnp.asarray(actions.scale))).sum(-1)
    return jnp.log(uniform_choices(actions, mask, len(numbers)).probability_of(action)) + numbers


def uniform_choices(actions: Actions, mask: Array | None, rows: int) -> Hybrid:
    numbers = jnp.zeros((rows, actions.dimensions))
    return Hybrid(actions, jnp.zeros((rows, sum(actions.sizes))), numbers, numbers, "clip", mask)


def around(actions: Actions, action: Action, std: float) -> Hybrid:
    """Certain of an action's choices, with Gaussian noise on its numbers."""
    owner = np.repeat(np.arange(len(actions.sizes)), actions.sizes)
    option = np.arange(len(owner)) - (np.cumsum(actions.sizes) - actions.sizes)[owner]
    logits = jnp.where(action.discrete[..., owner] == option, 0.0, ILLEGAL)
    return Hybrid(actions, logits, action.continuous, jnp.log(jnp.float32(std)), "clip")


def _cell(actions: Actions, x: Array) -> tuple[Array, Array, Array]:
    """The ends of the range that is played as `x`, and whether it has any width."""
    floor, ceiling = actions.scaled(actions.low), actions.scaled(actions.high)
    half = np.where(actions.whole, 0.5 / np.maximum(actions.scale, 0.5), EDGE)
    lowest, highest = x <= floor + EDGE, x >= ceiling - EDGE
    low, high = jnp.where(lowest, -jnp.inf, x - half), jnp.where(highest, jnp.inf, x + half)
    return low, high, lowest | highest | actions.whole
