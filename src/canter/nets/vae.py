"""A variational autoencoder of observations (Kingma and Welling 2014)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.core.observations import Observation
from canter.nets.features import Embedding, Sight
from canter.nets.layers import MLP
from canter.nets.pictures import Decoder
from canter.ops.latents import Latent


class Autoencoder(eqx.Module):
    """Observations are flat batches."""

    embedding: Embedding
    pictures: dict[str, Decoder]
    numbers: MLP
    sight: Sight = eqx.field(static=True)

    def __init__(self, sight: Sight, width: int, size: int, key: Array) -> None:
        keys = jax.random.split(key, 2 + len(sight.images))
        self.sight, self.embedding = sight, Embedding(sight, (width, 2 * size), keys[0])
        self.numbers = MLP([size, width, sight.number_count], "relu", 1.0, keys[1])
        self.pictures = {
            name: Decoder(size, sight.spec.images[name].size, key)
            for name, key in zip(sight.images, keys[2:], strict=True)
        }

    def encode(self, obs: Observation) -> Latent:
        return Latent.of(self.embedding(obs))

    def frames(self, code: Array) -> dict[str, Array]:
        return {name: 0.5 + decoder(code) for name, decoder in self.pictures.items()}

    def losses(self, obs: Observation, key: Array) -> tuple[Array, Array]:
        """For each row, the sum of squared errors, and the KL divergence from the prior."""
        latent = self.encode(obs)
        code, frames = latent.sample(key), self.sight.frames(obs)
        error = jnp.square(self.numbers(code) - self.sight.numbers(obs)).sum(1)
        for name, made in self.frames(code).items():
            error += jnp.square(made - frames[name]).sum((1, 2, 3))
        return error, latent.divergence()
