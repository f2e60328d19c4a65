"""The maze game's levels: a perfect maze of 3 to 25 tiles a side, with one coin."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.envs.coinrun import world
from canter.envs.coinrun.world import COLUMNS, ROWS, SIDE, Draws, Level, Monsters

MOST = 13  # rooms a side; they lie on the odd tiles, with walls between them
_ROOMS = np.arange(MOST * MOST).reshape(MOST, MOST)
# The two rooms on either side of each wall: first those side by side, then those stacked.
ONE = np.append(_ROOMS[:, :-1], _ROOMS[:-1])
OTHER = np.append(_ROOMS[:, 1:], _ROOMS[1:])
NO_WALL = np.uint32(2**32 - 1)


def generate(seed: Array, hardest: bool) -> Level:
    draw = Draws(seed, 5)
    difficulty = jnp.maximum(1 + draw(4), 4 * hardest)
    rooms = draw(3) + 3 * (difficulty - 1) + 2
    inside = np.maximum(OTHER // MOST, OTHER % MOST) < rooms
    order = draw.bits(len(ONE)) >> 10 << 9 | np.arange(len(ONE), dtype=np.uint32)
    opened = spanning_tree(jnp.where(inside, order, NO_WALL))

    across, up = jnp.split(opened, 2)
    cells = jnp.zeros((MOST, 2, MOST, 2), bool).at[:, 0, :, 0].set(True)
    cells = cells.at[:, 0, :-1, 1].set(across.reshape(MOST, -1))
    cells = cells.at[:-1, 1, :, 0].set(up.reshape(-1, MOST))
    cells = jnp.pad(cells.reshape(2 * MOST, -1), (1, SIDE - 1 - 2 * MOST))
    free = cells & (np.maximum(ROWS, COLUMNS) < 2 * rooms)

    # The coin lies in an opened wall or a room beside it, so junctions are favoured.
    wall = jnp.sum(jnp.cumsum(opened) <= draw(rooms * rooms - 1))
    start, end = (jnp.array(divmod(jnp.asarray(ends)[wall], MOST)) for ends in (ONE, OTHER))
    y, x = 1 + 2 * start + draw(3) * (end - start)
    grid = jnp.where(free, world.EMPTY, world.INTERIOR)
    grid = jnp.where((y == ROWS) & (x == COLUMNS), world.COIN, grid).astype(jnp.uint8)
    nobody = Monsters(*(jnp.zeros(0, dtype) for dtype in ("f4", "i4", "f4", "i4")))
    return Level(grid, jnp.int32(1), jnp.int32(1), nobody)


def spanning_tree(order: Array) -> Array:
    """The walls that Kruskal's method opens, taking them by `order`, whose low bits are an index.

    Borůvka's method gives the same tree in a few parallel rounds: every region opens the first
    wall that leads out of it.
    """
    room = _ROOMS.ravel()

    def leading_out(region: Array) -> Array:
        return jnp.where(region[ONE] != region[OTHER], order, NO_WALL)

    def join(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        region, opened = loop
        one, other, exits = region[ONE], region[OTHER], leading_out(region)
        first = jnp.where((one == room[:, None]) | (other == room[:, None]), exits, NO_WALL).min(1)
        opened |= (exits != NO_WALL) & ((exits == first[one]) | (exits == first[other]))
        parent = jnp.where(first == NO_WALL, room, (one + other)[first % 512] - room)
        parent = jnp.where((parent[parent] == room) & (room < parent), room, parent)
        parent = jax.lax.fori_loop(0, len(room).bit_length(), lambda _, up: up[up], parent)
        return parent[region], opened

    start = jnp.asarray(room), jnp.zeros(len(ONE), bool)
    return jax.lax.while_loop(lambda loop: (leading_out(loop[0]) != NO_WALL).any(), join, start)[1]
