"""The art of tiles, monsters and the agent. A unit is one tile, and everything faces right."""

import math
from random import Random

from canter.envs.coinrun import world
from canter.envs.coinrun.canvas import Canvas, Colour, darker, lighter

PHASES = 10  # frames in a tile's animation
POSES = STAND, STRIDE, OTHER_STRIDE, LEAP, CROUCH, CLIMB = range(6)
INK = "#1d1a26"
GROUND_COLOURS = [  # the top, and what lies under it
    ("#b9824a", "#8a5a32"),  # dirt
    ("#6cc23a", "#b5814c"),  # grass
    ("#c58ae0", "#7f6a9e"),  # planet
    ("#f6dc8e", "#dcae62"),  # sand
    ("#f4fbff", "#9db8cf"),  # snow
    ("#aab4b8", "#69737a"),  # stone
]
SKIN_COLOURS = ["#f0dcb4", "#58a6f2", "#5fd69a", "#f58fb8", "#ffd03b"]
WALKER_COLOURS = [
    "#3fbf3a", "#e0362c", "#9a8f9e", "#2f6fe0", "#e9902a",
    "#a03fd6", "#f26fae", "#27b5a6", "#c9d12b",
]  # fmt: skip


def tile(art: Canvas, kind: int, ground: int, phase: int) -> None:
    if world.SURFACE <= kind <= world.RIGHT_LEDGE:
        _ground(art, kind, ground)
    elif kind in (world.LAVA, world.LAVA_TOP):
        _lava(art, kind == world.LAVA_TOP, phase / PHASES)
    elif kind == world.LADDER:
        for y in (0.17, 0.67):
            art.box(0.1, y, 0.8, 0.16, "#d9a45f")
        for x in (0.08, 0.76):
            art.box(x, 0, 0.16, 1, "#a06c35")
    elif kind == world.COIN:
        spin = 0.8 + 0.2 * math.cos(2 * math.pi * phase / PHASES)
        art.oval(0.5, 0.5, 0.42 * spin, "#c98a00", 0.42)
        art.oval(0.5, 0.5, 0.35 * spin, "#ffdb1f", 0.35)
        art.star(0.5, 0.5, (0.22 * spin, 0.1), 5, "#fff6b0")
    elif kind == world.SAW:
        turn = -phase * 4 * math.pi / 8 / PHASES
        art.star(0.5, 0.48, (0.56, 0.38), 8, "#39404a", turn)
        art.star(0.5, 0.48, (0.46, 0.32), 8, "#d5dce2", turn)
        art.oval(0.5, 0.48, 0.2, "#8a949e")
        art.oval(0.5, 0.48, 0.1, "#c4281c")
    elif kind >= world.CRATE:
        _crate(art, kind - world.CRATE)


def _ground(art: Canvas, kind: int, ground: int) -> None:
    (top, body), random = GROUND_COLOURS[ground], Random(ground)
    art.box(0, 0, 1, 1, body)
    if ground == 5:  # stone is laid in courses
        for x, y in [(0.02, 0.53), (-0.48, 0.03), (0.52, 0.03)]:
            art.box(x, y, 0.94, 0.44, lighter(body, 0.12), 0.06)
    for index in range(5):
        x, y, size = (0.15 + 0.7 * random.random() for _ in range(3))
        art.oval(x, y, 0.1 * size + 0.02, (darker, lighter)[index % 2](body, 0.16))
    if kind == world.INTERIOR:
        return
    for colour, drop in ((darker(top, 0.25), 0.07), (top, 0)):
        art.box(0, 0.72 - drop, 1, 0.28 + drop, colour)
        for x in (1 / 6, 1 / 2, 5 / 6):
            if ground == 1:  # blades of grass
                art.shape(
                    [(x - 0.17, 0.74 - drop), (x + 0.17, 0.74 - drop), (x, 0.56 - drop)], colour
                )
            elif ground != 5:
                art.oval(x, 0.73 - drop, 0.17, colour, 0.06 + 0.02 * ground)
    art.box(0, 0.94, 1, 0.06, lighter(top))
    if kind != world.SURFACE:
        edge = float(kind == world.RIGHT_LEDGE)
        art.shape([(edge, 0.6), (edge, 0), (abs(edge - 0.7), 0)], (0, 0, 0, 0))


def _lava(art: Canvas, top: bool, shift: float) -> None:
    for colour, level in (("#ffc933", 0.86), ("#f4511e", 0.68)):
        wave = [(x / 20, level + 0.1 * math.sin(2 * math.pi * (x / 20 - shift))) for x in range(21)]
        art.shape([(0, 0), *(wave if top else [(0, 1), (1, 1)]), (1, 0)], colour)
    for x in (shift - 1, shift):
        art.oval(x + 0.3, 0.3, 0.11, "#ff8f2b")
        art.oval(x + 0.8, 0.48, 0.06, "#ffb13b")


def _crate(art: Canvas, look: int) -> None:
    wood = ["#c98f4a", "#b9773b", "#d6a45e", "#c2823f"][look]
    art.box(0, 0, 1, 1, darker(wood, 0.45), 0.06)
    art.box(0.05, 0.05, 0.9, 0.9, wood, 0.04)
    art.box(0.18, 0.18, 0.64, 0.64, darker(wood, 0.22))
    if look < 2:
        art.line([(0.16, 0.16), (0.84, 0.84)], 0.15, wood)
    if look == 0:
        art.line([(0.16, 0.84), (0.84, 0.16)], 0.15, wood)
    if look == 2:
        for y in (0.33, 0.55):
            art.box(0.18, y, 0.64, 0.12, wood)
    if look == 3:
        art.shape([(0.22, 0.26), (0.78, 0.26), (0.5, 0.78)], "#f3e3b5")
        art.box(0.47, 0.36, 0.07, 0.24, INK)


def monster_colour(look: int) -> Colour:
    return "#f2c318" if look == world.FLYER else WALKER_COLOURS[look]


def monster(art: Canvas, look: int, frame: int) -> None:
    colour, bob = monster_colour(look), 0.05 * frame
    rim, eye = darker(colour, 0.55), (0.72, 0.45)

    def blob(x: float, y: float, rx: float, ry: float, fill: Colour = colour) -> None:
        art.oval(x, y, rx, rim, ry)
        art.oval(x, y, rx - 0.05, fill, ry - 0.05)

    if look in (1, 2, 5, 7):
        for x in (0.2, 0.45, 0.7):
            art.line([(x, 0.25), (x + 0.12 - 4 * bob, 0)], 0.1, INK)
    if look == 0:  # a slime
        blob(0.5, 0.25, 0.5 - bob, 0.5 + bob)
        art.oval(0.32, 0.52, 0.1, lighter(colour, 0.6), 0.06)
    elif look == 1:  # a ladybird
        blob(0.78, 0.38, 0.22, 0.22, INK)
        blob(0.4, 0.46, 0.4, 0.33)
        for x, y in ((0.22, 0.45), (0.42, 0.62), (0.52, 0.36)):
            art.oval(x, y, 0.07, INK)
        eye = (0.86, 0.42)
    elif look == 2:  # a mouse
        art.line([(0.15, 0.35), (0.03, 0.55), (0.08, 0.8)], 0.06, "#e89aa8")
        blob(0.53, 0.4, 0.46, 0.29)
        blob(0.55, 0.74, 0.17, 0.19, "#e89aa8")
    elif look == 3:  # a block of jelly
        art.box(0.04, 0, 0.92, 0.88 - bob, rim, 0.15)
        art.box(0.1, 0.05, 0.8, 0.77 - bob, colour, 0.12)
        art.box(0.5, 0.2, 0.34, 0.1, "white")
        eye = (0.68, 0.56)
    elif look == 4:  # a snail
        blob(0.5, 0.12, 0.5, 0.14, "#f3dfa8")
        blob(0.84, 0.4 + bob, 0.15, 0.3, "#f3dfa8")
        blob(0.38, 0.5, 0.36, 0.36)
        blob(0.4, 0.48, 0.17, 0.17, lighter(colour))
        eye = (0.85, 0.58 + bob)
    elif look == 5:  # an urchin
        art.star(0.5, 0.52, (0.5, 0.3), 9, rim, 4 * bob)
        blob(0.5, 0.5, 0.36, 0.34)
        eye = (0.62, 0.52)
    elif look == 6:  # a worm
        for index, x in enumerate((0.16, 0.36, 0.56, 0.78)):
            blob(x, 0.22 + 0.14 * ((index + frame) % 2) + 0.04 * index, 0.2, 0.23 + 0.02 * index)
        eye = (0.82, 0.48)
    elif look == 7:  # a horned beetle
        art.shape([(0.7, 0.45), (0.92, 0.35), (0.98, 0.92)], "#f5f0e0")
        blob(0.46, 0.44, 0.45, 0.31)
        art.line([(0.52, 0.2), (0.52, 0.7)], 0.05, rim)
    elif look == 8:  # a frog
        blob(0.26, 0.16, 0.26, 0.16 + bob)
        blob(0.56, 0.36 + bob, 0.42, 0.32)
        blob(0.7, 0.68 + bob, 0.18, 0.18)
        eye = (0.72, 0.68 + bob)
    else:  # a wasp
        art.oval(0.38, 0.8 - 2 * bob, 0.24, "#d8f1ff", 0.19 - bob)
        art.shape([(0, 0.38), (0.2, 0.5), (0.2, 0.28)], INK)
        blob(0.55, 0.4, 0.43, 0.3)
        for x in (0.28, 0.48):
            art.box(x, 0.16, 0.1, 0.48, INK, 0.04)
        eye = (0.78, 0.45)
    _eye(art, *eye, 0.1)


def agent(art: Canvas, skin: int, pose: int) -> None:
    """An explorer in a helmet, on a canvas two tiles high."""
    colour, drop = SKIN_COLOURS[skin], 0.35 * (pose == CROUCH)
    rim, swing = darker(colour, 0.55), {STRIDE: 0.2, OTHER_STRIDE: -0.12, LEAP: 0.25}.get(pose, 0)
    for hip, way in ((0.36, -1), (0.64, 1)):
        foot = hip + way * swing, 0.07 + 0.14 * (pose == LEAP)
        art.line([(hip, 0.4), foot], 0.2, rim)
        art.oval(foot[0] + 0.04, foot[1], 0.14, INK, 0.08)
    art.box(0.18, 0.25 - drop / 2, 0.64, 0.62 - drop / 2, rim, 0.18)
    art.box(0.23, 0.3 - drop / 2, 0.54, 0.52 - drop / 2, colour, 0.14)
    art.star(0.52, 0.52 - drop * 0.7, (0.11, 0.05), 3 + skin, "white")
    hand = (0.95 if pose in (LEAP, CLIMB) else 0.45) - drop * 0.7
    for shoulder, way in ((0.22, -1), (0.78, 1)):
        art.line([(shoulder, 0.7 - drop), (shoulder + 0.15 * way, hand)], 0.15, rim)
    head = 1.18 - drop
    for x in [(), (0.5,), (0.28, 0.72), (0.35,), (0.25, 0.5, 0.75)][skin]:  # aerials
        art.line([(0.5, head), (x, head + 0.58)], 0.06, rim)
        art.oval(x, head + 0.58, 0.08, colour)
    art.oval(0.5, head, 0.48, "#f4fbff", 0.46)
    art.oval(0.5, head, 0.41, rim, 0.39)
    art.oval(0.5, head, 0.37, colour, 0.35)
    if pose != CLIMB:
        for x in (0.48, 0.72) if skin != 1 else (0.62,):
            _eye(art, x, head + 0.04, 0.11 if skin != 1 else 0.16)
        art.box(0.5, head - 0.21, 0.22, 0.05, rim)


def _eye(art: Canvas, x: float, y: float, size: float) -> None:
    art.oval(x, y, size, "white")
    art.oval(x + 0.3 * size, y, 0.55 * size, INK)
