"""Small tasks that show what one method is for."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from jax import Array

from canter.core.env import Env, Step
from canter.core.parsing import coerce
from canter.core.settings import Count


class BitFlip(Env):
    """Flip one bit a step to match a goal (Andrychowicz et al. 2017). A miss costs 1.

    An episode has as many steps as there are bits.
    """

    def __init__(self, bits: int = 20) -> None:
        self.bits = bits = coerce("bits", bits, Count)
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = Dict({name: MultiBinary(bits) for name in names})
        self.action_space = Discrete(bits)

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return (achieved_goal == desired_goal).all()

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, key: Array) -> tuple[Any, dict[str, Array]]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.bits))
        goal ^= (bits == goal).all() & (jnp.arange(self.bits) == 0)  # never solved at the start
        return (bits, goal, jnp.zeros((), jnp.int32)), _observe(bits, goal)

    def step(self, state: Any, action: Array, key: Array) -> tuple[Any, Step]:
        bits, goal, time = state[0] ^ (jnp.arange(self.bits) == action), state[1], state[2] + 1
        solved = self.compute_terminated(bits, goal, {})
        outcome = self.compute_reward(bits, goal, {}), solved, time >= self.bits
        return (bits, goal, time), Step(_observe(bits, goal), *outcome, {"is_success": solved})


def _observe(bits: Array, goal: Array) -> dict[str, Array]:
    return {"observation": bits, "achieved_goal": bits, "desired_goal": goal}


class MaxComponent(Env):
    """A bandit that shows a number for each arm, and pays the chosen one. The best mean is 6/7."""

    def __init__(self, arms: int = 6) -> None:
        self.arms = arms = coerce("arms", arms, Count)
        self.observation_space, self.action_space = Box(0.0, 1.0, (arms,)), Discrete(arms)

    def reset(self, key: Array) -> tuple[Array, Array]:
        context = jax.random.uniform(key, (self.arms,))
        return context, context

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        return state, Step(state, state[action], True)
