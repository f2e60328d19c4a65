"""Running statistics."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import rankdata

from canter.ops.pooling import learners, pooled


class Moments(NamedTuple):
    """The mean and variance of everything seen. Before any data, they are 0 and 1."""

    count: Array  # type: ignore[assignment]
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def add(self, values: Array) -> Moments:
        """Merge in a batch, which may have several leading axes (Chan et al. 1979)."""
        # Centring on a sample keeps float32 exact enough when values lie far from zero.
        values = values.reshape(-1, *self.mean.shape)
        origin, added = pooled(values[0]), len(values) * learners()
        offset, spread = mean_and_variance(values - origin, 0)
        count = self.count + added
        share, shift = added / count, (origin - self.mean) + offset
        variance = (1 - share) * (self.variance + share * shift * shift) + share * spread
        return Moments(count, self.mean + share * shift, variance)

    def magnitude(self) -> Array:
        """The root mean square, rounded down to a power of two: scaling by it loses no bits."""
        size = jnp.sqrt(self.variance + self.mean**2 + 1e-12).astype(jnp.float32)
        return (size.view(jnp.uint32) >> 23 << 23).view(jnp.float32)


def mean_and_variance(values: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Over the values of all learners."""
    mean = pooled(values.mean(axis))
    return mean, pooled(jnp.square(values - mean).mean(axis))


def standardize(values: Array) -> Array:
    """Zero mean and unit deviation. A single value has neither, and is left alone."""
    if values.size * learners() == 1:
        return values
    mean, variance = mean_and_variance(values)
    return (values - mean) / (jnp.sqrt(variance) + 1e-8)


def centred_ranks(values: Array) -> Array:
    """Ranks from -0.5 to 0.5. Equal values share theirs."""
    return (rankdata(values) - 1) / (len(values) - 1) - 0.5
