"""Exploration with exemplar models (Fu et al. 2017), in its amortised form."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.addons.bonus import Bonus, Steps
from canter.core.settings import FIXED, Count, Weight
from canter.nets.features import Sight
from canter.nets.layers import MLP
from canter.ops.latents import Latent


class Networks(NamedTuple):
    exemplar: MLP
    candidate: MLP
    judge: MLP


class Past(NamedTuple):
    """A uniform sample of the codes of all steps so far (Vitter 1985)."""

    codes: Array
    steps: Array


class EX2(Bonus):
    """Pays for how easily a state is told from past ones, which is minus the log of its density."""

    latent: Annotated[Count, FIXED] = 8
    width: Annotated[Count, FIXED] = 64
    kl_weight: Weight = 0.01
    buffer_size: Annotated[Count, FIXED] = 8192

    def model(self, sight: Sight, key: Array) -> Networks:
        tower, keys = [self.size, self.width, 2 * self.latent], jax.random.split(key, 3)
        shapes = tower, tower, [2 * self.latent, self.width, 1]
        return Networks(*(MLP(x, "relu", 1.0, k) for x, k in zip(shapes, keys, strict=True)))

    def first_kept(self) -> Past:
        return Past(jnp.zeros((self.buffer_size, self.size)), jnp.zeros(()))

    def keep(self, kept: Past, steps: Steps, key: Array) -> Past:
        count = kept.steps + jnp.arange(len(steps.code))
        drawn = jax.random.uniform(key, count.shape) * (count + 1)
        slots = jnp.minimum(jnp.where(count < self.buffer_size, count, drawn), self.buffer_size)
        return Past(
            kept.codes.at[slots.astype(int)].set(steps.next_code, mode="drop"), count[-1] + 1
        )

    def surprise(self, model: Networks, kept: Past, steps: Steps, key: Array) -> Array:
        means = [Latent.of(tower(steps.next_code)).mean for tower in model[:2]]
        return model.judge(jnp.concatenate(means, -1))[:, 0]

    def loss(self, model: Networks, kept: Past, steps: Steps, key: Array) -> Array:
        keys, new = jax.random.split(key, 3), steps.next_code
        held = jnp.minimum(kept.steps, self.buffer_size).astype(int)
        old = kept.codes[jax.random.randint(keys[0], (len(new),), 0, held)]
        exemplar = Latent.of(model.exemplar(new))
        candidates = Latent.of(model.candidate(jnp.stack([new, old])))
        pairs = jnp.concatenate([exemplar.sample(keys[1], 2), candidates.sample(keys[2])], -1)
        same, other = model.judge(pairs)[..., 0]
        divergence = exemplar.divergence().mean() + candidates.divergence().mean()
        return (
            jnp.mean(jax.nn.softplus(-same) + jax.nn.softplus(other)) / 2
            + self.kl_weight * divergence
        )
