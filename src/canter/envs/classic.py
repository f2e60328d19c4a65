"""JAX twins of Gymnasium's classic-control tasks, without their time limits.

Each state is one vector, laid out as the `state` of Gymnasium's class.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from canter.core.env import Env, Step
from canter.envs import classic_art


def _box(high: list[float]) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrap(angle: Array) -> Array:
    return (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi


class CartPole(Env):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983). State: x, x', angle, angle'."""

    TRACK, TILT = 2.4, math.radians(12)
    fps = 50

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.sutton_barto_reward = sutton_barto_reward
        self.observation_space = _box([2 * self.TRACK, np.inf, 2 * self.TILT, np.inf])
        self.action_space = Discrete(2)

    def observe(self, state: Array) -> Array:
        return state

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        pole_mass, mass, arm, gravity, dt = 0.1, 1.1, 0.5, 9.8, 0.02
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + pole_mass * arm * spin**2 * sin) / mass
        swing = (gravity * sin - cos * push) / (arm * (4 / 3 - pole_mass * cos**2 / mass))
        slide = push - pole_mass * arm * swing * cos / mass
        state = state + dt * jnp.stack([speed, slide, spin, swing])
        fallen = (jnp.abs(state[0]) > self.TRACK) | (jnp.abs(state[2]) > self.TILT)
        reward = -1.0 * fallen if self.sutton_barto_reward else 1.0
        return state, Step(self.observe(state), reward, fallen)

    def render(self, state: Array) -> np.ndarray:
        x, _, angle, _ = state.tolist()
        return classic_art.cart_pole(x, angle, self.TRACK)

    def keys(self) -> dict[str, Any]:
        return {"left": 0, "right": 1}


class CartPoleNoVelocity(CartPole):
    """CartPole that shows only the two positions, so balancing it takes memory."""

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        super().__init__(sutton_barto_reward)
        self.observation_space = _box([2 * self.TRACK, 2 * self.TILT])

    def observe(self, state: Array) -> Array:
        return state[::2]


class Pendulum(Env):
    """Swing a weak pendulum upright. State: angle from the top, and its rate."""

    fps = 20

    def __init__(self, g: float = 10.0) -> None:
        self.g = g
        self.observation_space, self.action_space = _box([1, 1, 8]), _box([2])

    def observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([jnp.pi, 1.0])
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        (angle, spin), torque, dt = state, jnp.clip(action[0], -2, 2), 0.05
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + dt * (1.5 * self.g * jnp.sin(angle) + 3 * torque), -8, 8)
        state = jnp.stack([angle + dt * spin, spin])
        return state, Step(self.observe(state), -cost)

    def render(self, state: Array) -> np.ndarray:
        return classic_art.pendulum(state.tolist()[0])

    def keys(self) -> dict[str, Any]:
        return {"left": 2.0, "none": 0.0, "right": -2.0}


class Acrobot(Env):
    """Swing a two-link chain above a line (Sutton 1996). State: two angles, then their rates."""

    FASTEST = (4 * math.pi, 9 * math.pi)

    def __init__(self) -> None:
        self.observation_space, self.action_space = _box([1, 1, 1, 1, *self.FASTEST]), Discrete(3)

    def observe(self, state: Array) -> Array:
        circle = jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1)
        return jnp.concatenate([circle.ravel(), state[2:]])

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self.observe(state)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        dt, torque = 0.2, action - 1.0

        def stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = self._rates(state + reach * dt * slope, torque)
            return slope, slope

        _, slopes = jax.lax.scan(stage, 0 * state, jnp.array([0, 0.5, 0.5, 1]))  # Runge-Kutta 4
        state = state + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        fastest = jnp.array(self.FASTEST)
        state = jnp.concatenate([_wrap(state[:2]), jnp.clip(state[2:], -fastest, fastest)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, Step(self.observe(state), above - 1.0, above)

    def render(self, state: Array) -> np.ndarray:
        return classic_art.acrobot(*state.tolist()[:2])

    def keys(self) -> dict[str, Any]:
        return {"left": 0, "none": 1, "right": 2}

    def _rates(self, state: Array, torque: Array) -> Array:
        """The equations of motion, for links of unit mass, length and inertia."""
        upper, elbow, upper_rate, elbow_rate = state
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        lower_weight = 4.9 * jnp.sin(upper + elbow)
        pull = lower_weight + 14.7 * jnp.sin(upper)
        pull = pull - sin * elbow_rate * (0.5 * elbow_rate + upper_rate)
        drive = torque + coupling / inertia * pull - 0.5 * upper_rate**2 * sin - lower_weight
        bend = drive / (1.25 - coupling**2 / inertia)
        return jnp.stack([upper_rate, elbow_rate, -(coupling * bend + pull) / inertia, bend])


class MountainCar(Env):
    """Rock a weak car up a hill (Moore 1990). State: position and velocity."""

    GOAL, fps = 0.5, 30

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity
        low, high = np.array([[-1.2, -0.07], [0.6, 0.07]], np.float32)
        self.observation_space, self.action_space = Box(low, high), Discrete(3)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        state, arrived = self.drive(state, 0.001 * (action - 1))
        return state, Step(state, -1.0, arrived)

    def render(self, state: Array) -> np.ndarray:
        return classic_art.mountain_car(state.tolist()[0], self.GOAL)

    def keys(self) -> dict[str, Any]:
        return {"left": 0, "none": 1, "right": 2}

    def drive(self, state: Array, push: Array) -> tuple[Array, Array]:
        velocity = jnp.clip(state[1] + push - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
        position = jnp.clip(state[0] + velocity, -1.2, 0.6)
        velocity = jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)
        arrived = (position >= self.GOAL) & (velocity >= self.goal_velocity)
        return jnp.stack([position, velocity]), arrived


class MountainCarContinuous(MountainCar):
    """MountainCar with a throttle that costs fuel, and a prize at the top."""

    GOAL = 0.45

    def __init__(self, goal_velocity: float = 0.0) -> None:
        super().__init__(goal_velocity)
        self.action_space = _box([1])

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        state, arrived = self.drive(state, 0.0015 * jnp.clip(action[0], -1, 1))
        return state, Step(state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived)

    def keys(self) -> dict[str, Any]:
        return {"left": -1.0, "none": 0.0, "right": 1.0}
