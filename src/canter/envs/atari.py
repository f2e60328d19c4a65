"""Atari games with the standard preprocessing, the same through ale-py and through EnvPool.

Both are asked for raw rewards and whole games. Clipping is the learner's job, and a lost life is
read from the count of lives: their own switches for these hide the score or restart the game.
"""

import re
from typing import Annotated, Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from canter.core.errors import unknown
from canter.core.extras import require
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.seeds import derive_seed
from canter.core.settings import Count, Natural, Settings, Share
from canter.envs.pooled import EnvPool
from canter.envs.vector import Threaded

PATTERN = re.compile(r"(?:ALE/)?([A-Za-z0-9]+)-v5")
STACK = 4
Side = Annotated[int, Range(1, 1024)]


class AtariOptions(Settings):
    sticky_actions: Share = 0.25  # the chance, at each frame, that the last action repeats
    frame_size: Side | tuple[Side, Side] = 84  # or rows and columns
    grayscale: bool = True
    frame_skip: Count = 4
    noop_max: Natural = 30
    fire_on_reset: bool = True
    max_frames: Count = 108_000
    life_loss: bool = False  # whether the learner takes a lost life for an end
    full_action_space: bool = False

    def in_common(self, stack: int) -> dict[str, Any]:
        """The settings that both libraries name alike."""
        size = self.frame_size
        rows, columns = (size, size) if isinstance(size, int) else size
        return {
            "img_height": rows,
            "img_width": columns,
            "stack_num": stack,
            "repeat_action_probability": self.sticky_actions,
            "use_fire_reset": self.fire_on_reset,
            "full_action_space": self.full_action_space,
            "episodic_life": False,
        }


class Lives:
    """Reads lost lives from one step's info after another."""

    def __init__(self, wanted: bool) -> None:
        self._wanted, self._left = wanted, np.zeros(1, int)

    def __call__(self, info: dict[str, Any], first: np.ndarray) -> np.ndarray | None:
        before, self._left = np.where(first, 0, self._left), np.array(info["lives"])
        return self._left < before if self._wanted else None


def _rom_of(game: str) -> str:
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    roms = {rom.title().replace("_", ""): rom for rom in ale.roms.get_all_rom_ids()}
    if game not in roms:
        raise unknown("Atari game", game, roms, "Name one as in ALE/SpaceInvaders-v5.")
    return roms[game]


def _keys(game: str, options: AtariOptions) -> dict[str, Any]:
    """The arrows are the joystick, and space is its button."""
    env = require("ale_py", "atari").AtariEnv(
        _rom_of(game), full_action_space=options.full_action_space
    )
    meanings = (name.lower().replace("fire", "space") for name in env.get_action_meanings())
    held = ("+".join(re.findall("up|down|left|right|space", name)) or "none" for name in meanings)
    return {keys: action for action, keys in enumerate(held)}


class AleAtari(Threaded):
    def __init__(self, game: str, count: int, stack: int, options: AtariOptions) -> None:
        self._game = game, options
        envs = require("ale_py", "atari").AtariVectorEnv(
            _rom_of(game),
            count,
            grayscale=options.grayscale,
            frameskip=options.frame_skip,
            noop_max=options.noop_max,
            max_num_frames_per_episode=options.max_frames,
            reward_clipping=False,
            autoreset_mode=AutoresetMode.SAME_STEP,
            **options.in_common(stack),
        )
        self.stack, self._life_lost = stack, Lives(options.life_loss)
        super().__init__(envs, owned=True)

    def keys(self) -> dict[str, Any]:
        return _keys(*self._game)

    def _start(self, seed: int) -> tuple[Any, dict[str, Any]]:
        seeds = [derive_seed(seed, "lane", lane) for lane in range(self.num_envs)]
        return self._envs.reset(seed=np.array(seeds))


class PooledAtari(EnvPool):
    def __init__(self, game: str, count: int, seed: int, stack: int, options: AtariOptions) -> None:
        settings = options.in_common(stack) | {
            "gray_scale": options.grayscale,
            "frame_skip": options.frame_skip,
            "noop_max": max(options.noop_max, 1),
            "max_episode_steps": -(-options.max_frames // options.frame_skip),
            "reward_clip": False,
        }
        self.stack, self._life_lost = stack, Lives(options.life_loss)
        self._game, self._colour = (game, options), not options.grayscale
        super().__init__(f"{game}-v5", count, seed, settings)

    def keys(self) -> dict[str, Any]:
        return _keys(*self._game)

    def _single_space(self) -> Any:
        space = super()._single_space()
        return Box(0, 255, (self.stack, *space.shape[1:], 3), np.uint8) if self._colour else space

    def _encode(self, raw: Any, rows: int | None = None) -> Observation:
        if self._colour:  # EnvPool gives each frame's colours as three planes
            raw = np.moveaxis(raw.reshape(len(raw), self.stack, 3, *raw.shape[2:]), 2, -1)
        return super()._encode(raw, rows)
