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
