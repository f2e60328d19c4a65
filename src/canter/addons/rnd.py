"""Random network distillation (Burda et al. 2018)."""

from typing import Any

import jax
from jax import Array

from canter.addons.bonus import Bonus, Steps
from canter.nets.dynamics import squared_error
from canter.nets.features import Embedding, RandomFeatures, Sight
from canter.nets.layers import MLP


class RND(Bonus):
    """Pays for the error in guessing fixed random features of the next observation.

    With images, the guess comes from an encoder that learns. Otherwise it comes from other random
    features, so that what is learned of one place holds only near it.
    """

    def model(self, sight: Sight, key: Array) -> Any:
        if sight.images:
            return Embedding(sight, (self.width, self.size), key), None
        keys = jax.random.split(key)
        guess = MLP([self.size, self.width, self.size], "relu", 0.5, keys[0])
        return guess, RandomFeatures(sight, self.size, self.sharpness, keys[1])

    def surprise(self, model: Any, kept: Any, steps: Steps, key: Array) -> Array:
        guess, other = model
        shown = steps.next_obs if other is None else jax.lax.stop_gradient(other(steps.next_obs))
        return squared_error(guess(shown), steps.next_code)
