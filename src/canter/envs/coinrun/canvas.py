"""Drawing in units of one's own, with y pointing up, at any resolution."""

import colorsys
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

Colour = Any  # whatever Pillow takes: "#rrggbb", or three or four bytes
Point = tuple[float, float]


def hsv(hue: float, saturation: float, value: float) -> Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def blend(first: Colour, second: Colour, share: float) -> Colour:
    a, b = (np.array(ImageColor.getrgb(c) if isinstance(c, str) else c) for c in (first, second))
    return tuple(round(part) for part in a + share * (b - a))


def darker(colour: Colour, share: float = 0.3) -> Colour:
    return blend(colour, (10, 5, 20), share)


def lighter(colour: Colour, share: float = 0.3) -> Colour:
    return blend(colour, (255, 255, 255), share)


class Canvas:
    """Starts clear. `scale` is pixels to a unit."""

    def __init__(self, width: float, height: float, scale: float) -> None:
        self._image = Image.new("RGBA", (round(width * scale), round(height * scale)))
        self._pen, self._height, self._scale = ImageDraw.Draw(self._image), height, scale

    def box(
        self, x: float, y: float, width: float, height: float, colour: Colour, radius: float = 0
    ) -> None:
        corners = self._corners(x, y, x + width, y + height)
        self._pen.rounded_rectangle(corners, round(radius * self._scale), colour)

    def oval(self, x: float, y: float, rx: float, colour: Colour, ry: float | None = None) -> None:
        self._pen.ellipse(self._corners(x - rx, y - (ry or rx), x + rx, y + (ry or rx)), colour)

    def shape(self, points: Iterable[Point], colour: Colour) -> None:
        self._pen.polygon([self._pixel(*point) for point in points], colour)

    def line(self, points: Iterable[Point], width: float, colour: Colour) -> None:
        pixels = [self._pixel(*point) for point in points]
        self._pen.line(pixels, colour, max(round(width * self._scale), 1), "curve")

    def star(
        self, x: float, y: float, radii: Point, teeth: int, colour: Colour, turn: float = 0
    ) -> None:
        angles = [(math.pi * (i / teeth + 0.5) + turn, radii[i % 2]) for i in range(2 * teeth)]
        self.shape([(x + r * math.cos(a), y + r * math.sin(a)) for a, r in angles], colour)

    def pixels(self, shrink: int) -> np.ndarray:
        """RGBA bytes with premultiplied colours, each the mean of `shrink` x `shrink` pixels."""
        return np.asarray(self._image.convert("RGBa").reduce(shrink))

    def _pixel(self, x: float, y: float) -> tuple[int, int]:
        return round(x * self._scale), round((self._height - y) * self._scale)

    def _corners(self, left: float, bottom: float, right: float, top: float) -> list[int]:
        (x0, y0), (x1, y1) = self._pixel(left, top), self._pixel(right, bottom)
        return [x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)]
