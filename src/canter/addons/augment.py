"""Augmentations of images. All of a stack's frames change alike.

Changes of colour hold through an environment's rollout, as a theme would. The rest are drawn anew
at each step.
"""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.addons.images import ImageAddon, for_each
from canter.core.hashing import below, bits_of, fraction
from canter.core.noise import Dice
from canter.core.parsing import Range
from canter.core.settings import Count, Share

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Cutout(ImageAddon):
    """Paints rectangles of random colours over training frames (Cobbe et al. 2019)."""

    boxes: Annotated[Count, Range(1, 32)] = 5  # the most; a frame gets any number from 0 to this
    smallest: Share = 0.1  # side, as a share of the frame's
    largest: Share = 0.35

    def change(self, frames: Array, dice: Dice) -> Array:
        count = below(dice.step, self.boxes + 1)
        for box, draws in enumerate(fraction(bits_of(dice.step, self.boxes, 7)).swapaxes(0, 1)):
            start, colour = draws[:, :2], draws[:, 4 : 4 + frames.shape[-1]]
            end = start + self.smallest + (self.largest - self.smallest) * draws[:, 2:4]
            inside = []
            for axis, length in enumerate(frames.shape[1:3]):
                middles = (np.arange(length, dtype=np.float32) + 0.5) / length
                inside.append((start[:, axis, None] <= middles) & (middles < end[:, axis, None]))
            covered = (inside[0] & (box < count)[:, None])[:, :, None] & inside[1][:, None]
            frames = jnp.where(covered[..., None, None], for_each(colour), frames)
        return frames


class RandomShift(ImageAddon):
    """Moves training frames by a few pixels, repeating their edges (Kostrikov et al. 2020)."""

    pixels: Annotated[Count, Range(1, 64)] = 4

    def change(self, frames: Array, dice: Dice) -> Array:
        flat, (rows, columns) = frames.reshape(*frames.shape[:3], -1), frames.shape[1:3]
        margin, channels = (self.pixels, self.pixels), flat.shape[-1]
        padded = jnp.pad(flat, [(0, 0), margin, margin, (0, 0)], "edge")
        corners = below(bits_of(dice.step, 2), 2 * self.pixels + 1) * np.array([1, channels])

        def crop(frame: Array, corner: Array) -> Array:
            lines = frame.reshape(len(frame), -1)
            return jax.lax.dynamic_slice(lines, list(corner), (rows, columns * channels))

        return jax.vmap(crop)(padded, corners).reshape(frames.shape)


class ColorJitter(ImageAddon):
    """Changes the brightness, contrast, saturation and hue of training frames."""

    brightness: Share = 0.4  # each of these three is scaled by 1, give or take up to this
    contrast: Share = 0.4
    saturation: Share = 0.4
    hue: Annotated[float, Range(0, 0.5)] = 0.5  # the most, in turns of the colour wheel

    def change(self, frames: Array, dice: Dice) -> Array:
        reach = jnp.array([self.brightness, self.contrast, self.saturation, self.hue])
        draws = (2 * fraction(bits_of(dice.round, 4)) - 1) * reach
        brightness, contrast, saturation, hue = map(for_each, draws.T)
        grey = gray(frames)
        if frames.shape[-1] == 3:
            tint, turn = frames - frames.mean(-1, keepdims=True), 2 * np.pi * hue
            across = (jnp.roll(frames, 1, -1) - jnp.roll(frames, -1, -1)) / np.float32(3**0.5)
            frames += (jnp.cos(turn) - 1) * tint + jnp.sin(turn) * across  # about the grey axis
            frames += saturation * (frames - gray(frames))
        frames += contrast * (frames - grey.mean((1, 2, 3, 4), keepdims=True))
        return jnp.clip(frames * (1 + brightness), 0, 1)


class Invert(ImageAddon):
    """Shows some of the environments as negatives, in training."""

    chance: Share = 0.5

    def change(self, frames: Array, dice: Dice) -> Array:
        return jnp.where(for_each(fraction(dice.round) < self.chance), 1 - frames, frames)


class Grayscale(ImageAddon):
    """Takes the colour out of frames, in training and afterwards."""

    takes_noise: ClassVar[bool] = False

    def acts(self, dice: Dice | None) -> bool:
        return True

    def change(self, frames: Array, dice: Dice | None) -> Array:
        return jnp.broadcast_to(gray(frames), frames.shape)


def gray(frames: Array) -> Array:
    return (frames * LUMA).sum(-1, keepdims=True) if frames.shape[-1] == 3 else frames
