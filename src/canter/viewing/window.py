"""A window with the picture, the episode's rewards under it, and the keys that are held."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from canter.core.errors import SettingError
from canter.core.extras import require

PANEL, SHOWN_REWARDS = 96, 200  # pixels, steps
PAPER, INK, LINE, ZERO = "#20262e", "#e8ecf1", "#f0a050", "#566070"


class Closed(Exception):
    """The person closed the window."""


class Window:
    def __init__(self, title: str, fps: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = pygame = require("pygame", "play")
        chosen = "SDL_VIDEODRIVER" in os.environ
        try:
            pygame.display.init()
            seen = chosen or pygame.display.get_driver() not in ("offscreen", "dummy")
        except pygame.error:
            seen = False
        if not seen:
            pygame.display.quit()
            raise SettingError(
                "There is no display for a window. Write a file with --out FILE.gif."
            )
        pygame.font.init()
        self._title, self._fps, self._clock = title, fps, pygame.time.Clock()
        self._font, self._screen = pygame.font.Font(None, 22), None
        self._held: set[str] = set()
        self._tapped: set[str] = set()

    def show(self, picture: np.ndarray, caption: str, rewards: Sequence[float]) -> None:
        pygame, (rows, columns) = self._pygame, picture.shape[:2]
        size = max(columns, 400), rows + PANEL
        if self._screen is None or self._screen.get_size() != size:
            self._screen = pygame.display.set_mode(size)
            pygame.display.set_caption(self._title)
        screen: Any = self._screen
        screen.fill(PAPER)
        screen.blit(
            pygame.surfarray.make_surface(picture.swapaxes(0, 1)), ((size[0] - columns) // 2, 0)
        )
        screen.blit(self._font.render(caption, True, INK), (8, rows + 8))
        values = np.array([0.0, *rewards[-SHOWN_REWARDS:]])
        heights = size[1] - 8 - (values - values.min()) / (np.ptp(values) or 1) * (PANEL - 42)
        pygame.draw.line(screen, ZERO, (8, heights[0]), (size[0] - 8, heights[0]))
        if len(values) > 2:
            across = 8 + np.arange(len(values) - 1) * (size[0] - 16) / SHOWN_REWARDS
            pygame.draw.lines(
                screen, LINE, False, np.column_stack([across, heights[1:]]).tolist(), 2
            )
        self.wait()

    def wait(self) -> None:
        """Let one frame's time pass. Raises `Closed`."""
        pygame = self._pygame
        pygame.display.flip()
        self._clock.tick(self._fps)
        for event in pygame.event.get():
            name = (
                pygame.key.name(event.key) if event.type in (pygame.KEYDOWN, pygame.KEYUP) else ""
            )
            if event.type == pygame.QUIT or name == "escape":
                raise Closed
            if event.type == pygame.KEYDOWN:
                self._held.add(name)
                self._tapped.add(name)
            elif event.type == pygame.KEYUP:
                self._held.discard(name)

    def keys(self) -> set[str]:
        """Those that are down, and those that were tapped since the last call."""
        keys, self._tapped = self._held | self._tapped, set()
        return keys

    def key_name(self, key: str | int) -> str:
        """The one spelling of a key's name or code."""
        try:
            code = key if isinstance(key, int) else self._pygame.key.key_code(key)
        except ValueError:
            raise SettingError(
                f"There is no key {key!r}. Use names like left, space or a."
            ) from None
        return self._pygame.key.name(code)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pygame.display.quit()
