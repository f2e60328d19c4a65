"""Cutting a rollout into shuffled minibatches."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.curves import Clock
from canter.core.types import Metrics
from canter.ops.gradient import Optimizer
from canter.ops.pooling import spread


def into_sequences(tree: Any, longest: int) -> Any:
    """Leaves [time, lane, ...] to [length, sequence, ...], with a length that divides time."""
    time, lanes = jax.tree.leaves(tree)[0].shape[:2]
    length = max(n for n in range(1, longest + 1) if time % n == 0)

    def cut(leaf: Array) -> Array:
        pieces = leaf.reshape(time // length, length, *leaf.shape[1:]).swapaxes(0, 1)
        return pieces.reshape(length, time // length * lanes, *leaf.shape[2:])

    return jax.tree.map(cut, tree)


def descend_in_minibatches(
    descent: Optimizer,
    loss: Callable[[Any, Any], tuple[Array, Metrics]],
    start: tuple[Any, Any],
    data: Any,
    indices: Array,
    clock: Clock,
    part: str = "",
) -> tuple[Any, Any, Metrics]:
    """From a model and its optimiser's state, a step on `loss(model, minibatch)` for each row of
    `indices` into sequences of `data`.
    """

    def descend(carry: tuple[Any, Any], index: Array) -> tuple[Any, Metrics]:
        minibatch = spread(jax.tree.map(lambda leaf: leaf[:, index], data))
        model, state, metrics = descent.step(lambda m: loss(m, minibatch), *carry, clock, part)
        return (model, state), metrics

    (model, state), metrics = jax.lax.scan(descend, start, indices)
    return model, state, metrics


def minibatch_indices(key: Array, size: int, epochs: int, minibatches: int) -> Array:
    """A row of indices for each gradient step. An epoch omits any remainder, chosen at random."""
    minibatches = min(minibatches, size)
    width = size // minibatches
    return permutations(key, size, epochs)[:, : minibatches * width].reshape(-1, width)


def permutations(key: Array, size: int, count: int) -> Array:
    """`count` random orders of range(size).

    Sorting random keys would take a tenth of a small PPO update. A Feistel network over the two
    factors of `size` is a bijection that needs only arithmetic.
    """
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if rows < 8:
        return jnp.argsort(jax.random.bits(key, (count, size)), axis=1)
    sizes = (rows, size // rows)
    left, right = jnp.divmod(jnp.arange(size, dtype=jnp.uint32), sizes[1])
    for salt in jax.random.bits(key, (4, count, 1), jnp.uint32):
        mixed = (right + salt) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA77)
        left, right = right, (left + (mixed >> 8)) % sizes[0]
        sizes = sizes[::-1]
    return (left * sizes[1] + right).astype(jnp.int32)
