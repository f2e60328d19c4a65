"""A car that must turn well before what it would hit."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from canter.core.env import Env, Step
from canter.core.parsing import coerce
from canter.envs.classic_art import ARM, BODY, GOAL, GROUND, INK, Sheet

EDGE, BARREL, CAR = 2.0, 0.4, 0.2  # half the road's width, and two radii
BARRELS, GAP = 24, 2.5  # along the road, which then repeats
SPEED, TURN = 0.25, 0.1  # in a step; the tightest circle is wider than the road
SIGHT = 5.0
RAYS = np.linspace(-1, 1, 15) * np.abs(np.linspace(-1, 1, 15)) ** 0.5 * math.pi / 2  # densest ahead


class Road(NamedTuple):
    place: Array  # the car's: along the road, and to the left of its middle
    heading: Array
    barrels: Array  # [barrel, 2]

    def offsets(self) -> Array:
        """From the car to the nearest copy of each barrel."""
        length, (along, across) = BARRELS * GAP, (self.barrels - self.place).T
        return jnp.stack([(along + length / 2) % length - length / 2, across], axis=-1)

    def rays(self) -> Array:
        return jnp.stack([jnp.cos(self.heading + RAYS), jnp.sin(self.heading + RAYS)], axis=-1)

    def ranges(self) -> Array:
        """How far each ray goes before it meets a barrel or an edge."""
        rays, offsets = self.rays(), self.offsets()
        ahead = (rays[:, None] * offsets).sum(-1)
        inside = BARREL**2 - (offsets**2).sum(-1) + ahead**2  # half the chord, squared
        barrel = jnp.where((inside > 0) & (ahead > 0), ahead - jnp.sqrt(jnp.abs(inside)), SIGHT)
        edge = (EDGE - jnp.sign(rays[:, 1]) * self.place[1]) / (jnp.abs(rays[:, 1]) + 1e-6)
        return jnp.clip(jnp.minimum(barrel.min(-1), edge), 0, SIGHT)


class Driving(Env):
    """Steer a car with range finders, and no brake, between barrels. A safe step pays 1.

    It observes 15 ranges from right to left, its place across the road and its heading's sine.
    """

    def __init__(self, continuous: bool = False) -> None:
        self.continuous = coerce("continuous", continuous, bool)
        self.observation_space = Box(-1.0, 1.0, (len(RAYS) + 2,))
        self.action_space = Box(-1.0, 1.0, (1,)) if self.continuous else Discrete(3)

    def observe(self, road: Road) -> Array:
        pose = jnp.stack([jnp.clip(road.place[1] / EDGE, -1, 1), jnp.sin(road.heading)])
        return jnp.concatenate([2 * road.ranges() / SIGHT - 1, pose])

    def reset(self, key: Array) -> tuple[Road, Array]:
        across = jax.random.uniform(key, (BARRELS,), minval=BARREL - EDGE, maxval=EDGE - BARREL)
        barrels = jnp.stack([SIGHT + GAP * jnp.arange(BARRELS), across], axis=-1)
        barrels = barrels.at[-2:, 1].set(jnp.array([-EDGE, EDGE]))  # these are beside the start
        road = Road(jnp.zeros(2), jnp.zeros(()), barrels)
        return road, self.observe(road)

    def step(self, state: Road, action: Array, key: Array) -> tuple[Road, Step]:
        right = jnp.clip(action[0], -1, 1) if self.continuous else action - 1.0
        heading = state.heading - TURN * right
        place = state.place + SPEED * jnp.stack([jnp.cos(heading), jnp.sin(heading)])
        road = Road(place, heading, state.barrels)
        hit = (road.offsets() ** 2).sum(-1).min() < (BARREL + CAR) ** 2
        crashed = hit | (jnp.abs(place[1]) > EDGE - CAR)
        return road, Step(self.observe(road), 1.0 - crashed, crashed)

    def render(self, state: Road) -> np.ndarray:
        across, heading = float(state.place[1]), float(state.heading)
        sheet, car = Sheet((2.5, 0), 9), (0.0, across)
        for side in (-1, 1):
            sheet.box(-3, side * EDGE, 8, side * 4, GROUND)
        for x, y in (state.rays() * state.ranges()[:, None]).tolist():
            sheet.rod(car, (x, across + y), 0.008, ARM)
        for x, y in state.offsets().tolist():
            sheet.disc((x, across + y), BARREL, GOAL)
        sheet.disc(car, CAR, BODY)
        sheet.rod(car, (CAR * math.cos(heading), across + CAR * math.sin(heading)), 0.03, INK)
        return sheet.picture()

    def keys(self) -> dict[str, Any]:
        actions = (-1.0, 0.0, 1.0) if self.continuous else (0, 1, 2)
        return dict(zip(("left", "none", "right"), actions, strict=True))
