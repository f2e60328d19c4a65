"""Exploration by disagreement (Pathak et al. 2019)."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.addons.bonus import Bonus, Steps
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Natural, Share
from canter.nets.dynamics import Dynamics
from canter.nets.features import Sight, action_size


class Disagreement(Bonus):
    """Pays where forward models differ. They come to agree on noise, which none can predict."""

    models: Annotated[int, Range(2), FIXED] = 5
    blocks: Annotated[Natural, FIXED] = 0
    width: Annotated[Count, FIXED] = 128
    share: Share = 0.8  # of the steps that each model learns from

    def model(self, sight: Sight, key: Array) -> Dynamics:
        sizes = self.size, action_size(sight.spec), self.width, self.blocks, self.size
        return jax.vmap(lambda key: Dynamics(*sizes, key))(jax.random.split(key, self.models))

    def predictions(self, models: Dynamics, steps: Steps) -> Array:
        return jax.vmap(lambda model: model(steps.code, steps.action_vector))(models)

    def surprise(self, model: Dynamics, kept: Any, steps: Steps, key: Array) -> Array:
        return self.predictions(model, steps).var(0).mean(-1)

    def loss(self, model: Dynamics, kept: Any, steps: Steps, key: Array) -> Array:
        errors = jnp.square(self.predictions(model, steps) - steps.next_code).mean(-1)
        return jnp.mean(jax.random.bernoulli(key, self.share, errors.shape) * errors)
