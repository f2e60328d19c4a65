"""The symbolic view: what a frame shows, as numbers."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.envs.coinrun import world
from canter.envs.coinrun.physics import JUMP, TOP_SPEED, Body
from canter.envs.coinrun.world import Level

PLANES, EXTRAS = 6, 6


def size_of(reach: int) -> int:
    return PLANES * (2 * reach + 1) ** 2 + EXTRAS


def symbols(level: Level, body: Body, reach: int) -> Array:
    """Planes of the tiles up to `reach` away, then the agent's own state. All lie in [-1, 1]."""
    x, y, near = jnp.round(body.x), jnp.round(body.y), np.arange(-reach, reach + 1)
    xs, ys = x.astype(int) + near, y.astype(int) - near[:, None]
    tiles, monsters = world.tile_at(level.grid, xs, ys), level.monsters
    cover = jnp.maximum(1 - jnp.abs(monsters.x[:, None] - xs), 0)  # shared between two tiles
    planes = [
        world.is_solid(tiles),
        world.is_crate(tiles),
        tiles == world.LADDER,
        tiles == world.COIN,
        (tiles == world.LAVA) | (tiles == world.LAVA_TOP) | (tiles == world.SAW),
        jnp.clip((monsters.y == ys) @ (cover * jnp.where(monsters.vx < 0, -1, 1)[:, None]), -1, 1),
    ]
    speeds = [jnp.clip(body.vx / TOP_SPEED, -1, 1), body.vy / JUMP]
    own = [*speeds, 2 * (body.x - x), 2 * (body.y - y), jnp.sign(body.charge), body.climbing]
    return jnp.append(jnp.stack(planes), jnp.stack(own))
