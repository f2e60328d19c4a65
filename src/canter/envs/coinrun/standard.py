"""The standard game's levels: up to five sections in a row, then the coin."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.envs.coinrun import world
from canter.envs.coinrun.world import COLUMNS, ROWS, WALKERS, Draws, Level

SECTIONS, START = 5, 5
HIGHEST_RISE, WIDEST_PIT = 5, 7
LAVA, SAWS, PROWLERS = range(3)  # what fills a level's pits


class Layout(NamedTuple):
    """The plan of a level. Beyond the first two, each field has an entry for each section."""

    difficulty: Array
    hazard: Array
    left: Array  # the first column
    width: Array  # 0 for a section that is not used
    height: Array
    gap: tuple[Array, Array]  # the columns of its pit, from and until; equal if it has none
    step: tuple[Array, Array]  # the same, for the floating step in a wide pit
    lava: Array  # rows
    saw: Array  # a column, or 0
    walker: Array
    crates: tuple[Array, Array]  # [2, section]: the columns of two piles, or 0, and their heights


def lay_out(seed: Array, hardest: bool) -> Layout:
    draw, n = Draws(seed, 1), SECTIONS
    difficulty = jnp.maximum(1 + draw(3), 3 * hardest)
    used, extra = np.arange(n) < difficulty + draw(difficulty), difficulty // 3
    rise, downhill = jnp.minimum(1 + draw(4, n) + extra, HIGHEST_RISE), draw(2, n) == 1
    heights = [jnp.int32(1)]
    for up, down in zip(jnp.where(used, rise, 0), downhill, strict=True):
        falls = (heights[-1] >= 20) | ((heights[-1] >= 5) & down)
        heights.append(jnp.maximum(1, heights[-1] + jnp.where(falls, -up, up)))
    height = jnp.stack(heights[1:])
    width = jnp.where(used, 3 + draw(2 * difficulty, n) + extra, 0)
    left = START + (width * np.tri(n, k=-1, dtype=np.int32)).sum(1)

    pit = (width > WIDEST_PIT) & (height > 3) & (draw(20, n) >= difficulty)
    near, far = 1 + draw(3, 2, n)
    gap = jnp.where(pit, jnp.minimum(width - near - far, WIDEST_PIT), 0)
    margin, other = draw(2, 2, n)
    margin += jnp.where(gap == 5, 1, 2)
    span = jnp.where(gap > 4, jnp.where(gap == 7, gap - margin - 2 - other, 1 + other), 0)

    plain = used & ~pit
    chance, column = draw(10, 2, n), left + 1 + draw(width - 2, 2, n)
    saw = jnp.where(plain & (width > 3) & (chance[0] < 2 * difficulty), column[0], 0)
    walker = jnp.where(plain & (width > 3) & (chance[1] < difficulty), column[1], 0)
    pile = left + 1 + draw(width - 1, 2, n)
    pile = jnp.where(plain & (draw(2, 2, n) == 1) & (pile != saw) & (pile != walker), pile, 0)
    return Layout(
        difficulty,
        hazard=draw(3),
        left=left,
        width=width,
        height=height,
        gap=(left + near, left + near + gap),
        step=(left + near + margin, left + near + margin + span),
        lava=1 + draw(height - 3, n),
        saw=jnp.where(saw == walker, 0, saw),  # a cell holds one or the other
        walker=walker,
        crates=(pile, 1 + draw(3, 2, n)),
    )


def generate(seed: Array, hardest: bool) -> Level:
    plan, draw = lay_out(seed, hardest), Draws(seed, 2)

    def across(start: Array, stop: Array, value: Array | int = 1) -> Array:
        """For each column, the value of the section whose range holds it, or 0."""
        x = COLUMNS.reshape(-1, *[1] * start.ndim)
        found = jnp.where((start <= x) & (x < stop), value, 0)
        return found.reshape(len(x), -1).max(1).astype(jnp.int8)

    end = plan.left[-1] + plan.width[-1]
    level = across(plan.left, plan.left + plan.width, plan.height)
    level = jnp.where(end == COLUMNS, plan.height[-1], jnp.maximum(level, 1)).astype(jnp.int8)
    pit, y = across(*plan.gap) > 0, ROWS.astype(np.int8)
    ground = jnp.where(pit, 1, level)
    lava = across(*plan.gap, plan.lava * (plan.hazard == LAVA))
    pile = across(plan.crates[0], plan.crates[0] + 1, plan.crates[1])
    saw = (across(plan.saw, plan.saw + 1) > 0) | (pit & (plan.hazard == SAWS))
    looks = (draw(256, world.SIDE).astype(jnp.uint8) >> (y % 4 * 2).astype(np.uint8)) % 4
    layers = [
        ((y < ground - 1) | (end + 1 == COLUMNS), world.INTERIOR),
        (y == ground - 1, world.SURFACE),
        ((across(*plan.step) > 0) & (y == level - 1), world.SURFACE),
        (y < lava, world.LAVA),
        (y == lava, world.LAVA_TOP),
        (saw & (y == ground), world.SAW),
        ((y >= ground) & (y < ground + pile), world.CRATE + looks),
        ((end == COLUMNS) & (y == ground), world.COIN),
    ]
    grid = jnp.uint8(world.EMPTY)
    for where, tile in reversed(layers):
        grid = jnp.where(where, tile, grid)
    grid = world.boxed(grid)

    # A section has a slot for each cell of the widest pit, but for the two beside its walls.
    slot = np.arange(1, WIDEST_PIT - 1)[:, None]
    in_pit = (plan.hazard == PROWLERS) & (plan.gap[0] + slot < plan.gap[1])
    on_top = (plan.walker > 0) & (slot == 1)
    column = jnp.where(on_top, plan.walker, plan.gap[0] + slot).ravel()
    row, wanted = jnp.where(on_top, plan.height, 1).ravel(), (in_pit | on_top).ravel()
    monsters = world.place_monsters(grid, column, row, draw(WALKERS, len(row)), wanted)
    return Level(grid, jnp.int32(1), jnp.int32(1), monsters)
