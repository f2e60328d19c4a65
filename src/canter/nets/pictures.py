"""Networks that give images. Frames are floats, shaped [batch, row, column, channel].

They change size by cutting into patches and laying patches out, which are matrix products.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import relu
from jax.scipy.ndimage import map_coordinates

from canter.nets.layers import Dense, dense_layers
from canter.nets.spatial import convolve, fold

PATCHES = 4, 2, 2  # the side that each level divides by
WIDTHS = 32, 64, 64
GAIN = math.sqrt(2)


def unfold(x: Array, side: int) -> Array:
    """The inverse of `fold`."""
    batch, rows, columns, channels = x.shape
    x = x.reshape(batch, rows, columns, side, channels // side).swapaxes(2, 3)
    return x.reshape(batch, rows * side, columns * side, channels // side**2)


def _applied(layer: Dense, x: Array, size: int = 1) -> Array:
    return convolve(x, layer.weight, size, size // 2) + layer.bias


def _rising(channels: int, last_gain: float) -> tuple[list[tuple[int, int]], list[float]]:
    """The shapes and gains of the layers from the coarsest level up to a picture."""
    levels = zip(WIDTHS, (channels, *WIDTHS), PATCHES, strict=False)
    shapes = [(width, side * side * finer) for width, finer, side in levels]
    return shapes[::-1], [GAIN] * (len(shapes) - 1) + [last_gain]


class Decoder(eqx.Module):
    """From a vector to a picture: the `patch` encoder, backwards."""

    layers: list[Dense]
    size: tuple[int, int, int] = eqx.field(static=True)

    def __init__(self, inputs: int, size: tuple[int, int, int], key: Array) -> None:
        self.size, (shapes, gains) = size, _rising(size[2], 0.5)
        first = inputs, math.prod(self._grid) * WIDTHS[-1]
        gain = GAIN * math.sqrt(max(first) / inputs)
        self.layers = dense_layers([first, *shapes], [gain, *gains], key)

    @property
    def _grid(self) -> list[int]:
        return [-(-side // math.prod(PATCHES)) for side in self.size[:2]]

    def __call__(self, x: Array) -> Array:
        x = self.layers[0](x).reshape(len(x), *self._grid, -1)
        for layer, side in zip(self.layers[1:], PATCHES[::-1], strict=True):
            x = unfold(_applied(layer, relu(x)), side)
        return x[:, : self.size[0], : self.size[1]]


class UNet(eqx.Module):
    """From a picture and a vector, such as an action, to a picture and a vector of `WIDTHS[-1]`.

    That vector sums up the whole picture. It gates and shifts every level on the way up.
    """

    down: list[Dense]
    across: list[Dense]
    up: list[Dense]
    summary: Dense
    gates: list[Dense]

    def __init__(self, size: tuple[int, int, int], given: int, outputs: int, key: Array) -> None:
        keys, top = jax.random.split(key, 5), WIDTHS[-1]
        levels = zip(PATCHES, (size[2], *WIDTHS), WIDTHS, strict=False)
        shapes = [(side * side * finer, width) for side, finer, width in levels]
        self.down = dense_layers(shapes, [GAIN] * len(shapes), keys[0])
        self.across = dense_layers([(9 * n, n) for n in WIDTHS[1:]], [1.0] * 2, keys[1])
        self.up = dense_layers(*_rising(outputs, 0.01), keys[2])
        places = math.prod(-(-side // math.prod(PATCHES)) for side in size[:2])
        (self.summary,) = dense_layers([(places * top + given, top)], [GAIN], keys[3])
        self.gates = dense_layers([(top + given, 2 * n) for n in WIDTHS], [1.0] * 3, keys[4])

    def __call__(self, frames: Array, given: Array) -> tuple[Array, Array]:
        levels = [frames]
        for layer, side in zip(self.down, PATCHES, strict=True):
            levels.append(relu(_applied(layer, fold(levels[-1], side, whole=True))))
        summary = relu(
            self.summary(jnp.concatenate([levels[-1].reshape(len(frames), -1), given], 1))
        )
        context, x = jnp.concatenate([summary, given], 1), jnp.zeros(())
        for depth in reversed(range(len(PATCHES))):
            gate, shift = jnp.split(self.gates[depth](context)[:, None, None], 2, axis=-1)
            x = relu((x + levels[depth + 1]) * 2 * jax.nn.sigmoid(gate) + shift)
            if depth:
                x = relu(x + _applied(self.across[depth - 1], x, 3))
            rows, columns = levels[depth].shape[1:3]
            x = unfold(_applied(self.up[-1 - depth], x), PATCHES[depth])[:, :rows, :columns]
        return x, summary


def warp(frames: Array, flow: Array) -> Array:
    """Each pixel from where its flow points, in rows and columns, by bilinear interpolation."""

    def plane(pixels: Array, places: Array) -> Array:
        return map_coordinates(pixels, list(places), order=1, mode="nearest")

    places = jnp.indices(frames.shape[1:3]) + jnp.moveaxis(flow, -1, 1)
    return jax.vmap(jax.vmap(plane, (2, None), 2))(frames, places)
