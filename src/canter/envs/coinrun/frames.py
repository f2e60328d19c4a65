"""Drawing what the agent sees. The camera is centred on it, and moves by whole pixels."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from canter.core.device import tracing_for_cpu
from canter.envs.coinrun import sprites, world
from canter.envs.coinrun.atlas import TILE, TRAIL, atlas
from canter.envs.coinrun.physics import JUMP, TOP_SPEED, Body
from canter.envs.coinrun.world import Level, Monsters, Theme, tile_at

FRAME = 64
GAUGE = 13  # the side of each square that shows a velocity
PARALLAX = 0.4
WINDOW = 14  # tiles that a frame can overlap, each way
AGENT_LEFT, AGENT_FOOT = 30, 35  # where the agent's corner lies in a frame
MAZE_TILE = 7.5
MAZE_AGENT, MAZE_COIN, MAZE_WALL, MAZE_FLOOR = 0xC7FF00, 0x00FFFF, 0x969696, 0x1E1E1E


def side_view(
    level: Level, body: Body, theme: Theme, time: Array, backgrounds: Any, zoom: int
) -> Array:
    """Packed pixels, [row, column]. `backgrounds` is what the theme's index picks from."""
    art, size, side = atlas(zoom), TILE * zoom, FRAME * zoom
    # World pixels, from the left and from the top: the frame's corner, and the first tile's.
    left = _pixels(body.x * size) - AGENT_LEFT * zoom
    top = -_pixels(body.y * size) - AGENT_FOOT * zoom
    ys, columns = -(top // size) - 1 - np.arange(WINDOW), left + np.arange(side)

    # Each row of tiles is a band of strips, one tile high and one pixel wide.
    cells = tile_at(level.grid, left // size + np.arange(WINDOW)[:, None], ys)
    cells = _apart(jnp.where(ys < 0, world.INTERIOR, cells).astype(jnp.int32))
    cells = _take(cells, columns // size - left // size).T
    sheet = (theme.ground * sprites.PHASES + time % sprites.PHASES) * world.TILES

    def layer(sheets: np.ndarray, strips: Array) -> Array:
        index = _apart(strips * size)[:, None] + np.arange(size)[:, None]
        return _take(sheets.swapaxes(-1, -2).ravel(), index).ravel()

    tiles = layer(art.tiles, (sheet + cells) * size + columns % size)
    monsters = layer(art.monsters, _monster_strips(level.monsters, time, ys, columns, zoom))
    front = _apart(_cut(_over(monsters, tiles), [top % size * side], (side * side,)))

    reach = backgrounds.shape[-1] - side
    scroll = [jnp.minimum(_pixels(PARALLAX * size * place), reach) for place in (body.y, body.x)]
    back = _cut(backgrounds, [theme.background, reach - scroll[0], scroll[1]], (1, side, side))
    scene = _over(front.reshape(side, side), lax.optimization_barrier(back[0]))

    sprite = _take(art.agents.reshape(-1, 2 * size, size), _agent_sprite(body, theme, time))
    row, column = AGENT_FOOT * zoom - 2 * size, AGENT_LEFT * zoom
    band = _apart(jnp.pad(sprite, [(0, 0), (column, side - column - size)]))
    above, behind, below = jnp.split(scene, [row, row + 2 * size])
    return jnp.concatenate([above, _over(band, behind), below])


def top_view(level: Level, body: Body, zoom: int) -> Array:
    """The maze, in flat colours."""
    offset = np.rint((np.arange(FRAME * zoom) + 0.5 - FRAME * zoom / 2) / (MAZE_TILE * zoom))
    near, repeats = np.unique(offset.astype(int), return_counts=True)
    tiles = tile_at(level.grid, body.x.astype(int) + near, body.y.astype(int) - near[:, None])
    colours = jnp.where(world.is_solid(tiles), MAZE_WALL, MAZE_FLOOR)
    colours = jnp.where(tiles == world.COIN, MAZE_COIN, colours)
    colours = jnp.where((near == 0) & (near[:, None] == 0), MAZE_AGENT, colours)
    index = np.repeat(np.arange(len(near)), repeats)
    return _take(_take(colours.T.astype(jnp.uint32), index).T, index)


def with_velocity(frame: Array, body: Body, zoom: int) -> Array:
    """Two grey squares at the top left, which show vx and vy."""
    speeds = jnp.stack([body.vx / TOP_SPEED, body.vy / JUMP])
    greys = (127.5 * (1 + jnp.clip(speeds, -1, 1))).astype(jnp.uint32) * 0x010101
    square = np.arange(FRAME * zoom) // (GAUGE * zoom)
    row = _apart(jnp.where(square == 0, *greys))
    return jnp.where((square[:, None] == 0) & (square < 2), row, frame)


def as_rgb(frame: Array) -> Array:
    return (frame[..., None] >> np.array([0, 8, 16], np.uint32)).astype(jnp.uint8)


def _monster_strips(monsters: Monsters, time: Array, ys: Array, columns: Array, zoom: int) -> Array:
    """For each row of tiles and each column of pixels, which column of which sprite lies there.

    Monsters keep to whole rows, so this finds all that are in view without a loop over them.
    """
    size = TILE * zoom
    width = (2 * TRAIL + 1) * size
    column = columns - _pixels(monsters.x * size)[:, None] + TRAIL * size
    sprite = (monsters.look * 2 + time // 4 % 2) * 2 + (monsters.vx < 0)
    nearness = width - jnp.abs(2 * column + 1 - width)  # a body hides a trail
    claims = jnp.where(nearness > 0, nearness << 16 | sprite[:, None] * width + column, 0)
    in_row, claims = _apart(((monsters.y[:, None] == ys).astype(jnp.int32), claims))
    # Where there is no claim this gives strip 0, the far end of a trail, which is clear.
    return reduce(jnp.maximum, map(jnp.outer, in_row, claims, strict=True)) & 0xFFFF


def _agent_sprite(body: Body, theme: Theme, time: Array) -> Array:
    pose = jnp.where(body.vx == 0, sprites.STAND, sprites.STRIDE + time // 3 % 2)
    pose = jnp.where(body.charge == 0, pose, sprites.CROUCH)
    pose = jnp.where(body.climbing, sprites.CLIMB, jnp.where(body.vy == 0, pose, sprites.LEAP))
    return (theme.skin * len(sprites.POSES) + pose) * 2 + (body.facing < 0)


def _over(front: Array, back: Array) -> Array:
    """Lay premultiplied pixels over others. Every other byte shares one multiplication."""
    clear = 255 - (front >> 24)
    clear += clear >> 7
    red_blue, green_alpha = ((pair & 0xFF00FF) * clear for pair in (back, back >> 8))
    return front + (red_blue >> 8 & 0xFF00FF) + (green_alpha & np.uint32(0xFF00FF00))


def _pixels(length: Array) -> Array:
    return (length + 0.5).astype(jnp.int32)


def _take(table: Any, index: Any) -> Array:
    lookup = jnp.asarray(table).at[index]
    return _apart(lookup.get(mode="promise_in_bounds", wrap_negative_indices=False))


def _cut(picture: Any, corner: list[Array], shape: tuple[int, ...]) -> Array:
    """`lax.dynamic_slice`, with a corner that is found once and not for every pixel."""
    axes = tuple(range(len(shape)))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(picture, _apart(jnp.stack(corner)), numbers, shape, mode="promise_in_bounds")


def _apart(stage: Any) -> Any:
    """On a CPU each stage is a quick vector loop, but XLA would fuse them into one slow one.

    Older versions of XLA fuse across a barrier, and none across a branch.
    """
    if not tracing_for_cpu():
        return stage
    blank = partial(jax.tree.map, jnp.zeros_like)
    return lax.cond(lax.optimization_barrier(True), lambda same: same, blank, stage)
