"""Variational dynamics (Bai et al. 2021)."""

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.addons.bonus import Bonus, Steps
from canter.core.settings import FIXED, Count, Natural
from canter.nets.dynamics import Dynamics
from canter.nets.features import Sight, action_size
from canter.ops.latents import Latent


class Networks(NamedTuple):
    prior: Dynamics
    posterior: Dynamics
    decoder: Dynamics


class VDM(Bonus):
    """Pays for how unlikely the next features are, under a model with a latent for what is random.

    A bound on the prior's spread stands in for the paper's penalty on it.
    """

    latent: Annotated[Count, FIXED] = 8
    blocks: Annotated[Natural, FIXED] = 0
    samples: Count = 4  # of the bound
    epochs: Count = 2

    def model(self, sight: Sight, key: Array) -> Networks:
        size, latent = self.size, self.latent
        how = action_size(sight.spec), self.width, self.blocks
        shapes = (size, 2 * latent), (2 * size, 2 * latent), (size + latent, 2 * size)
        keys = jax.random.split(key, 3)
        return Networks(*(Dynamics(i, *how, n, k) for (i, n), k in zip(shapes, keys, strict=True)))

    def drawn(
        self, model: Networks, steps: Steps, key: Array, samples: int
    ) -> tuple[Latent, Latent, Array, Array]:
        """The prior, the posterior, draws from that, and the log-likelihood under each."""
        action, both = steps.action_vector, jnp.concatenate([steps.code, steps.next_code], -1)
        prior = Latent.of(model.prior(steps.code, action))
        posterior = Latent.of(model.posterior(both, action))
        draws = posterior.sample(key, samples)
        inputs = jnp.concatenate(
            [jnp.broadcast_to(steps.code, (samples, *steps.code.shape)), draws], -1
        )
        likelihood = Latent.of(model.decoder(inputs, action)).log_prob(steps.next_code)
        return prior, posterior, draws, likelihood

    def surprise(self, model: Networks, kept: Any, steps: Steps, key: Array) -> Array:
        """Minus the importance-weighted bound (Burda et al. 2016), for each feature."""
        prior, posterior, draws, likelihood = self.drawn(model, steps, key, self.samples)
        weights = likelihood + prior.log_prob(draws) - posterior.log_prob(draws)
        return (math.log(self.samples) - jax.nn.logsumexp(weights, 0)) / self.size

    def loss(self, model: Networks, kept: Any, steps: Steps, key: Array) -> Array:
        prior, posterior, _, likelihood = self.drawn(model, steps, key, 1)
        return jnp.mean(posterior.divergence(prior) - likelihood) / self.size
