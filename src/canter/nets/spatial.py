"""Convolution, pooling and batch norm, on [batch, row, column, channel]."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from canter.core.device import tracing_for_cpu
from canter.ops.gradient import Tracked

EPSILON = 1e-3
# On the CPU, the gradient of a small matrix over very many rows is several times faster as a sum
# over blocks of rows, each of which stays in the cache.
BLOCK = 2048


def as_unit(pixels: Array) -> Array:
    """Bytes divided by 255. Floats have been divided already."""
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def fold(x: Array, side: int, whole: bool) -> Array:
    """Each block of side x side pixels as one, with more channels. An odd edge is cut or padded.

    A strided convolution is then one of stride 1, whose gradients multiply no zeros, with
    channels enough to fill a vector unit.
    """
    if whole:
        x = jnp.pad(x, [(0, 0), *((0, -length % side) for length in x.shape[1:3]), (0, 0)])
    batch, rows, columns, channels = len(x), x.shape[1] // side, x.shape[2] // side, x.shape[3]
    x = x[:, : rows * side, : columns * side]
    x = x.reshape(batch, rows, side, columns, side * channels).swapaxes(2, 3)
    # Moving bytes, and only then making floats of them, takes half the time of both at once.
    x = lax.optimization_barrier(x) if x.dtype == np.uint8 else x
    return x.reshape(batch, rows, columns, side * side * channels)


def convolve(x: Array, weight: Array, size: int, margin: int) -> Array:
    """A convolution of stride 1, with `margin` zeros around the input."""
    width = weight.shape[-1]
    if min(x.shape[1:3]) < size:  # the CPU's fast kernels take no picture smaller than a window
        x, size = windows(x, size, margin), 1
    if size == 1:
        rows = math.prod(x.shape[:-1])
        blocks = math.gcd(rows, max(rows // BLOCK, 1)) if tracing_for_cpu() else 1
        copies = lax.optimization_barrier(jnp.broadcast_to(weight, (blocks, *weight.shape)))
        return (x.reshape(blocks, -1, len(weight)) @ copies).reshape(*x.shape[:-1], width)
    kernel, axes = weight.reshape(size, size, -1, width), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), [(margin, margin)] * 2, None, None, axes)


def windows(x: Array, size: int, margin: int) -> Array:
    """What `convolve` multiplies by its matrix at each place."""
    x = jnp.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    rows, columns = x.shape[1] - size + 1, x.shape[2] - size + 1
    return jnp.concatenate(
        [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(size, size)], -1
    )


def max_pool(x: Array) -> Array:
    """The largest of each 3x3 window, at stride 2."""
    if not tracing_for_cpu():
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), _edges(x))
    x = jnp.pad(x, [(0, 0), *((0, side % 2) for side in x.shape[1:3]), (0, 0)], "edge")
    batch, rows, columns, channels = x.shape
    x = _pool_pairs(x.reshape(batch, rows // 2, 2, columns * channels))
    x = _pool_pairs(x.reshape(batch * rows // 2, columns // 2, 2, channels))
    return x.reshape(batch, rows // 2, columns // 2, channels)


def _edges(x: Array) -> list[tuple[int, int]]:
    return [(0, 0), *((0, 1 + side % 2) for side in x.shape[1:3]), (0, 0)]


def _pool_pairs(x: Array) -> Array:
    """[batch, pair, 2, n] to the largest of each pair and the first of the next.

    On the CPU, the gradient of `reduce_window` takes longer than the convolutions around it.
    """
    first, second = x[:, :, 0], x[:, :, 1]
    third = jnp.pad(first[:, 1:], [(0, 0), (0, 1), (0, 0)], constant_values=-jnp.inf)
    larger = jnp.where(first >= second, first, second)
    return jnp.where(larger >= third, larger, third)


class BatchNorm(eqx.Module):
    """Batch renormalisation (Ioffe 2017), with no shift of its own.

    Outputs always use the running statistics, so acting, learning and evaluation compute one
    function, and no sample depends on its neighbours. Gradients are those of batch norm.
    """

    scale: Array
    moments: Tracked  # [2, channel]: the mean and the variance

    def __init__(self, channels: int) -> None:
        self.scale = jnp.ones(channels)
        self.moments = Tracked(jnp.stack([jnp.zeros(channels), jnp.ones(channels)]))

    def __call__(self, x: Array) -> Array:
        flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        return (_normalize(flat, self.moments.value) * self.scale).astype(x.dtype).reshape(x.shape)


@jax.custom_vjp
def _normalize(x: Array, moments: Array) -> Array:
    return (x - moments[0]) * lax.rsqrt(moments[1] + EPSILON)


def _normalize_backward(inputs: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, running = inputs
    found = jnp.stack([x.mean(0), x.var(0)])
    standard = _normalize(x, found)
    slope = slope - slope.mean(0) - standard * (slope * standard).mean(0)
    return slope * lax.rsqrt(running[1] + EPSILON), running - found


_normalize.defvjp(lambda *inputs: (_normalize(*inputs), inputs), _normalize_backward)
