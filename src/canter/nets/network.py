"""An encoder, optional memory, and dense heads."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from canter.core.observations import Observation
from canter.core.spec import Spec
from canter.nets.encoders import Encoder
from canter.nets.layers import MLP, Recurrent, Stack


class Network(eqx.Module):
    """Always takes and returns memory, which has no columns if the network is feed-forward."""

    encoder: Encoder
    cell: Recurrent | Stack | None
    heads: list[MLP]

    @property
    def memory_size(self) -> int:
        return 0 if self.cell is None else self.cell.memory_size

    @property
    def size(self) -> int:
        """How many features the heads see."""
        return self.encoder.size if self.cell is None else 2 * self.cell.width

    def unseen(self, spec: Spec) -> tuple[str, ...]:
        """The fields that neither this network nor the action mask needs."""
        needed = {field.name for field in self.encoder.fields} | set(spec.obs.masks)
        return tuple(field.name for field in spec.obs.fields if field.name not in needed)

    def features(self, obs: Observation, memory: Array) -> tuple[Array, Array]:
        """What the heads see after one step, and the memory after it."""
        x = self.encoder(obs)
        return (x, memory) if self.cell is None else self.cell(x, memory)

    def unroll(self, obs: Observation, memory: Array, first: Array) -> tuple[Array, Array]:
        """`features` along a sequence [time, ...], from the memory before its first step."""
        x = self.encoder(obs)
        if self.cell is None:
            return x, jnp.zeros((*first.shape, 0))
        return self.cell.unroll(x, memory, first)

    def head(self, *inputs: Array) -> Array:
        """Every head's outputs for features and any further inputs, side by side."""
        x = jnp.concatenate(inputs, axis=-1)
        flat = x.reshape(-1, x.shape[-1])
        outputs = jnp.concatenate([head(flat) for head in self.heads], axis=-1)
        return outputs.reshape(*x.shape[:-1], outputs.shape[-1])

    def with_head(self, head: MLP) -> Network:
        return replace(self, heads=[head])

    def __call__(self, obs: Observation, memory: Array) -> tuple[Array, Array]:
        features, memory = self.features(obs, memory)
        return self.head(features), memory


def split_memory(memory: Array, first: Network) -> tuple[Array, Array]:
    """The two halves of the memory of a pair of networks."""
    return memory[..., : first.memory_size], memory[..., first.memory_size :]


def step_both(
    actor: Network, critic: Network, obs: Observation, memory: Array
) -> tuple[Array, Array]:
    """The actor's features, and the pair's next memory. The critic only keeps its memory up."""
    actor_memory, critic_memory = split_memory(memory, actor)
    features, actor_memory = actor.features(obs, actor_memory)
    _, critic_memory = critic.features(obs, critic_memory)
    return features, jnp.concatenate([actor_memory, critic_memory], axis=-1)
