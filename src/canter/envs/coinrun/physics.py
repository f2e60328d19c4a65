"""How the agent and the monsters move. Lengths are in tiles, and times in steps."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.envs.coinrun import world
from canter.envs.coinrun.world import COLUMNS, ROWS, Level, Monsters, is_crate, is_solid, tile_at

GRAVITY, JUMP, TOP_SPEED, LADDER_SPEED, MONSTER_SPEED = 0.2, 1.5, 0.5, 0.4, 0.15
MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (1, 1), (-1, 1), (0, -1)], np.float32)
BLOCK_X, BLOCK_Y = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])  # the cells that a body touches


class Body(NamedTuple):
    """The agent. (x, y) is its lower left corner."""

    x: Array
    y: Array
    vx: Array
    vy: Array
    charge: Array  # above 0 while it crouches to jump, and below while it ducks
    climbing: Array
    facing: Array  # 1 or -1

    @staticmethod
    def at(x: Array | float, y: Array | float) -> Body:
        zero = jnp.float32(0)
        return Body(zero + x, zero + y, zero, zero, zero, jnp.bool_(False), zero + 1)


def run_and_jump(level: Level, body: Body, action: Array) -> tuple[Level, Body, Array]:
    """One step of the standard and platform games. The last result is whether the agent died."""
    grid, (dx, dy) = level.grid, jnp.asarray(MOVES)[action]
    monsters = move_monsters(grid, level.monsters)
    bitten = jnp.abs(monsters.x - body.x) + jnp.abs(monsters.y - body.y) < 1
    x, y = _whole(body.x) + BLOCK_X, _whole(body.y) + BLOCK_Y
    cut = (tile_at(grid, x, y) == world.SAW) & (jnp.abs(x - body.x) + jnp.abs(y - body.y) < 1)

    body, launched = _accelerate(grid, body, dx, dy)
    body, landed, first = _half_step(grid, body, dy)
    body, landed_later, second = _half_step(grid, body, dy)
    body = _steer(body, launched | landed | landed_later, dx, dy)

    x, y = jnp.concatenate([first, second], axis=1)
    touched = tile_at(grid, x, y)
    again = ((x[:, None] == x) & (y[:, None] == y) & np.tri(len(x), k=-1, dtype=bool)).any(1)
    taken = ((touched == world.COIN) & ~again).sum(dtype=jnp.int32)
    swept = _block(*first[:, 0]) | _block(*second[:, 0])
    grid = jnp.where(swept & (grid == world.COIN), world.EMPTY, grid)
    burnt = (touched == world.LAVA) | (touched == world.LAVA_TOP)
    died = bitten.any() | cut.any() | burnt.any()
    return Level(grid, level.spawn, level.coins - taken, monsters), body, died


def walk(level: Level, body: Body, action: Array) -> tuple[Level, Body, Array]:
    """One step of the maze game: a whole tile, diagonals included, unless a wall is there."""
    dx, dy = jnp.asarray(MOVES)[action]
    moves = ~is_solid(tile_at(level.grid, _whole(body.x + dx), _whole(body.y + dy)))
    dx, dy = dx * moves, dy * moves
    body = body._replace(x=body.x + dx, y=body.y + dy, vx=TOP_SPEED * dx, vy=JUMP * dy)
    found = tile_at(level.grid, _whole(body.x), _whole(body.y)) == world.COIN
    return level._replace(coins=level.coins - found), body, jnp.bool_(False)


def move_monsters(grid: Array, monsters: Monsters) -> Monsters:
    left, y, steer = _whole(monsters.x), monsters.y, jnp.sign(monsters.vx)
    walks = monsters.look != world.FLYER
    steer = jnp.where(is_solid(tile_at(grid, left, y)), 1, steer)
    steer = jnp.where(is_solid(tile_at(grid, left + 1, y)), -1, steer)
    steer = jnp.where(walks & ~is_solid(tile_at(grid, left, y - 1)), 1, steer)
    steer = jnp.where(walks & ~is_solid(tile_at(grid, left + 1, y - 1)), -1, steer)
    vx = _capped(0.9 * monsters.vx + 0.1 * steer, MONSTER_SPEED)
    return monsters._replace(x=monsters.x + vx, vx=vx)


def _accelerate(grid: Array, body: Body, dx: Array, dy: Array) -> tuple[Body, Array]:
    """Climb, launch or fall. A jump fires when its key is released."""
    column = _whole(body.x + 0.5)
    rows = _whole(body.y + np.array([0.2, -0.2], np.float32))
    rungs = tile_at(grid, column, rows) == world.LADDER
    climbing = rungs.any() & (body.climbing | (dy != 0))
    launched = ~climbing & (body.charge > 0) & (body.vy == 0) & (dy == 0)
    climb_x = _capped(0.6 * body.vx + 0.2 * (dx + 0.2 * (column - body.x)), LADDER_SPEED)
    climb_y = _capped(0.6 * body.vy + 0.2 * dy, LADDER_SPEED)
    return body._replace(
        vx=_capped(jnp.where(climbing, climb_x, body.vx), TOP_SPEED),
        vy=_capped(
            jnp.where(climbing, climb_y, jnp.where(launched, JUMP, body.vy - GRAVITY)), JUMP
        ),
        charge=jnp.where(launched, 0, body.charge),
        climbing=climbing,
    ), launched


def _half_step(grid: Array, body: Body, dy: Array) -> tuple[Body, Array, Array]:
    """Move up or down, then sideways. Also: whether it landed, and the cells that it touched."""
    x, y = body.x + body.vx / 2, body.y + body.vy / 2
    feet = body.x + np.array([0.1, 0.9], np.float32)
    row = _whole(y)
    ahead = tile_at(grid, _whole(feet), row + (body.vy > 0))
    on_crate = is_crate(ahead).any() & (dy >= 0) & (row != _whole(body.y))
    landed = (body.vy < 0) & (is_solid(ahead).any() | on_crate)
    stopped = landed | ((body.vy > 0) & is_solid(ahead).any())
    y = jnp.where(stopped, row + landed, y)
    column = _whole(x)
    hit = (body.vx != 0) & is_solid(tile_at(grid, column + (body.vx > 0), _whole(y)))
    touched = jnp.stack([_whole(body.x) + BLOCK_X, _whole(y) + BLOCK_Y])
    x = jnp.where(hit, column + (body.vx < 0), x)
    vx, vy = jnp.where(hit, 0, body.vx), jnp.where(stopped, 0, body.vy)
    return body._replace(x=x, y=y, vx=vx, vy=vy), landed, touched


def _steer(body: Body, supported: Array, dx: Array, dy: Array) -> Body:
    charge = jnp.maximum(body.charge, 0)
    charge = jnp.where(dy > 0, jnp.minimum(body.charge + JUMP / 4, JUMP), charge)
    charge = jnp.where(dy < 0, -0.01, charge)
    # A first step gives exactly the 0.1 of the dead zone, as long as both are the same float32.
    run = 0.8 * body.vx + jnp.where(charge == 0, 0.1 * dx, 0)
    run = jnp.where(jnp.abs(run) < 0.1, 0, run)
    return body._replace(
        vx=jnp.where(supported, run, 0.97 * body.vx + 0.03 * dx),
        charge=jnp.where(supported, charge, 0),
        facing=jnp.where(dx == 0, body.facing, dx),
    )


def _block(x: Array, y: Array) -> Array:
    return ((x == COLUMNS) | (x + 1 == COLUMNS)) & ((y == ROWS) | (y + 1 == ROWS))


def _whole(value: Array) -> Array:
    return value.astype(jnp.int32)  # rounds down, since nothing lies below 0


def _capped(value: Array, limit: float) -> Array:
    return jnp.clip(value, -limit, limit)
