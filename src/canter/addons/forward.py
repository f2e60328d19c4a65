"""The error of a forward model (Pathak et al. 2017; Burda et al. 2018)."""

from typing import Annotated, Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient

from canter.addons.bonus import Bonus, Steps
from canter.core.settings import FIXED, Natural
from canter.nets.dynamics import Dynamics, squared_error
from canter.nets.features import Embedding, Sight, action_size
from canter.nets.layers import MLP
from canter.nets.pictures import UNet
from canter.nets.vae import Autoencoder

NOISE = 0.1  # the deviation that an autoencoder allows each whitened number


class Forward(Bonus):
    """Pays for the error in predicting features of the next observation. Noise holds it fast."""

    features: Annotated[Literal["random", "inverse", "vae", "raw"], FIXED] = "random"
    blocks: Annotated[Natural, FIXED] = 0

    def model(self, sight: Sight, key: Array) -> Any:
        keys, actions = jax.random.split(key), action_size(sight.spec)
        size = sight.number_count if self.features == "raw" else self.size
        dynamics = Dynamics(size, actions, self.width, self.blocks, size, keys[0])
        return dynamics, FEATURES[self.features](sight, self.width, self.size, keys[1])

    def surprise(self, model: Any, kept: Any, steps: Steps, key: Array) -> Array:
        dynamics, features = model
        now, after = stop_gradient(features.codes(steps))
        return features.error(steps, dynamics(now, steps.action_vector), after)

    def loss(self, model: Any, kept: Any, steps: Steps, key: Array) -> Array:
        return super().loss(model, kept, steps, key) + model[1].loss(steps, key)


class Features(eqx.Module):
    """The fixed random ones."""

    def __init__(self, sight: Sight, width: int, size: int, key: Array) -> None:
        pass

    def codes(self, steps: Steps) -> tuple[Array, Array]:
        return steps.code, steps.next_code

    def error(self, steps: Steps, predicted: Array, actual: Array) -> Array:
        return squared_error(predicted, actual)

    def loss(self, steps: Steps, key: Array) -> Array:
        return jnp.zeros(())


class Inverse(Features):
    """Learned so that two in a row tell the action between them, which leaves out noise."""

    embedding: Embedding
    guess: MLP
    sizes: tuple[int, ...] = eqx.field(static=True)  # of the discrete choices

    def __init__(self, sight: Sight, width: int, size: int, key: Array) -> None:
        keys, self.sizes = jax.random.split(key), sight.spec.actions.sizes
        self.embedding = Embedding(sight, (width, size), keys[0])
        self.guess = MLP([2 * size, width, action_size(sight.spec)], "relu", 0.1, keys[1])

    def codes(self, steps: Steps) -> tuple[Array, Array]:
        now, after = (jax.nn.standardize(self.embedding(x)) for x in (steps.obs, steps.next_obs))
        return now, after

    def loss(self, steps: Steps, key: Array) -> Array:
        guessed = self.guess(jnp.concatenate(self.codes(steps), axis=-1))
        ends = np.cumsum(self.sizes, dtype=int)
        *logits, numbers = jnp.split(guessed, ends, axis=-1)
        *taken, actual = jnp.split(steps.action_vector, ends, axis=-1)
        missed = sum(map(optax.softmax_cross_entropy, logits, taken, strict=True))
        return jnp.mean(missed + jnp.square(numbers - actual).sum(-1))


class Variational(Features):
    """The means of an autoencoder."""

    vae: Autoencoder

    def __init__(self, sight: Sight, width: int, size: int, key: Array) -> None:
        self.vae = Autoencoder(sight, width, size, key)

    def codes(self, steps: Steps) -> tuple[Array, Array]:
        return self.vae.encode(steps.obs).mean, self.vae.encode(steps.next_obs).mean

    def loss(self, steps: Steps, key: Array) -> Array:
        error, divergence = self.vae.losses(steps.obs, key)
        return jnp.mean(error / (2 * NOISE**2) + divergence)


class Raw(Features):
    """The observation itself. Each image has a U-Net."""

    networks: dict[str, UNet]
    sight: Sight = eqx.field(static=True)

    def __init__(self, sight: Sight, width: int, size: int, key: Array) -> None:
        self.sight, self.networks = sight, {}
        for place, name in enumerate(sight.images):
            shape, own = sight.spec.images[name].size, jax.random.fold_in(key, place)
            self.networks[name] = UNet(shape, action_size(sight.spec), shape[2], own)

    def codes(self, steps: Steps) -> tuple[Array, Array]:
        return self.sight.numbers(steps.obs), self.sight.numbers(steps.next_obs)

    def error(self, steps: Steps, predicted: Array, actual: Array) -> Array:
        errors = [squared_error(predicted, actual)] if actual.size else []
        now, after = self.sight.frames(steps.obs), self.sight.frames(steps.next_obs)
        for name, network in self.networks.items():
            change, _ = network(now[name] - 0.5, steps.action_vector)
            errors.append(squared_error(now[name] + change, after[name]))
        return jnp.mean(jnp.array(errors), 0)


FEATURES = {"random": Features, "inverse": Inverse, "vae": Variational, "raw": Raw}
