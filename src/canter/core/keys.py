"""JAX random keys from seed words and two counters.

Both generators are ciphers, made to give unrelated streams for keys that differ by one (Salmon et
al. 2011). So counters are simply added to the words, and deriving a key costs nothing to compile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def method_key(words: Any, major: Any = 0, minor: Any = 0) -> Array:
    """A key for a method. Philox compiles in half the time of JAX's default generator."""
    return jax.random.wrap_key_data(_offset(words, major, minor), impl="philox4x32")


def env_key(words: Any, major: Any = 0, minor: Any = 0) -> Array:
    """A key for an environment, of JAX's default kind: the one that every sampler accepts."""
    return jax.random.wrap_key_data(_offset(words, major, minor), impl="threefry2x32")


def env_keys(words: Any, major: Any, shape: tuple[int, ...]) -> Array:
    return env_key(words, major, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))


def _offset(words: Any, major: Any, minor: Any) -> Array:
    major, minor = (jnp.asarray(count, jnp.uint32)[..., None] for count in (major, minor))
    return words + jnp.where(jnp.arange(2) == 0, major, minor)
