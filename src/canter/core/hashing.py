"""Random numbers from a hash of whole numbers.

They are the same on every device and under every version of JAX, and cost a few instructions
each. That suits levels, which a seed must fix for good, and masks as large as a network's layers.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array


def mix(*words: Any) -> Array:
    """32 random bits for each combination of words, which broadcast together."""
    bits = jnp.uint32(0x243F6A88)
    for word in words:
        word = jnp.uint32(word % 2**32) if isinstance(word, int) else word.astype(jnp.uint32)
        bits = (bits ^ word) + jnp.uint32(0x9E3779B9)
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's finaliser
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def bits_of(words: Array, *shape: int) -> Array:
    """A block of random bits for each word, [*words.shape, *shape]."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return mix(words.reshape(*words.shape, *[1] * len(shape)), counter)


def below(bits: Array, count: Any) -> Array:
    """A whole number from 0 to `count - 1`, for counts far below 2**31."""
    return (bits >> 1).astype(jnp.int32) % jnp.maximum(count, 1)


def fraction(bits: Array) -> Array:
    """A number between 0 and 1, and never either."""
    return ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
