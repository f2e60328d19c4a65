"""Losses, for each sample."""

import jax.numpy as jnp
import optax
from jax import Array


def clipped_surrogate(log_ratio: Array, advantage: Array, clip: Array | float) -> Array:
    """PPO's pessimistic policy loss (Schulman et al. 2017, eq. 7)."""
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def regression(error: Array, huber_delta: float | None = None) -> Array:
    """Half the squared error, or Huber's loss: linear beyond `huber_delta`."""
    return (
        optax.l2_loss(error) if huber_delta is None else optax.huber_loss(error, delta=huber_delta)
    )


def approximate_kl(log_ratio: Array) -> Array:
    """An unbiased, non-negative estimate of KL(old, new), from actions drawn under old."""
    return jnp.exp(log_ratio) - 1 - log_ratio


def project(atoms: Array, places: Array, mass: Array) -> Array:
    """Move the `mass` at `places` onto the two `atoms` around each (Bellemare et al. 2017, eq. 7).

    That keeps the mean, but for what lies beyond the ends.
    """
    gaps = jnp.diff(atoms, prepend=atoms[0] - 1, append=atoms[-1] + 1)
    offset = jnp.clip(places, atoms[0], atoms[-1])[..., None] - atoms
    share = jnp.maximum(1 - jnp.maximum(offset * (1 / gaps[1:]), offset * (-1 / gaps[:-1])), 0)
    return (mass[..., None] * share).sum(-2)
