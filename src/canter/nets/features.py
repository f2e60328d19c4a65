"""What models of an environment see: whitened observations, and fixed random features of them."""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action
from canter.core.errors import SettingError
from canter.core.images import Image
from canter.core.observations import Field, Observation
from canter.core.spec import Spec
from canter.nets.encoders import Encoder, as_floats
from canter.nets.layers import MLP, Dense
from canter.nets.towers import Architecture, Design
from canter.ops.statistics import Moments

CLIP = 5.0
FRAMES_MEASURED = 16  # of each batch; measuring them all would cost as much as encoding them


def fields_under(spec: Spec, keys: tuple[str, ...]) -> tuple[Field, ...]:
    """Those at or below some keys of an observation, or with no keys all but the action mask."""
    chosen = spec.obs.under(keys)
    return tuple(f for f in spec.obs.fields if (f.name in chosen if keys else f.kind != "mask"))


def image_of(spec: Spec, user: str) -> Image:
    """The one image in a task's observations."""
    if len(spec.images) != 1:
        raise SettingError(
            f"{user} needs observations with one image (a uint8 Box up to 255), not "
            f"{spec.obs.space}. Wrap the environment so that it gives one."
        )
    return next(iter(spec.images.values()))


def action_vector(spec: Spec, action: Action) -> Array:
    """One-hot codes of the choices, and then the continuous part."""
    sizes = spec.actions.sizes
    codes = [as_floats(Field("", "choice", (len(sizes),), sizes), action.discrete)] if sizes else []
    return jnp.concatenate([*codes, jnp.clip(action.continuous, -CLIP, CLIP)], axis=-1)


def action_size(spec: Spec) -> int:
    return sum(spec.actions.sizes) + spec.actions.dimensions


class Sight(NamedTuple):
    """Some fields of a task's observations, and how its images are to be encoded."""

    spec: Spec
    fields: tuple[Field, ...]
    design: Design

    @classmethod
    def of_images(cls, spec: Spec, encoder: Architecture) -> Self:
        return cls(spec, fields_under(spec, tuple(spec.images)), Design(encoder))

    def encoder(self, key: Array) -> Encoder:
        return Encoder.of(self.spec, self.fields, self.design, None, key)

    @property
    def images(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields if field.name in self.spec.images)

    def frames(self, obs: Observation) -> dict[str, Array]:
        """A flat batch's images as floats, with channels last."""
        chosen = (field for field in self.fields if field.name in self.images)
        return {
            f.name: self.spec.images[f.name].channels_last(as_floats(f, obs[f.name]))
            for f in chosen
        }

    def numbers(self, obs: Observation) -> Array:
        """All else of a flat batch, side by side."""
        rows = len(obs[self.fields[0].name])
        rest = [as_floats(f, obs[f.name]) for f in self.fields if f.name not in self.images]
        return jnp.concatenate([jnp.zeros((rows, 0)), *(x.reshape(rows, -1) for x in rest)], -1)

    @property
    def number_count(self) -> int:
        return jax.eval_shape(self.numbers, self.spec.obs.zeros(1)).shape[1]


class Whitening(eqx.Module):
    """Numbers get zero mean and unit deviation. An image has a mean for each pixel and one
    deviation (Burda et al. 2018), and lies around a half, as encoders expect.
    """

    fields: tuple[Field, ...] = eqx.field(static=True)
    moments: dict[str, Moments]

    @classmethod
    def of(cls, fields: tuple[Field, ...]) -> Self:
        measured = (field for field in fields if field.kind in ("number", "image"))
        return cls(fields, {field.name: Moments.empty(field.shape) for field in measured})

    def add(self, obs: Observation) -> Whitening:
        """After a flat batch."""
        moments = dict(self.moments)
        for field in (field for field in self.fields if field.name in moments):
            x = obs[field.name]
            x = x[:: max(len(x) // FRAMES_MEASURED - 1, 1) | 1] if field.kind == "image" else x
            moments[field.name] = moments[field.name].add(as_floats(field, x))
        return Whitening(self.fields, moments)

    def __call__(self, obs: Observation) -> Observation:
        seen = {field.name: obs[field.name] for field in self.fields}
        for field in (field for field in self.fields if field.name in self.moments):
            _, mean, variance = self.moments[field.name]
            centre, variance = (0.5, variance.mean()) if field.kind == "image" else (0, variance)
            white = (as_floats(field, obs[field.name]) - mean) * jax.lax.rsqrt(variance + 1e-8)
            seen[field.name] = centre + jnp.clip(white, -CLIP, CLIP)
        return seen


class RandomFeatures(eqx.Module):
    """Sines of random projections (Rahimi and Recht 2007), at frequencies over several octaves.

    Those of a random ReLU network are so smooth in a few numbers that what is learned in one place
    holds everywhere, and nothing seems new.
    """

    encoder: Encoder
    waves: Dense

    def __init__(self, sight: Sight, size: int, sharpness: float, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.encoder = encoder = sight.encoder(keys[0])
        inputs = sum(
            encoder.towers[f.name].size if f.name in encoder.towers else math.prod(f.shape)
            for f in sight.fields
        )
        frequency = sharpness * np.geomspace(0.25, 1, size, dtype=np.float32) / math.sqrt(inputs)
        weight = jax.random.normal(keys[1], (encoder.size, size)) * frequency
        self.waves = Dense(weight, jax.random.uniform(keys[2], (size,), maxval=2 * math.pi))

    def __call__(self, obs: Observation) -> Array:
        return math.sqrt(2) * jnp.sin(self.waves(self.encoder(obs)))


class Embedding(eqx.Module):
    """An encoder that learns, and dense layers."""

    encoder: Encoder
    head: MLP

    def __init__(self, sight: Sight, sizes: tuple[int, ...], key: Array) -> None:
        keys = jax.random.split(key)
        self.encoder = sight.encoder(keys[0])
        self.head = MLP([self.encoder.size, *sizes], "relu", 1.0, keys[1])

    def __call__(self, obs: Observation) -> Array:
        return self.head(self.encoder(obs))
