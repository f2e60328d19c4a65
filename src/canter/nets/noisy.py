"""Exploration by noise in the weights of a network's dense head."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from canter.nets.layers import MLP, Dense
from canter.ops.sparse import when

FIRST_SCALE, ADAPTATION = 0.05, 1.05


def first_deviations(head: MLP, scale: float) -> list[Dense]:
    """The learned deviations of a noisy head, as they start (Fortunato et al. 2018, sec. 3.2)."""

    def like(layer: Dense) -> Dense:
        return jax.tree.map(lambda x: jnp.full_like(x, scale / len(layer.weight) ** 0.5), layer)

    return [like(layer) for layer in head.layers]


def with_factorised_noise(head: MLP, deviations: list[Dense], key: Array) -> MLP:
    """A draw of a noisy head, from one number for each input and output (eq. 10 and 11)."""
    ends = np.cumsum([layer.weight.shape for layer in deviations])
    noise = jax.random.normal(key, (ends[-1],))
    # Without the barrier, XLA draws each number again for every weight that it touches.
    noise = jax.lax.optimization_barrier(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)))
    parts = jnp.split(noise, ends[:-1])
    layers = zip(head.layers, deviations, parts[::2], parts[1::2], strict=True)
    return head.with_layers(
        [
            Dense(
                mean.weight + scale.weight * jnp.outer(rows, columns),
                mean.bias + scale.bias * columns,
            )
            for mean, scale, rows, columns in layers
        ]
    )


class Perturbed(NamedTuple):
    """A copy of a head with Gaussian noise, whose size adapts (Plappert et al. 2018)."""

    head: MLP
    scale: Array

    @staticmethod
    def of(head: MLP) -> Perturbed:
        return Perturbed(head, jnp.float32(FIRST_SCALE))

    def redrawn(
        self, due: Array, head: MLP, too_far: Callable[[MLP], Array], key: Array
    ) -> Perturbed:
        """If it is `due`, a new copy of `head`. The scale shrinks if that strays `too_far`."""

        def redraw(old: Perturbed) -> Perturbed:
            weights, unravel = ravel_pytree(head.layers)
            new = head.with_layers(
                unravel(weights + old.scale * jax.random.normal(key, weights.shape))
            )
            scale = old.scale * jnp.where(too_far(new), 1 / ADAPTATION, ADAPTATION)
            return Perturbed(new, jnp.clip(scale, 1e-6, 10.0))

        return when(due, redraw, self)
