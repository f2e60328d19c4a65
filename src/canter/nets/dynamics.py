"""Dense models of what an action leads to."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.nets.layers import Dense, dense_layers


class Dynamics(eqx.Module):
    """A dense layer, residual blocks of two, and a linear output. Every layer is given the action
    (Burda et al. 2018).
    """

    layers: list[Dense]

    def __init__(
        self, inputs: int, actions: int, width: int, blocks: int, outputs: int, key: Array
    ) -> None:
        sizes = [(inputs, width), *[(width, width)] * (2 * blocks), (width, outputs)]
        gains = [math.sqrt(2), *[math.sqrt(2), 0.5] * blocks, 0.5]
        self.layers = dense_layers([(rows + actions, n) for rows, n in sizes], gains, key)

    def __call__(self, x: Array, action: Array) -> Array:
        def given(layer: Dense, x: Array) -> Array:
            return (
                x @ layer.weight[: x.shape[-1]] + action @ layer.weight[x.shape[-1] :] + layer.bias
            )

        first, *blocks, last = self.layers
        x = jax.nn.relu(given(first, x))
        for inner, outer in zip(blocks[::2], blocks[1::2], strict=True):
            x = x + given(outer, jax.nn.relu(given(inner, x)))
        return given(last, x)


def squared_error(predicted: Array, actual: Array) -> Array:
    """The mean for each row of a flat batch."""
    return jnp.square(predicted - actual).reshape(len(actual), -1).mean(1)
