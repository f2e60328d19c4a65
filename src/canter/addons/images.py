"""What add-ons on images share: each stands in front of every encoder in a method's networks."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.agent import Addon, Model
from canter.core.errors import SettingError
from canter.core.noise import Dice
from canter.core.spec import Spec
from canter.nets.encoders import Encode, Encoder, Frames


class ImageAddon(Addon):
    """Override `change`. By default it acts in training alone, and spares a game's gauges.

    It runs inside the networks, on one minibatch at a time, so no changed frame is ever stored.
    """

    takes_noise: ClassVar[bool] = True
    spares_overlay: ClassVar[bool] = True

    def change(self, frames: Array, dice: Any) -> Array:
        """New frames. They are floats from 0 to 1, [batch, row, column, frame, colour]."""
        raise NotImplementedError

    def acts(self, dice: Dice | None) -> bool:
        return dice is not None and dice.training

    def wrap(self, model: Model, spec: Spec) -> Model:
        def is_encoder(part: Any) -> bool:
            return isinstance(part, Encoder)

        parts, structure = jax.tree.flatten(model, is_leaf=is_encoder)
        if not spec.images or not any(map(is_encoder, parts)):
            raise SettingError(
                f"{type(self).__name__} needs images (a uint8 Box up to 255), and networks from "
                f"NeuralAgent.build. The observation space is {spec.obs.space}. Leave it out."
            )
        for image in spec.images.values():
            image.require_layout()
        return jax.tree.unflatten(
            structure,
            [
                replace(part, lenses=(*part.lenses, self)) if is_encoder(part) else part
                for part in parts
            ],
        )

    def __call__(self, encode: Encode, frames: Frames, spec: Spec, dice: Dice | None) -> Array:
        if not self.acts(dice):
            return encode(frames)
        changed = {}
        for name, x in frames.items():
            rows, columns = np.indices(x.shape[1:3])[..., None]
            spared = (rows < spec.overlay[0]) & (columns < spec.overlay[1]) & self.spares_overlay
            scene = self.conceal(x, spared).reshape(*x.shape[:3], -1, spec.images[name].colours)
            scene = self.change(scene, dice).reshape(x.shape)
            changed[name] = jnp.where(spared, x, scene) if spared.any() else scene
        return encode(changed)

    def conceal(self, frames: Array, overlay: np.ndarray) -> Array:
        """What `change` is given where the gauges are."""
        return frames


def for_each(values: Array) -> Array:
    """[batch, ...] with axes added after the first, to broadcast against frames."""
    return jnp.expand_dims(values, range(1, 6 - values.ndim))
