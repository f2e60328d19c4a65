"""Pictures of the classic-control tasks, from their states."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, FINE = 600, 400, 2  # drawn FINE times larger, for smooth edges
SKY, GROUND, INK = "#f3f6fa", "#c9d6c1", "#2b3a4a"
BODY, ARM, GOAL = "#3d7ab8", "#e08a3c", "#c8403a"
Point = tuple[float, float]


class Sheet:
    """`width` units of the world, around `centre`, with y upwards."""

    def __init__(self, centre: Point, width: float) -> None:
        self._image = Image.new("RGB", (FINE * WIDTH, FINE * HEIGHT), SKY)
        self._draw, self._centre, self._scale = (
            ImageDraw.Draw(self._image),
            centre,
            FINE * WIDTH / width,
        )

    def polygon(self, points: Sequence[Point], colour: str) -> None:
        self._draw.polygon([self._pixel(point) for point in points], colour)

    def box(self, left: float, bottom: float, right: float, top: float, colour: str) -> None:
        self.polygon([(left, bottom), (right, bottom), (right, top), (left, top)], colour)

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        self._draw.circle(self._pixel(centre), radius * self._scale, colour)

    def rod(self, start: Point, end: Point, radius: float, colour: str) -> None:
        ends = [self._pixel(start), self._pixel(end)]
        self._draw.line(ends, colour, round(2 * radius * self._scale))
        for point in (start, end):
            self.disc(point, radius, colour)

    def picture(self) -> np.ndarray:
        return np.array(self._image.reduce(FINE))

    def _pixel(self, point: Point) -> Point:
        x, y = (self._scale * (at - mid) for at, mid in zip(point, self._centre, strict=True))
        return FINE * WIDTH / 2 + x, FINE * HEIGHT / 2 - y


def _reach(start: Point, angle: float, length: float) -> Point:
    """The angle is clockwise from straight up."""
    return start[0] + length * math.sin(angle), start[1] + length * math.cos(angle)


def cart_pole(x: float, angle: float, track: float) -> np.ndarray:
    sheet = Sheet((0, 0.6), 2 * track + 0.8)
    sheet.box(-4, -3, 4, -0.3, GROUND)
    for side in (-1, 1):
        sheet.rod((side * track, -0.3), (side * track, -0.55), 0.02, GOAL)
        sheet.disc((x + 0.17 * side, -0.22), 0.08, INK)
    sheet.box(x - 0.28, -0.19, x + 0.28, 0.06, BODY)
    sheet.rod((x, 0), _reach((x, 0), angle, 1), 0.04, ARM)
    sheet.disc((x, 0), 0.03, INK)
    return sheet.picture()


def pendulum(angle: float) -> np.ndarray:
    sheet, tip = Sheet((0, 0), 3.9), _reach((0, 0), -angle, 1)
    sheet.polygon([(0, 1.16), (-0.05, 1.25), (0.05, 1.25)], GOAL)
    sheet.rod((0, 0), tip, 0.05, ARM)
    sheet.disc(tip, 0.12, BODY)
    sheet.disc((0, 0), 0.04, INK)
    return sheet.picture()


def acrobot(upper: float, elbow: float) -> np.ndarray:
    sheet, joint = Sheet((0, 0), 6.6), _reach((0, 0), math.pi - upper, 1)
    sheet.rod((-4, 1), (4, 1), 0.012, GOAL)
    sheet.rod((0, 0), joint, 0.09, BODY)
    sheet.rod(joint, _reach(joint, math.pi - upper - elbow, 1), 0.09, ARM)
    for point in ((0, 0), joint):
        sheet.disc(point, 0.05, INK)
    return sheet.picture()


def mountain_car(x: float, goal: float) -> np.ndarray:
    def hill(x: float) -> Point:
        return x, 0.45 * math.sin(3 * x)

    sheet, tilt = Sheet((-0.3, 0.08), 2.0), -math.atan(1.35 * math.cos(3 * x))
    sheet.polygon([*map(hill, np.linspace(-1.35, 0.75, 100)), (0.75, -1), (-1.35, -1)], GROUND)
    top = hill(goal)[1] + 0.2
    sheet.rod(hill(goal), (goal, top), 0.005, INK)
    sheet.polygon([(goal, top), (goal + 0.1, top - 0.035), (goal, top - 0.07)], GOAL)
    wheels = [_reach(_reach(hill(x), tilt, 0.022), tilt + math.pi / 2, d) for d in (-0.045, 0.045)]
    sheet.rod(_reach(wheels[0], tilt, 0.035), _reach(wheels[1], tilt, 0.035), 0.03, BODY)
    for wheel in wheels:
        sheet.disc(wheel, 0.022, INK)
    return sheet.picture()
