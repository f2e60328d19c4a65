"""What a level is made of. A grid is indexed [y, x], and y points up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.hashing import below, bits_of, mix

SIDE = 64
EMPTY, SURFACE, INTERIOR, LEFT_LEDGE, RIGHT_LEDGE, LAVA_TOP, LAVA, LADDER, COIN, SAW, CRATE = range(
    11
)
CRATE_LOOKS = 4  # the tiles from CRATE on
TILES = CRATE + CRATE_LOOKS
SKINS, GROUNDS, BACKGROUNDS = 5, 6, 34
WALKERS = 9  # looks; the one after them is the flyer
FLYER = WALKERS
ABSENT = -99  # the row of a monster's slot that is not in use

ROWS, COLUMNS = np.arange(SIDE)[:, None], np.arange(SIDE)


class Monsters(NamedTuple):
    """A fixed number of slots."""

    x: Array
    y: Array  # whole numbers, since they move only sideways
    vx: Array
    look: Array


class Level(NamedTuple):
    grid: Array
    spawn: Array  # the column; the row is 1
    coins: Array  # how many are left
    monsters: Monsters


class Theme(NamedTuple):
    skin: Array
    ground: Array
    background: Array


class Draws:
    """A seed's random numbers. Each use has its own stream, so none depends on an earlier one.

    Generators use only whole numbers, which no device rounds differently.
    """

    def __init__(self, seed: Array, *purpose: Any) -> None:
        self._word, self._uses = mix(seed, *purpose), 0

    def bits(self, *shape: int) -> Array:
        self._uses += 1
        return bits_of(mix(self._word, self._uses), *shape)

    def __call__(self, count: Any, *shape: int) -> Array:
        """Uniform over 0 to `count - 1`."""
        return below(self.bits(*shape), count)


def is_solid(tile: Array) -> Array:
    return (tile >= SURFACE) & (tile <= RIGHT_LEDGE)


def is_crate(tile: Array) -> Array:
    return tile >= CRATE


def tile_at(grid: Array, x: Any, y: Any) -> Array:
    """The tiles at whole coordinates. Beyond the grid, its border goes on."""
    place = jnp.clip(y, 0, SIDE - 1) * SIDE + jnp.clip(x, 0, SIDE - 1)
    return grid.ravel().at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def boxed(grid: Array) -> Array:
    """With a floor in row 0, and solid sides and top."""
    border = (COLUMNS == 0) | (COLUMNS == SIDE - 1) | (ROWS == SIDE - 1)
    floor = (ROWS == 0) & (grid == EMPTY)
    return jnp.where(border, INTERIOR, jnp.where(floor, SURFACE, grid)).astype(jnp.uint8)


def place_monsters(grid: Array, x: Array, y: Array, look: Array, wanted: Array) -> Monsters:
    """A walker that would start beside a wall is left out."""
    cramped = is_solid(tile_at(grid, x - 1, y)) | is_solid(tile_at(grid, x + 1, y))
    y = jnp.where(wanted & ~(cramped & (look != FLYER)), y, ABSENT)
    return Monsters(x.astype(jnp.float32), y, jnp.full(x.shape, 0.01, jnp.float32), look)
