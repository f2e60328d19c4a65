"""Tiny tasks with known values, each of which isolates one thing that a method must get right.

All take `continuous=True` to give a Box action in place of two choices.
"""

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Discrete
from jax import Array

from canter.core.env import Env, Step


class Probe(Env):
    def __init__(self, continuous: bool = False) -> None:
        self.continuous = continuous
        self.observation_space = Box(-1.0, 1.0, (2,))
        self.action_space = Box(-1.0, 1.0, (1,)) if continuous else Discrete(2)

    def matches(self, action: Array, sign: Array) -> Array:
        """1 for the action with this sign and -1 for the other. A Box action scores in between."""
        return sign * (jnp.clip(2 * action[0], -1, 1) if self.continuous else 2.0 * action - 1)


class Endless(Probe):
    """Reward 1 for ever, cut by a time limit. The value is 1 / (1 - gamma)."""

    def reset(self, key: Array) -> tuple[tuple[()], Array]:
        return (), jnp.ones(2)

    def step(self, state: tuple[()], action: Array, key: Array) -> tuple[tuple[()], Step]:
        return state, Step(jnp.ones(2), 1.0)


class Delay(Probe):
    """Observes [1, 0], then [0, 1], then ends with reward 1. The values are gamma and 1."""

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.array(False), jnp.array([1.0, 0.0])

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        return ~state, Step(jnp.array([0.0, 1.0]), 1.0 * state, state)


class Match(Probe):
    """Shows a sign, and pays for the action that matches it. The best return is 1."""

    def reset(self, key: Array) -> tuple[Array, Array]:
        sign = jax.random.rademacher(key, dtype=jnp.float32)
        return sign, jnp.stack([sign, 0.0])

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        return state, Step(jnp.zeros(2), self.matches(action, state), True)


class Recall(Probe):
    """Match, but the sign is gone when the answer is due. Without memory, the mean return is 0."""

    WAIT = 2

    def reset(self, key: Array) -> tuple[Array, Array]:
        sign = jax.random.rademacher(key, dtype=jnp.float32)
        return jnp.stack([sign, 0.0]), jnp.stack([sign, 0.0])

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        sign, time = state
        due = time == self.WAIT
        obs = jnp.stack([0.0, jnp.minimum((time + 1) / self.WAIT, 1)])
        return jnp.stack([sign, time + 1]), Step(obs, due * self.matches(action, sign), due)
