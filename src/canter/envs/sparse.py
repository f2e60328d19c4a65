"""Tasks that pay 1 at a goal, and nothing on the way. Random actions all but never arrive."""

import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from canter.core.env import Env, Step
from canter.core.parsing import coerce
from canter.core.settings import Count
from canter.envs.classic import MountainCarContinuous, Pendulum
from canter.envs.classic_art import BODY, GOAL, INK, SKY, Sheet


def arrival(obs: Any, arrived: Array, **info: Array) -> Step:
    return Step(obs, 1.0 * arrived, arrived, info={"success": arrived, **info})


class Chain(Env):
    """Walk along `length` links in twice as many steps. Which action leads on differs by link."""

    def __init__(self, length: int = 64) -> None:
        self.length = length = coerce("length", length, Count)
        draw = random.Random(0).random
        self.onward = np.array([draw() < 0.5 for _ in range(length)], np.int32)
        self.observation_space, self.action_space = Discrete(length + 1), Discrete(2)

    def reset(self, key: Array) -> tuple[Any, Array]:
        return (jnp.int32(0), jnp.int32(0)), jnp.int32(0)

    def step(self, state: Any, action: Array, key: Array) -> tuple[Any, Step]:
        (link, time), onward = state, jnp.asarray(self.onward)
        link, time = jnp.maximum(link + jnp.where(action == onward[link], 1, -1), 0), time + 1
        step = arrival(link, link == self.length)
        return (link, time), step._replace(truncated=time >= 2 * self.length)


class SparseMountainCar(MountainCarContinuous):
    """With free fuel."""

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        state, step = super().step(state, action, key)
        return state, arrival(state, step.terminated)


class SparsePendulum(Pendulum):
    """From hanging down, with half the torque, to upright and slow."""

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.array([jnp.pi, 0]) + jax.random.uniform(key, (2,), minval=-0.1, maxval=0.1)
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        state, step = super().step(state, jnp.clip(action, -2, 2) / 2, key)
        return state, arrival(step.obs, (step.obs[0] > 0.95) & (jnp.abs(state[1]) < 2))


class Corridors(Env):
    """Push a puck through three winding corridors. State: its place and its velocity."""

    WALLS = np.array([[0, 1, 3, 1.25], [1, 2.25, 4, 2.5]])  # left, bottom, right and top
    ROOM, START, END = np.array([4, 3.5]), (0.5, 0.5), (3.5, 3.0)
    FASTEST, PUSH, NEAR = 0.2, 0.04, 0.5

    def __init__(self) -> None:
        low, high = [0, 0, -self.FASTEST, -self.FASTEST], [*self.ROOM, self.FASTEST, self.FASTEST]
        self.observation_space = Box(*np.array([low, high], np.float32))
        self.action_space = Box(-1.0, 1.0, (2,))

    def reset(self, key: Array) -> tuple[Array, Array]:
        place = jnp.array(self.START) + jax.random.uniform(key, (2,), minval=-0.1, maxval=0.1)
        state = jnp.concatenate([place, jnp.zeros(2)])
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        place, velocity = state[:2], 0.8 * state[2:] + self.PUSH * jnp.clip(action, -1, 1)
        for axis in np.eye(2):  # one at a time, so that it slides along a wall
            moved = place + axis * velocity
            walled = ((self.WALLS[:, :2] <= moved) & (moved <= self.WALLS[:, 2:])).all(1).any()
            blocked = walled | (moved < 0).any() | (moved > self.ROOM).any()
            place, velocity = jnp.where(blocked, place, moved), velocity * (1 - blocked * axis)
        state = jnp.concatenate([place, velocity])
        return state, arrival(state, jnp.linalg.norm(place - jnp.array(self.END)) < self.NEAR)

    def render(self, state: Array) -> np.ndarray:
        sheet, (width, height) = Sheet((2, 1.75), 6), self.ROOM.tolist()
        sheet.box(-0.1, -0.1, width + 0.1, height + 0.1, INK)
        sheet.box(0, 0, width, height, SKY)
        for left, bottom, right, top in self.WALLS.tolist():
            sheet.box(left, bottom, right, top, INK)
        sheet.disc(self.END, self.NEAR, GOAL)
        sheet.disc((float(state[0]), float(state[1])), 0.1, BODY)
        return sheet.picture()

    def keys(self) -> dict[str, Any]:
        across, upward = {"left": -1.0, "": 0.0, "right": 1.0}, {"down": -1.0, "": 0.0, "up": 1.0}
        return {
            f"{one}+{other}".strip("+") or "none": (x, y)
            for one, x in across.items()
            for other, y in upward.items()
        }
