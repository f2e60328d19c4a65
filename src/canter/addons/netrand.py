"""Network randomisation (Lee et al. 2020)."""

import itertools
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from canter.addons.images import ImageAddon, for_each
from canter.core.hashing import bits_of, fraction
from canter.core.noise import Dice
from canter.core.parsing import Range
from canter.core.settings import Share, Weight
from canter.core.spec import Spec
from canter.nets.encoders import Encode, Frames
from canter.ops.gradient import with_loss


class NetRand(ImageAddon):
    """Shows frames through a random convolution, and pulls their features to the clean ones'.

    The paper draws one convolution for a whole round of training. Here each environment has its
    own, so every minibatch mixes them.
    """

    clean: Share = 0.1  # of rollouts that see no convolution
    matching: Weight = 0.002  # of the squared distance between features
    draws: Annotated[int, Range(0, 100)] = 10  # that a trained policy averages over; 0 for clean

    @property
    def views(self) -> int:
        return self.draws

    def acts(self, dice: Dice | None) -> bool:
        return dice is not None and (dice.training or self.draws > 0)

    def __call__(self, encode: Encode, frames: Frames, spec: Spec, dice: Dice | None) -> Array:
        features = super().__call__(encode, frames, spec, dice)
        if not (dice and dice.training and self.matching):
            return features
        distance = jnp.mean((features - jax.lax.stop_gradient(encode(frames))) ** 2)
        return with_loss(features, self.matching * distance)

    def conceal(self, frames: Array, overlay: np.ndarray) -> Array:
        return jnp.where(overlay, 0, frames)

    def change(self, frames: Array, dice: Dice) -> Array:
        _, rows, columns, _, colours = frames.shape
        kernel = ndtri(fraction(bits_of(dice.round, 3, 3, colours, colours)))
        kernel /= np.float32(3 * colours**0.5)  # Glorot's deviation
        if dice.training:
            unchanged = np.pad(np.eye(colours)[None, None], [(1, 1), (1, 1), (0, 0), (0, 0)])
            kernel = jnp.where(for_each(fraction(dice.round) < self.clean), unchanged, kernel)
        # Every sample has its own kernel, so this is a sum of shifted planes.
        planes = jnp.pad(frames.transpose(0, 4, 3, 1, 2), [(0, 0)] * 3 + [(1, 1)] * 2)
        kernel, planes = jax.lax.optimization_barrier((kernel, planes))
        mixed = sum(
            kernel[:, y, x, colour, :, None, None, None]
            * planes[:, colour, None, :, y : y + rows, x : x + columns]
            for y, x, colour in itertools.product(range(3), range(3), range(colours))
        )
        return jax.lax.optimization_barrier(mixed).transpose(0, 3, 4, 2, 1)
