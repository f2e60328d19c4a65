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

SURE = 4.0  # the judge's logit for two latents that are equal


class Past(NamedTuple):
    """A reservoir sample of the codes of past steps (Vitter 1985), which slowly forgets."""

    codes: Array
    steps: Array


class EX2(Bonus):
    """Pays for how seldom past states are mistaken for this one: minus the log of its density.

    The paper reads that from the judge's belief in a state and itself, which takes a thousand
    updates for each batch to rise. Here it is shown the past, so a state is new at first sight.
    """

    latent: Annotated[Count, FIXED] = 16
    width: Annotated[Count, FIXED] = 64
    kl_weight: Weight = 0.01
    buffer_size: Annotated[Count, FIXED] = 512
    lifetime: Count = 16_384  # steps that one of them stays for, on average

    def model(self, sight: Sight, key: Array) -> MLP:
        return MLP([self.size, self.width, 2 * self.latent], "relu", 1.0, key)

    def first_kept(self) -> Past:
        return Past(jnp.zeros((self.buffer_size, self.size)), jnp.zeros(()))

    def keep(self, kept: Past, steps: Steps, key: Array) -> Past:
        count = kept.steps + jnp.arange(len(steps.code))
        drawn = jax.random.uniform(key, count.shape) * jnp.minimum(count + 1, self.lifetime)
        slots = jnp.minimum(jnp.where(count < self.buffer_size, count, drawn), self.buffer_size)
        codes = kept.codes.at[slots.astype(int)].set(steps.next_code, mode="drop")
        return Past(codes, count[-1] + 1)

    def surprise(self, model: MLP, kept: Past, steps: Steps, key: Array) -> Array:
        new, old = (Latent.of(model(x)).mean for x in (steps.next_code, kept.codes))
        apart = jnp.square(new).sum(1)[:, None] + jnp.square(old).sum(1) - 2 * new @ old.T
        held = jnp.arange(self.buffer_size) < kept.steps
        mistaken = jax.nn.sigmoid(SURE - apart) @ (1.0 * held)
        return -jnp.log((mistaken + 1) / (held.sum() + 1))

    def loss(self, model: MLP, kept: Past, steps: Steps, key: Array) -> Array:
        keys, new = jax.random.split(key, 3), steps.next_code
        held = jnp.minimum(kept.steps, self.buffer_size).astype(int)
        exemplar = Latent.of(model(new))
        old = Latent.of(model(kept.codes[jax.random.randint(keys[0], (len(new),), 0, held)]))
        one, again = exemplar.sample(keys[1], 2)
        same, other = (SURE - jnp.square(one - x).sum(1) for x in (again, old.sample(keys[2])))
        missed = (jax.nn.softplus(-same) + jax.nn.softplus(other)) / 2
        return jnp.mean(missed + self.kl_weight * exemplar.divergence())
