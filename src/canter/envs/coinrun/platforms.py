"""The platform game's levels: ledges that each lie a jump or a ladder away from an earlier one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.envs.coinrun import world
from canter.envs.coinrun.world import (
    COLUMNS,
    EMPTY,
    LADDER,
    ROWS,
    SIDE,
    Draws,
    Level,
    is_crate,
    is_solid,
    tile_at,
)

PLATFORMS, LONGEST, FLYERS = 11, 11, 21
HIGHEST = SIDE - 3  # no platform reaches this row
UNIT = 1000  # an arc is traced in thousandths of a tile
GRAVITY = 200


class Site(NamedTuple):
    """A level under construction."""

    grid: Array
    arcs: Array  # the cells that a traced jump passed through
    anchors: Array  # [1 + platform, slot, 3]: x, y, and whether one can start from there
    walkers: Array  # [platform, 3]: x, y, and whether there is one
    built: Array
    attempts: Array


def generate(seed: Array, hardest: bool) -> Level:
    draw = Draws(seed, 3)
    anchors = np.zeros((1 + PLATFORMS, SIDE - 2, 3), np.int32)
    anchors[0] = [(x, 1, True) for x in range(1, SIDE - 1)]
    empty = world.boxed(jnp.zeros((SIDE, SIDE), jnp.uint8))
    walkers, zero = jnp.zeros((PLATFORMS, 3), jnp.int32), jnp.int32(0)
    site = jax.lax.while_loop(
        lambda site: site.attempts < 10 * (PLATFORMS - site.built),
        lambda site: _attempt(site, seed),
        Site(empty, jnp.zeros((SIDE, SIDE), bool), jnp.asarray(anchors), walkers, zero, zero),
    )
    covered = is_solid(site.grid) & is_solid(_beside(site.grid, 0, 1))
    coins = _coins(site)
    grid = jnp.where(coins, world.COIN, jnp.where(covered, world.INTERIOR, site.grid))
    flying = site.arcs & (ROWS > 2) & (grid == EMPTY) & ~is_solid(_beside(grid, 0, -1))
    y, x = jnp.nonzero(flying & (draw(20, SIDE, SIDE) == 0), size=FLYERS)
    x, y, wanted = jnp.concatenate([site.walkers.T, jnp.stack([x, y, y > 0])], axis=1)
    looks = jnp.append(draw(world.WALKERS, PLATFORMS), np.full(FLYERS, world.FLYER))
    wanted = (wanted > 0) & ~is_solid(tile_at(grid, x, y))
    monsters = world.place_monsters(grid, x, y, looks, wanted)
    return Level(grid, 1 + draw(SIDE - 2), coins.sum(dtype=jnp.int32), monsters)


def _attempt(site: Site, seed: Array) -> Site:
    draw, flat = Draws(seed, 4, site.attempts), site.anchors.reshape(-1, 3)
    ranks = jnp.cumsum(flat[:, 2])
    chosen = jnp.sum(ranks <= draw(ranks[-1], 2).max())  # the larger of two favours new ones
    x, y, _ = flat[chosen]
    vx, vy, jumps = draw(501) - 250, 1200 + draw(300), draw(2) == 1

    arc, landing, clear = _arc(site.grid, x, y, vx, vy, draw)
    ladder, top, fits = _ladder(site.grid, x, y, draw)
    x, y = jnp.where(jumps, landing, jnp.stack([x, top]))
    used_up = ~jumps & (chosen == np.arange(len(flat)))
    site = site._replace(
        arcs=site.arcs | (arc & jumps),
        anchors=jnp.where(used_up[:, None], 0, flat).reshape(site.anchors.shape),
        attempts=site.attempts + 1,
    )
    with_ladder = site._replace(grid=jnp.where(ladder & ~jumps, LADDER, site.grid))
    built = _platform(with_ladder, x, y, jnp.where(vx > 0, 1, -1), draw)
    works = jnp.where(jumps, clear, fits) & (y < HIGHEST)
    return jax.tree.map(lambda new, old: jnp.where(works, new, old), built, site)


def _arc(
    grid: Array, x: Array, y: Array, vx: Array, vy: Array, draw: Draws
) -> tuple[Array, Array, Array]:
    """The cells of a jump up to any obstacle, where it ends, and whether it gets there."""
    rising, time = 1 + vy // GRAVITY, np.arange(1, 12)
    steps = rising + draw(rising // 2)
    xs = (x * UNIT + time * vx) // UNIT
    ys = ((y + 1) * UNIT + time * vy - GRAVITY * (time * (time + 1) // 2)) // UNIT
    free = (tile_at(grid, xs, ys) == EMPTY) & (ys < SIDE - 2) & (time <= steps)
    traced = _until_false(free)
    return _cells(xs, ys, traced), jnp.stack([xs, ys])[:, steps - 1], traced.sum() == steps


def _ladder(grid: Array, x: Array, y: Array, draw: Draws) -> tuple[Array, Array, Array]:
    """The cells of a ladder, its top row, and whether there is room for it."""
    top = y + 5 + draw(10)
    cells = (x == COLUMNS) & (y <= ROWS) & (top >= ROWS)
    blocked = (grid != EMPTY) | (_beside(grid, -1, 0) == LADDER) | (_beside(grid, 1, 0) == LADDER)
    return cells, top, ~(cells & blocked).any() & ~is_crate(tile_at(grid, x, y - 1))


def _platform(site: Site, x: Array, y: Array, heading: Array, draw: Draws) -> Site:
    """A ledge from (x, y) on, with its crates, its walker and its anchors."""
    grid, place, length = site.grid, np.arange(LONGEST), 2 + draw(10)
    xs = x + heading * (1 + place)
    laid = _until_false((tile_at(grid, xs, y) == EMPTY) & (place < length))
    along = (COLUMNS - x) * heading
    ledges = jnp.array([world.LEFT_LEDGE, world.RIGHT_LEDGE], jnp.uint8)
    near, far = jnp.where(heading > 0, ledges, ledges[::-1])
    tiles = jnp.where(along == 0, near, jnp.where(along == length, far, world.SURFACE))
    grid = jnp.where(
        (y == ROWS) & (along >= 0) & (along <= laid.sum()) & (grid == EMPTY), tiles, grid
    )

    stores = laid & (((xs + 5 * (y + draw(20))) // 5) % 4 == 0)
    grid, piles = _pile_crates(grid, xs, y + 1, stores, draw.bits())
    free = laid & ~stores & (place > 0) & (place < length - 1)
    home = xs[jnp.sum(jnp.cumsum(free) <= draw(free.sum()))]
    walker = jnp.stack([home, y + 1, free.sum() > 1])
    above, on_piles = jnp.broadcast_arrays(xs, y + 1, laid), (xs, y + 1 + piles, piles > 0)
    anchors = jnp.concatenate([jnp.stack(above, axis=1), jnp.stack(on_piles, axis=1)])
    anchors = jnp.pad(anchors, [(0, SIDE - 2 - len(anchors)), (0, 0)])
    return site._replace(
        grid=grid,
        anchors=jnp.where(_is(1 + site.built, site.anchors), anchors, site.anchors),
        walkers=jnp.where(_is(site.built, site.walkers), walker, site.walkers),
        built=site.built + 1,
    )


def _pile_crates(
    grid: Array, xs: Array, base: Array, stores: Array, seed: Array
) -> tuple[Array, Array]:
    """Grow piles a row at a time. Returns the grid, and the height of each pile."""

    def grow(loop: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        grid, y, growing, piles = loop
        draw, sides = Draws(seed, y), tile_at(grid, xs + np.array([[-1], [1]]), y)
        urge = 2 + is_crate(sides).sum(0) - (sides == LADDER).sum(0)
        shortfall = draw(4, LONGEST) - urge + is_solid(tile_at(grid, xs, y + 1))
        growing &= (tile_at(grid, xs, y) == EMPTY) & (y < SIDE - 2)
        grown = [jnp.bool_(False)]
        for can, short in zip(growing, shortfall, strict=True):
            grown.append(can & (short < grown[-1]))  # the crate just laid is a neighbour too
        growing = jnp.stack(grown[1:])
        crates = (world.CRATE + draw(world.CRATE_LOOKS, SIDE)).astype(jnp.uint8)
        laid = (y == ROWS) & ((xs[:, None] == COLUMNS) & growing[:, None]).any(0)
        return jnp.where(laid, crates, grid), y + 1, growing, piles + growing

    start = grid, base, stores, jnp.zeros(LONGEST, jnp.int32)
    grid, _, _, piles = jax.lax.while_loop(lambda loop: loop[2].any(), grow, start)
    return grid, piles


def _coins(site: Site) -> Array:
    """Anchors with room around them and three tiles beneath. No two coins touch."""
    x, y, live = site.anchors[1:, : 2 * LONGEST].reshape(-1, 3).T
    fits = _cells(x, y, live > 0) & (ROWS > 2) & (_beside(site.grid, 0, 1) == EMPTY)
    for dx in (-1, 0, 1):
        under = _beside(site.grid, dx, -1)
        fits &= (_beside(site.grid, dx, 0) == EMPTY) & (is_solid(under) | is_crate(under))
    last_gap = jax.lax.cummax(jnp.where(fits, 0, COLUMNS), axis=1)
    return fits & ((COLUMNS - last_gap) % 2 == 1)


def _beside(grid: Array, dx: int, dy: int) -> Array:
    """At each cell, the tile that lies (dx, dy) from it."""
    return jnp.roll(grid, (-dy, -dx), (0, 1))


def _cells(xs: Array, ys: Array, wanted: Array) -> Array:
    """A grid that is true at the wanted ones of these places."""
    rows, columns = (ys == ROWS) & wanted, xs[:, None] == COLUMNS
    return rows.astype(jnp.float32) @ columns.astype(jnp.float32) > 0


def _until_false(flags: Array) -> Array:
    return jnp.cumsum(~flags) == 0


def _is(index: Array, table: Array) -> Array:
    return (np.arange(len(table)) == index).reshape(-1, *[1] * (table.ndim - 1))
