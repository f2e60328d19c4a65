"""Image encoders. Frames are bytes, or floats in [0, 1], shaped [batch, row, column, channel]."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import relu

from canter.core.device import tracing_for_cpu
from canter.core.errors import SettingError
from canter.core.hashing import bits_of, fraction
from canter.core.images import Image
from canter.core.noise import Dice
from canter.nets.layers import Dense, dense_layers
from canter.nets.spatial import BatchNorm, as_unit, convolve, fold, max_pool, windows

Architecture = Literal[
    "patch", "patch_pooled", "nature", "impala", "impala_large", "impala_pooled", "flat"
]
Precision = Literal["auto", "float32", "bfloat16"]


def nature(net: Pass, x: Array) -> Array:
    """Mnih et al. 2015."""
    x = relu(net.conv(x, 32, 8, stride=4))
    x = relu(net.conv(x, 64, 4, stride=2))
    return relu(net.dense(relu(net.conv(x, 64, 3)), 512))


def impala(net: Pass, x: Array, widths: tuple[int, ...], pooled: bool = False) -> Array:
    """Espeholt et al. 2018, with the widths of Cobbe et al. 2019."""
    for width in widths:
        x = max_pool(net.conv(x, width, 3, margin=1, gain=1))
        x = residual(net, residual(net, x))
    return relu(net.dense(relu(x).mean((1, 2)) if pooled else relu(x), 256))


def residual(net: Pass, x: Array) -> Array:
    inner = relu(net.conv(relu(x), x.shape[-1], 3, margin=1, gain=1))
    return x + net.conv(inner, x.shape[-1], 3, margin=1, gain=1)


def patch(net: Pass, x: Array) -> Array:
    """Patches that do not overlap, so that each layer is one matrix product."""
    x = relu(net.conv(x, 32, 4, stride=4, shift=-0.5))
    x = relu(net.conv(x, 64, 2, stride=2))
    x = relu(net.conv(x, 64, 2, stride=2))
    return relu(net.dense(x, 128))


def patch_pooled(net: Pass, x: Array) -> Array:
    """Patches, then stages wide enough to fill a GPU's tensor cores, and their mean."""
    x = residual(net, net.conv(x, 64, 4, stride=4, shift=-0.5))
    x = max_pool(net.conv(relu(x), 64, 3, margin=1))
    x = residual(net, residual(net, x))
    return relu(net.dense(relu(x).mean((1, 2)), 256))


ARCHITECTURES: dict[str, Callable[[Pass, Array], Array]] = {
    "patch": patch,
    "patch_pooled": patch_pooled,
    "nature": nature,
    "impala": partial(impala, widths=(16, 32, 32)),
    "impala_large": partial(impala, widths=(32, 64, 64, 64, 64)),
    "impala_pooled": partial(impala, widths=(16, 32, 32), pooled=True),
}


@dataclass(frozen=True)
class Design:
    architecture: Architecture
    dropout: float = 0.0
    batch_norm: bool = False
    precision: Precision = "auto"


class Tower(eqx.Module):
    """A convolution's weights are one matrix too, with a row for each number in its window."""

    layers: list[Dense]
    norms: list[BatchNorm]  # one for each convolution, or none
    design: Design = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, design: Design, image: Image, key: Array) -> None:
        survey = Pass(None, None)
        frames = jax.ShapeDtypeStruct((1, *image.size), jnp.float32)
        features = jax.eval_shape(partial(ARCHITECTURES[design.architecture], survey), frames)
        if not all(rows for rows, _ in survey.shapes):
            raise SettingError(
                f"Images of shape {image.shape} are too small for the {design.architecture} "
                "encoder. Use encoder=patch."
            )
        self.layers = dense_layers(survey.shapes, survey.gains, key)
        self.norms = [BatchNorm(width) for _, width in survey.shapes[:-1] if design.batch_norm]
        self.design, self.size = design, features.shape[-1]

    def __call__(self, frames: Array, dice: Dice | None) -> Array:
        dtype = self.design.precision
        if dtype == "auto":
            dtype = "float32" if tracing_for_cpu() else "bfloat16"
        run = ARCHITECTURES[self.design.architecture]
        return run(Pass(self, dice, dtype), frames).astype(jnp.float32)


@dataclass
class Pass:
    """Hands an architecture its layers in turn. With no tower, it finds what they must be."""

    tower: Tower | None
    dice: Dice | None
    dtype: str = "float32"
    shapes: list[tuple[int, int]] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)

    def conv(
        self,
        x: Array,
        width: int,
        size: int,
        stride: int = 1,
        margin: int = 0,
        gain: float = math.sqrt(2),
        shift: float = 0.0,
    ) -> Array:
        """A convolution whose stride divides its size, of the input plus `shift`."""
        index = len(self.shapes)
        weight, bias = self._next(size * size * x.shape[-1], width, gain)
        x = (as_unit(fold(x, stride, whole=size == stride)) + shift).astype(self.dtype)
        inputs = partial(windows, x, size // stride, margin)
        x = convolve(x, weight, size // stride, margin)
        if self.tower is None:
            return x
        x = self.tower.layers[index].shown(inputs, x)
        x = (self.tower.norms[index](x) if self.tower.norms else x) + bias
        if (rate := self.tower.design.dropout) and self.dice and self.dice.training:
            chance = fraction(bits_of(self.dice.salted(index).step, *x.shape[1:]))
            x = jnp.where(chance < rate, 0, x / (1 - rate))
        return x

    def dense(self, x: Array, width: int) -> Array:
        inputs = math.prod(x.shape[1:])
        weight, bias = self._next(inputs, width, math.sqrt(2))
        x = x.reshape(len(x), inputs)
        outputs = x @ weight + bias
        return (
            self.tower.layers[len(self.shapes) - 1].shown(lambda: x, outputs)
            if self.tower
            else outputs
        )

    def _next(self, inputs: int, width: int, gain: float) -> tuple[Array, Array]:
        self.shapes.append((inputs, width))
        self.gains.append(gain)
        if self.tower is None:
            return jnp.zeros((inputs, width)), jnp.zeros(width)
        layer = self.tower.layers[len(self.shapes) - 1]
        return layer.weight.astype(self.dtype), layer.bias.astype(self.dtype)
