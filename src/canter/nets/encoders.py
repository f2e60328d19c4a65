"""From an observation to one vector of features."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SettingError
from canter.core.observations import Field, Observation

NetworkMaker = Callable[..., Any]


def as_floats(field: Field, value: Array) -> Array:
    """One-hot codes for choices, [0, 1] for images, and all else as it is."""
    if field.sizes:
        flat = value.reshape(*value.shape[: value.ndim - len(field.shape)], -1)
        owner = np.repeat(np.arange(len(field.sizes)), field.sizes)
        option = np.concatenate([np.arange(size) for size in field.sizes])
        return (flat[..., owner] == option).astype(jnp.float32)
    return value / np.float32(255) if field.kind == "image" else value.astype(jnp.float32)


def float_shape(field: Field) -> tuple[int, ...]:
    return (sum(field.sizes),) if field.sizes else field.shape


class Encoder(eqx.Module):
    """Joins the fields side by side, or gives them to the user's own network.

    `make(shape, key)` returns a module from one observation to its features. With several fields,
    the shape and the observation are dicts.
    """

    fields: tuple[Field, ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)
    weights: Any
    rest: Any = eqx.field(static=True)  # the parts of the user's module that are not arrays

    def __init__(self, fields: tuple[Field, ...], make: NetworkMaker | None, key: Array) -> None:
        self.fields = fields
        if make is None:
            self.weights, self.rest = None, None
            self.size = sum(math.prod(float_shape(field)) for field in fields)
            return
        network = make(_for_user({field.name: float_shape(field) for field in fields}), key)
        if not (isinstance(network, eqx.Module) and callable(network)):
            raise SettingError(
                f"network(shape, key) returned {type(network).__name__}, whose weights canter "
                "cannot train. Return an equinox.Module."
            )
        self.weights, rest = eqx.partition(network, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        self.rest = (structure, tuple(leaves))
        example = _for_user({field.name: jnp.zeros(float_shape(field)) for field in fields})
        self.size = jax.eval_shape(lambda obs: network(obs), example).size

    def __call__(self, obs: Observation) -> Array:
        head = self.fields[0]
        lead = obs[head.name].shape[: obs[head.name].ndim - len(head.shape)]
        floats = {field.name: as_floats(field, obs[field.name]) for field in self.fields}
        if self.rest is None:
            return jnp.concatenate([x.reshape(*lead, -1) for x in floats.values()], axis=-1)
        network = eqx.combine(self.weights, jax.tree.unflatten(*self.rest))
        batch = {name: x.reshape(-1, *x.shape[len(lead) :]) for name, x in floats.items()}
        features = jax.vmap(lambda one: network(one))(_for_user(batch))
        return features.reshape(*lead, self.size).astype(jnp.float32)


def _for_user(by_name: dict[str, Any]) -> Any:
    return by_name["obs"] if list(by_name) == ["obs"] else by_name
