"""Low-pass and high-pass filters on images."""

from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.addons.images import ImageAddon
from canter.core.noise import Dice
from canter.core.settings import Weight


class Spectrum(ImageAddon):
    """Keeps the low or the high spatial frequencies, chosen apart for training and for test."""

    spares_overlay: ClassVar[bool] = False

    train: Literal["low", "high", "all"] = "low"
    test: Literal["low", "high", "all", "same"] = "same"
    radius: Weight = 4.0  # in cycles a frame; what lies on it counts as low

    def acts(self, dice: Dice | None) -> bool:
        return self._band(dice) != "all"

    def change(self, frames: Array, dice: Dice | None) -> Array:
        rows, columns = (np.rint(np.fft.fftfreq(side) * side) for side in frames.shape[1:3])
        kept = (np.hypot(rows[:, None], columns) <= self.radius) == (self._band(dice) == "low")
        planes = frames.transpose(0, 3, 4, 1, 2)
        return _hartley(_hartley(planes) * kept).transpose(0, 3, 4, 1, 2)

    def _band(self, dice: Dice | None) -> str:
        return self.train if self.test == "same" or (dice and dice.training) else self.test


def _hartley(planes: Array) -> Array:
    """A Fourier transform in real numbers, which ONNX can hold. It is its own inverse."""
    for _ in range(2):
        side = planes.shape[-1]
        angles = 2 * np.pi * np.outer(np.arange(side), np.arange(side)) / side
        basis = ((np.cos(angles) + np.sin(angles)) / side**0.5).astype(np.float32)
        planes = jnp.matmul(planes, basis, precision="highest").swapaxes(-1, -2)
    return planes
