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
        rows, columns = size = frames.shape[1:3]
        cycles = np.rint(np.fft.fftfreq(rows) * rows)[:, None], np.arange(columns // 2 + 1)
        kept = (np.hypot(*cycles) <= self.radius) == (self._band(dice) == "low")
        spectrum = jnp.fft.rfft2(frames, axes=(1, 2)) * kept[..., None, None]
        return jnp.fft.irfft2(spectrum, size, axes=(1, 2))

    def _band(self, dice: Dice | None) -> str:
        return self.train if self.test == "same" or (dice and dice.training) else self.test
