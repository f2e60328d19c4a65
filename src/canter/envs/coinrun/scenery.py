"""The backgrounds. A unit is one pixel of a 64x64 frame, and the ground hides the lowest 30."""

import math
from collections.abc import Callable
from random import Random

from canter.envs.coinrun.canvas import Canvas, Colour, blend, darker, hsv, lighter
from canter.envs.coinrun.world import BACKGROUNDS

EXTENT = 192  # a frame, and as far as a background scrolls while the agent crosses the world


class Scene:
    """One background. Its index fixes its kind, its colours and where everything lies."""

    def __init__(self, art: Canvas, index: int) -> None:
        self.art, self._random = art, Random(index)
        # The two halves, which held-out themes keep apart, share no kind of scene.
        half, place = divmod(index, BACKGROUNDS // 2)
        self.variant, kind = divmod(place, 5)
        kinds: list[list[Callable[[], None]]] = [
            [self.meadow, self.mountains, self.desert, self.city, self.cavern],
            [self.forest, self.space, self.reef, self.toadstools, self.castles],
        ]
        kinds[half][kind]()

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self._random.random()

    def scattered(
        self, count: int, low: float = 30, high: float = EXTENT
    ) -> list[tuple[float, float]]:
        """Places from left to right, about evenly apart."""
        return [
            ((i + self.between(0, 1)) * EXTENT / count, self.between(low, high))
            for i in range(count)
        ]

    def sky(self, low: Colour, high: Colour) -> None:
        self.low = low
        for y in range(0, EXTENT, 2):
            self.art.box(0, y, EXTENT, 2, blend(low, high, min(max((y - 30) / 70, 0), 1)))

    def daylight(self) -> None:
        """Noon, sunset, night or an odd dawn, by the variant."""
        low, high = [(0.53, 0.2, 1), (0.1, 0.55, 1), (0.68, 0.5, 0.4), (0.95, 0.25, 1)], [
            (0.58, 0.6, 0.95), (0.92, 0.55, 0.75), (0.65, 0.8, 0.13), (0.45, 0.45, 0.85),
        ]  # fmt: skip
        turn = self.between(-0.05, 0.05)
        self.sky(*(hsv(h + turn, s, v) for h, s, v in (low[self.variant], high[self.variant])))
        if self.variant == 2:
            self.stars(150)
        x, y = self.between(15, 90), self.between(58, 80)
        self.art.oval(x, y, 7, lighter(self.low, 0.35))
        self.art.oval(x, y, 5, lighter(self.low, 0.85))
        for x, y in self.scattered(8, 54, 85) + self.scattered(16, 85):
            for dx, size in ((-5, 2.5), (0, 4), (5, 3)):
                self.art.oval(x + dx, y + size / 2, size * 1.3, lighter(self.low, 0.45), size * 0.7)

    def stars(self, count: int) -> None:
        for x, y in self.scattered(count, 0):
            self.art.oval(x, y, self.between(0.2, 0.7), hsv(self.between(0, 1), 0.2, 1))

    def hazy(self, colour: Colour, distance: float) -> Colour:
        return blend(darker(colour, 0.5 * (self.variant == 2)), self.low, distance)

    def ridge(self, height: float, swell: float, colour: Colour) -> Callable[[float], float]:
        waves = [(self.between(0.03, 0.07) * n, self.between(0, 7), swell / n) for n in (1, 2.3)]

        def top(x: float) -> float:
            return height + sum(size * math.sin(rate * x + phase) for rate, phase, size in waves)

        self.art.shape([(0, 0), *((x, top(x)) for x in range(EXTENT + 1)), (EXTENT, 0)], colour)
        return top

    def peak(self, x: float, y: float, width: float, height: float, colour: Colour) -> None:
        self.art.shape([(x - width, y), (x, y + height), (x + width, y)], colour)
        self.art.shape([(x + width / 4, y), (x, y + height), (x + width, y)], darker(colour, 0.12))

    def meadow(self) -> None:
        self.daylight()
        hue = self.between(0.15, 0.4)
        for height, distance in ((46, 0.6), (38, 0.4), (30, 0.2)):
            top = self.ridge(height, 4, self.hazy(hsv(hue, 0.65, 0.7), distance))
            for x, size in self.scattered(9, 2, 4):
                self.art.box(x - 0.6, top(x) - 1, 1.2, 5, self.hazy("#6b4a2b", distance))
                self.art.oval(x, top(x) + 3 + size, size, self.hazy(hsv(hue, 0.8, 0.5), distance))

    def mountains(self) -> None:
        self.daylight()
        rock = hsv(self.between(0.55, 0.8), 0.35, 0.5)
        for low, high, distance in ((55, 75, 0.6), (42, 58, 0.3)):
            for x, height in self.scattered(7, low, high):
                self.peak(x, 0, height * 0.8, height, self.hazy(rock, distance))
                self.peak(x, height - 8, 6.4, 8, self.hazy("#ffffff", distance / 2))

    def desert(self) -> None:
        self.daylight()
        sand = hsv(self.between(0.04, 0.13), 0.55, 0.9)
        for x, height in self.scattered(4, 18, 28):
            self.peak(x, 34, height, height, self.hazy(darker(sand, 0.15), 0.3))
        self.ridge(39, 2.5, self.hazy(sand, 0.35))
        top, green = self.ridge(32, 2.5, self.hazy(sand, 0.1)), self.hazy("#3f8a4a", 0.2)
        for x, height in self.scattered(7, 7, 12):
            y = top(x) + height / 2
            self.art.box(x - 1, top(x) - 2, 2, height + 2, green, 1)
            self.art.line([(x - 3, y + 3), (x - 3, y), (x + 3, y), (x + 3, y + 2)], 1.3, green)

    def city(self) -> None:
        self.daylight()
        for low, high, distance in ((50, 78, 0.65), (36, 60, 0.3)):
            for x, height in self.scattered(16, low, high):
                wall = self.hazy(hsv(self.between(0.5, 1.1), 0.3, 0.4), distance)
                self.art.box(x - 5, 0, 10, height, wall)
                for y in range(round(height) - 4, 8, -4):
                    glass = blend(wall, "#ffe9a0", self.between(0, 1) ** 2 * (1 - distance))
                    self.art.box(x - 3.5 + y % 3 * 2.5, y, 2, 2, glass)

    def cavern(self) -> None:
        hue = self.between(0, 1)
        self.sky(hsv(hue, 0.5, 0.38), hsv(hue + 0.1, 0.6, 0.12))
        for shade in (0.3, 0.2):
            for x, height in self.scattered(14, 35, 60):
                self.peak(x, 0, 9, height, hsv(hue, 0.45, shade))
                self.peak(x + 7, EXTENT, 14, height - EXTENT + 12, hsv(hue + 0.05, 0.45, shade))
        for x, y in self.scattered(45, 20):
            self.art.star(x, y, (self.between(1.5, 3), 1), 2, hsv(hue + 0.4, 0.55, 0.85))

    def forest(self) -> None:
        self.daylight()
        hue = self.between(0.02, 0.45)
        for low, high, distance in ((55, 75, 0.65), (45, 62, 0.4), (34, 48, 0.15)):
            green = self.hazy(hsv(hue, 0.7, 0.45), distance)
            self.art.box(0, 0, EXTENT, low - 22, green)
            for x, height in self.scattered(16, low, high):
                for tier in range(4):
                    self.peak(x, height - 9 - 5 * tier, 3.5 + 1.5 * tier, 9, green)

    def space(self) -> None:
        hue = self.between(0.5, 1)
        self.sky(hsv(hue, 0.75, 0.35), hsv(hue - 0.15, 0.9, 0.08))
        self.stars(300)
        for x, y in self.scattered(4, 42, 75) + self.scattered(6, 80):
            size, colour = self.between(3, 10), hsv(self.between(0, 1), 0.5, 0.8)
            self.art.oval(x, y, size, darker(colour, 0.45))
            self.art.oval(x - size / 8, y + size / 8, size * 0.82, colour)
            if size > 7:
                rim = [(x - 1.6 * size, y - size / 2), (x + 1.6 * size, y + size / 3)]
                self.art.line(rim, 1, lighter(colour, 0.5))

    def reef(self) -> None:
        hue = self.between(0.42, 0.62)
        self.sky(hsv(hue + 0.04, 0.85, 0.45), hsv(hue, 0.55, 0.9))
        for x, height in self.scattered(22, 38, 66):
            weed = blend(hsv(self.between(0.2, 0.45), 0.8, 0.65), self.low, 0.4)
            self.art.line(
                [(x + 1.5 * math.sin(y / 3 + x), y) for y in range(int(height))], 1.6, weed
            )
        self.ridge(30, 3, darker(self.low))
        for x, y in self.scattered(30):
            self.art.oval(x, y, self.between(0.6, 1.5), lighter(self.low, 0.55))
        for x, y in self.scattered(22, 40):
            fish = blend(hsv(self.between(-0.1, 0.15), 0.6, 1), self.low, 0.35)
            self.art.oval(x, y, 2.4, fish, 1.3)
            self.art.shape([(x - 1.5, y), (x - 4, y + 1.5), (x - 4, y - 1.5)], fish)

    def toadstools(self) -> None:
        hue = self.between(0, 1)
        self.sky(hsv(hue, 0.25, 1), hsv(hue + 0.12, 0.5, 0.85))
        for low, high, distance in ((80, 170, 0.75), (52, 72, 0.55), (37, 52, 0.25)):
            for x, height in self.scattered(8, low, high):
                cap = hsv(hue + self.between(0.3, 0.7), 0.7, 0.85)
                self.art.box(x - 1.5, 0, 3, height, blend("#f5ecd7", self.low, distance))
                self.art.oval(x, height, 9, blend(cap, self.low, distance), 4)
                for dx, dy in ((-4.5, 0), (0, 1.7), (4, -0.5)):
                    self.art.oval(x + dx, height + dy, 1.2, blend("#ffffff", self.low, distance))

    def castles(self) -> None:
        self.daylight()
        self.ridge(46, 5, self.hazy("#5f7f6a", 0.6))
        stone, roof = self.hazy("#8d8796", 0.3), self.hazy(hsv(self.between(0, 1), 0.6, 0.7), 0.3)
        self.art.box(0, 0, EXTENT, 38, darker(stone, 0.12))
        for left in range(0, EXTENT, 5):
            self.art.box(left, 37, 3, 3, darker(stone, 0.12))
        for x, height in self.scattered(8, 44, 64):
            self.art.box(x - 4, 0, 8, height, stone)
            self.peak(x, height, 5.5, 9, roof)
            self.art.box(x - 1, height - 7, 2, 4, darker(stone, 0.6), 1)
