"""The randomness inside networks, such as dropout and augmentation.

It travels in the observation, so it reaches the encoder through any method's code. A rollout keeps
the noise that it was acted under, and is learned from under the same: PPO's first ratio stays 1.
An observation with no noise is one that a trained policy sees.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.hashing import bits_of, mix
from canter.core.observations import Observation

NOISE, VIEW = "$noise", "$view"


def takes_noise(model: Any) -> bool:
    def says_so(part: Any) -> bool:
        return getattr(part, "takes_noise", False)

    return any(map(says_so, jax.tree.leaves(model, is_leaf=says_so)))


def draw_noise(step_key: Array, round_key: Array, shape: tuple[int, ...]) -> Array:
    """Two words for each of [..., lane]. They have 24 bits, so that a float32 can carry them."""
    step, lane = mix(0, *jax.random.key_data(step_key)), mix(1, *jax.random.key_data(round_key))
    words = jnp.broadcast_arrays(bits_of(step, *shape), bits_of(lane, shape[-1]))
    return (jnp.stack(words, axis=-1) >> 8).astype(jnp.int32)


class Dice(NamedTuple):
    """Random words for each of a flat batch."""

    step: Array  # new at each step
    round: Array  # held through one environment's rollout, or one window of a replay
    training: bool  # otherwise these are the fixed views that a trained policy averages over

    @staticmethod
    def of(obs: Observation) -> Dice | None:
        if NOISE in obs:
            return Dice(obs[NOISE][..., 0].ravel(), obs[NOISE][..., 1].ravel(), True)
        return Dice(obs[VIEW].ravel(), obs[VIEW].ravel(), False) if VIEW in obs else None

    def salted(self, salt: int) -> Dice:
        """Other dice, for another use."""
        return Dice(mix(salt, self.step), mix(salt, self.round), self.training)


def without_noise(obs: Observation) -> Observation:
    return {name: value for name, value in obs.items() if name != NOISE}
