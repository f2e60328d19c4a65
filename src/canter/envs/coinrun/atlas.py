"""All the art as arrays. A pixel is one uint32: red in its low byte, then green, blue and alpha."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from canter.envs.coinrun import sprites, world
from canter.envs.coinrun.canvas import Canvas, blend
from canter.envs.coinrun.scenery import EXTENT, Scene

TILE = 5  # pixels in a 64x64 frame
DRAWN = 80  # pixels to a tile before sprites are shrunk, which smooths their edges
TRAIL = 2  # tiles that a monster's trail reaches behind it


class Atlas(NamedTuple):
    """Sprites are indexed by what they show, then by row and column."""

    tiles: Any  # [ground, phase, tile]
    monsters: Any  # [look, frame, heads left]; with room for a trail on either side
    agents: Any  # [skin, pose, faces left]


@cache
def atlas(zoom: int) -> Atlas:
    size = TILE * zoom

    def drawn(paint: Callable[..., None], *which: int, height: int = 1) -> np.ndarray:
        art = Canvas(1, height, DRAWN)
        paint(art, *which)
        return art.pixels(DRAWN // size)

    @cache
    def tile(kind: int, ground: int, phase: int) -> np.ndarray:
        if kind <= world.RIGHT_LEDGE:  # ground does not move, and nothing else has a theme
            return tile(kind, ground, 0) if phase else drawn(sprites.tile, kind, ground, 0)
        return tile(kind, 0, phase) if ground else drawn(sprites.tile, kind, 0, phase)

    def monster(look: int, frame: int) -> np.ndarray:
        body = drawn(sprites.monster, look, frame)
        middle = np.abs(np.arange(size) + 0.5 - 0.6 * size) < 0.2 * size
        opacity = middle[:, None] * np.linspace(0, 0.35, TRAIL * size)
        colour = [*blend(sprites.monster_colour(look), (255, 255, 255), 0.5), 255]
        trail = (opacity[..., None] * colour).astype(np.uint8)
        return _both_ways(np.hstack([trail, body, 0 * trail]))

    return Atlas(
        _table(lambda g, p, t: tile(t, g, p), world.GROUNDS, sprites.PHASES, world.TILES),
        _table(monster, world.FLYER + 1, 2),
        _table(
            lambda *which: _both_ways(drawn(sprites.agent, *which, height=2)),
            world.SKINS,
            len(sprites.POSES),
        ),
    )


@lru_cache(2)
def background(index: int, zoom: int) -> np.ndarray:
    art = Canvas(EXTENT, EXTENT, 2 * zoom)
    Scene(art, index)
    return _packed(art.pixels(2))


@cache
def backgrounds() -> np.ndarray:
    return np.stack([background(index, 1) for index in range(world.BACKGROUNDS)])


def _both_ways(sprite: np.ndarray) -> np.ndarray:
    return np.stack([sprite, sprite[:, ::-1]])


def _table(make: Callable[..., np.ndarray], *counts: int) -> np.ndarray:
    made = _packed(np.stack([make(*which) for which in np.ndindex(counts)]))
    return made.reshape(*counts, *made.shape[1:])


def _packed(rgba: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]
