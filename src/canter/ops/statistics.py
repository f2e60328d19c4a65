"""Running statistics."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import rankdata


class Moments(NamedTuple):
    """The mean and variance of everything seen. Before any data, they are 0 and 1."""

    count: Array  # type: ignore[assignment]
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def add(self, values: Array) -> "Moments":
        """Merge in a batch, which may have several leading axes (Chan et al. 1979)."""
        # Centring on a sample keeps float32 exact enough when values lie far from zero.
        values = values.reshape(-1, *self.mean.shape)
        offsets = values - values[0]
        count = self.count + len(values)
        share = len(values) / count
        shift = (values[0] - self.mean) + offsets.mean(0)
        variance = (1 - share) * (self.variance + share * shift * shift) + share * offsets.var(0)
        return Moments(count, self.mean + share * shift, variance)

    def magnitude(self) -> Array:
        """The root mean square, rounded down to a power of two: scaling by it loses no bits."""
        size = jnp.sqrt(self.variance + self.mean**2 + 1e-12).astype(jnp.float32)
        return (size.view(jnp.uint32) >> 23 << 23).view(jnp.float32)


def standardize(values: Array) -> Array:
    """Zero mean and unit deviation. A single value has neither, and is left alone."""
    return (values - values.mean()) / (values.std() + 1e-8) if values.size > 1 else values


def centred_ranks(values: Array) -> Array:
    """Ranks from -0.5 to 0.5. Equal values share theirs."""
    return (rankdata(values) - 1) / (len(values) - 1) - 0.5
