"""JAX random keys from seed words."""

import jax
from jax import Array
from jax.typing import ArrayLike


def method_key(words: ArrayLike, counter: ArrayLike = 0) -> Array:
    """A key for a method. Philox compiles in half the time of JAX's default generator."""
    key = jax.random.wrap_key_data(jax.numpy.asarray(words), impl="philox4x32")
    return jax.random.fold_in(key, counter)


def env_key(words: ArrayLike) -> Array:
    """A key for an environment, of JAX's default kind: the one that every sampler accepts."""
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def env_keys(key: Array, shape: tuple[int, ...]) -> Array:
    return env_key(jax.random.key_data(jax.random.split(key, shape)))
