"""A variational autoencoder of frames (Kingma and Welling 2014; Ha and Schmidhuber 2018)."""

import math
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from canter.agents.worlds import World, WorldAgent
from canter.core.settings import FIXED, Count, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.dynamics import squared_error
from canter.nets.features import Sight
from canter.nets.vae import Autoencoder


class Rebuilder(World):
    vae: Autoencoder

    def imagined(self, steps: Trajectory) -> tuple[Array, Array]:
        (made,) = self.vae.frames(self.vae.encode(steps.obs).mean).values()
        return self.frames(steps.obs), jnp.clip(made, 0, 1)

    def errors(self, steps: Trajectory) -> dict[str, Array]:
        real, made = self.imagined(steps)
        flat = real.mean((1, 2), keepdims=True)
        return {
            "frame_error": squared_error(made, real),
            "one_colour_error": squared_error(flat, real),
        }


class VAE(WorldAgent):
    """Packs a frame into a few numbers, and unpacks them."""

    latent: Annotated[Count, FIXED] = 32
    width: Annotated[Count, FIXED] = 256  # of the layer between the encoder and the latent
    kl_weight: Weight = 1.0  # against the sum of squared errors, with pixels from 0 to 1

    def model(self, spec: Spec, key: Array) -> Rebuilder:
        sight = Sight.of_images(spec, self.encoder)
        return Rebuilder(sight, Autoencoder(sight, self.width, self.latent, key))

    def loss(self, model: Rebuilder, steps: Trajectory, key: Array) -> tuple[Array, Metrics]:
        error, kl = model.vae.losses(steps.obs, key)
        metrics = {"frame_error": error / math.prod(model.sight.fields[0].shape), "kl": kl}
        return jnp.mean(error + self.kl_weight * kl), metrics
