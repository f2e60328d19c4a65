"""From an observation to one vector of features."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SettingError
from canter.core.noise import Dice
from canter.core.observations import Field, Observation
from canter.core.spec import Spec
from canter.nets.spatial import as_unit
from canter.nets.towers import Design, Tower

NetworkMaker = Callable[..., Any]
Frames = dict[str, Array]
Encode = Callable[[Frames], Array]


def as_floats(field: Field, value: Array) -> Array:
    """One-hot codes for choices, [0, 1] for images, and all else as it is."""
    if field.sizes:
        flat = value.reshape(*value.shape[: value.ndim - len(field.shape)], -1)
        owner = np.repeat(np.arange(len(field.sizes)), field.sizes)
        option = np.concatenate([np.arange(size) for size in field.sizes])
        return (flat[..., owner] == option).astype(jnp.float32)
    return as_unit(value) if field.kind == "image" else value.astype(jnp.float32)


def float_shape(field: Field) -> tuple[int, ...]:
    return (sum(field.sizes),) if field.sizes else field.shape


class Lens(Protocol):
    """Stands between an encoder and its images, which are floats, [batch, row, column, channel]."""

    @property
    def takes_noise(self) -> bool: ...

    def __call__(self, encode: Encode, frames: Frames, spec: Spec, dice: Dice | None) -> Array:
        """The features, from `encode` on whatever the lens makes of the frames."""


class Encoder(eqx.Module):
    """Joins the fields side by side, each image through its own tower.

    Or gives them all to the user's own network: `make(shape, key)` returns a module from one
    observation to its features. With several fields, the shape and the observation are dicts.
    """

    spec: Spec = eqx.field(static=True)
    fields: tuple[Field, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)
    towers: dict[str, Tower]
    weights: Any = None
    rest: Any = eqx.field(static=True, default=None)  # what is not an array in the user's module
    lenses: tuple[Lens, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(
        cls,
        spec: Spec,
        fields: tuple[Field, ...],
        design: Design,
        make: NetworkMaker | None,
        key: Array,
    ) -> Self:
        shapes = {field.name: float_shape(field) for field in fields}
        if make is None:
            towers = {
                name: Tower(design, spec.images[name], jax.random.fold_in(key, index))
                for index, name in enumerate(shapes)
                if name in spec.images and design.architecture != "flat"
            }
            size = sum(towers[n].size if n in towers else math.prod(shapes[n]) for n in shapes)
            return cls(spec, fields, size, towers)
        network = make(_for_user(shapes), key)
        if not (isinstance(network, eqx.Module) and callable(network)):
            raise SettingError(
                f"network(shape, key) returned {type(network).__name__}, whose weights canter "
                "cannot train. Return an equinox.Module."
            )
        weights, rest = eqx.partition(network, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        example = _for_user({name: jnp.zeros(shape) for name, shape in shapes.items()})
        size = jax.eval_shape(lambda obs: network(obs), example).size
        return cls(spec, fields, size, {}, weights, (structure, tuple(leaves)))

    @property
    def takes_noise(self) -> bool:
        dropout = any(tower.design.dropout for tower in self.towers.values())
        return dropout or any(lens.takes_noise for lens in self.lenses)

    def __call__(self, obs: Observation) -> Array:
        head = self.fields[0]
        lead = obs[head.name].shape[: obs[head.name].ndim - len(head.shape)]
        raw = {f.name: obs[f.name].reshape(math.prod(lead), *f.shape) for f in self.fields}
        batch = {field.name: as_floats(field, raw[field.name]) for field in self.fields}
        dice, images = Dice.of(obs), self.spec.images
        frames = {
            name: images[name].channels_last(x if self.lenses else raw[name])
            for name, x in batch.items()
            if name in self.towers or (name in images and self.lenses)
        }
        encode: Encode = partial(self._encode, batch, dice)
        for place, lens in reversed(list(enumerate(self.lenses if frames else ()))):
            encode = partial(lens, encode, spec=self.spec, dice=dice and dice.salted(place))
        return encode(frames).reshape(*lead, self.size)

    def _encode(self, batch: Observation, dice: Dice | None, frames: Frames) -> Array:
        batch = batch | {
            name: self.towers[name](x, dice and dice.salted(-1 - place))
            if name in self.towers
            else self.spec.images[name].in_own_layout(x)
            for place, (name, x) in enumerate(frames.items())
        }
        if self.rest is None:
            return jnp.concatenate([x.reshape(len(x), -1) for x in batch.values()], axis=-1)
        network = eqx.combine(self.weights, jax.tree.unflatten(*self.rest))
        features = jax.vmap(lambda one: network(one))(_for_user(batch))
        return features.reshape(-1, self.size).astype(jnp.float32)


def _for_user(by_name: dict[str, Any]) -> Any:
    return by_name["obs"] if list(by_name) == ["obs"] else by_name
