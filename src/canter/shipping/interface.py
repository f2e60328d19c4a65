"""What an exported file takes and gives, and that same computation in JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.policy import PurePolicy
from canter.core.spaces import Path, pick, simple_spaces
from canter.core.spec import Spec

MEMORY, NOISE = "memory", "noise"
OUTPUTS = ("action", "action_prob", "probabilities", "next_memory")


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]  # without the batch axis
    dtype: str
    role: str  # observation, memory, noise or action
    path: Path = ()  # in a Dict or Tuple space


@dataclass(frozen=True)
class Interface:
    spec: Spec
    memory_size: int
    unused: tuple[str, ...]  # fields that only a critic sees
    stochastic: bool

    @cached_property
    def observations(self) -> dict[str, Port]:
        """By field. A key that is the name of another input or an output gains `obs.`."""
        parts, ports = simple_spaces(self.spec.obs.space), {}
        for field, (path, space) in zip(self.spec.obs.fields, parts, strict=True):
            taken = field.name in (MEMORY, NOISE, *OUTPUTS, *(port.name for port in self.actions))
            name = f"obs.{field.name}" if taken else field.name
            ports[field.name] = Port(name, field.shape, str(space.dtype), "observation", path)
        return {name: port for name, port in ports.items() if name not in self.unused}

    @cached_property
    def inputs(self) -> list[Port]:
        draws = len(self.spec.actions.sizes) + self.spec.actions.dimensions
        sizes = {MEMORY: self.memory_size, NOISE: draws * self.stochastic}
        others = [Port(name, (size,), "float32", name) for name, size in sizes.items() if size]
        return [*self.observations.values(), *others]

    @cached_property
    def actions(self) -> list[Port]:
        return [
            Port(
                ".".join(map(str, ("action", *at))), part.shape or (), str(part.dtype), "action", at
            )
            for at, part in simple_spaces(self.spec.actions.space)
        ]

    def encode(self, inputs: Mapping[str, Any], rows: int) -> Observation:
        """A batch of raw inputs as a method sees them."""
        given = {field: inputs[port.name] for field, port in self.observations.items()}
        return self.spec.obs.zeros(rows) | self.spec.obs.encode_fields(given)

    def act(
        self, policy: PurePolicy, obs: Observation, memory: Array | None, noise: Array | None
    ) -> tuple[Action, dict[str, Array]]:
        """The action before it is decoded, and the other outputs by name."""
        blank = jnp.zeros((len(next(iter(obs.values()))), 0))
        distribution, memory = policy.distribution(obs, blank if memory is None else memory)
        if noise is not None and not hasattr(distribution, "with_noise"):
            raise SettingError(
                f"{type(distribution).__name__} cannot take its noise as an input. Give it the "
                "method with_noise, or export the greedy policy."
            )
        action = distribution.mode() if noise is None else distribution.with_noise(noise)
        outputs = {}
        if self.spec.actions.sizes and hasattr(distribution, "probabilities"):
            if not self.spec.actions.dimensions:
                outputs["action_prob"] = distribution.probability_of(action)
            outputs["probabilities"] = distribution.probabilities()
        return action, outputs | ({"next_memory": memory} if self.memory_size else {})

    def decode(self, action: Action, xp: Any = np) -> dict[str, Any]:
        ready = self.spec.actions.decode(action, xp)
        return {port.name: pick(ready, port.path) for port in self.actions}
