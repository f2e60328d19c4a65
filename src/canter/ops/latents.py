"""Diagonal Gaussians, for the latent variables of models."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

LOG_STD_LIMIT = 4.0


class Latent(NamedTuple):
    """Sums are over the last axis."""

    mean: Array
    log_std: Array

    @classmethod
    def of(cls, outputs: Array) -> Self:
        """From the two halves of a network's outputs."""
        mean, spread = jnp.split(outputs, 2, axis=-1)
        return cls(mean, LOG_STD_LIMIT * jnp.tanh(spread / LOG_STD_LIMIT))

    def sample(self, key: Array, *lead: int) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, (*lead, *self.mean.shape))

    def log_prob(self, x: Array) -> Array:
        distance = jnp.square((x - self.mean) * jnp.exp(-self.log_std))
        return -0.5 * (distance + 2 * self.log_std + math.log(2 * math.pi)).sum(-1)

    def divergence(self, prior: Latent | None = None) -> Array:
        """The KL divergence from a prior, which is by default the standard normal."""
        mean, log_std = prior or (0.0, 0.0)
        log_ratio, distance = self.log_std - log_std, (self.mean - mean) * jnp.exp(-log_std)
        return 0.5 * (jnp.exp(2 * log_ratio) + distance**2 - 1 - 2 * log_ratio).sum(-1)
