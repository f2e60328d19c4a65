"""The games' settings, and which levels and themes they allow."""

from typing import Annotated, Literal

import numpy as np
from jax import Array

from canter.core.parsing import Range
from canter.core.settings import Natural, Settings
from canter.envs.coinrun.world import BACKGROUNDS, GROUNDS, SKINS, Draws, Theme

HALF = 2**31  # training levels have seeds below this, and test levels the rest
MOST_LEVELS = 2**30
LOOKS = np.array([SKINS, GROUNDS, BACKGROUNDS])
TRAINING_LOOKS = np.array([2, 3, 17])  # when the others are held out


class GameOptions(Settings):
    num_levels: Annotated[int, Range(0, MOST_LEVELS)] = 0  # to train on; 0 is no limit
    level_seed: Natural = 0  # which set of that size
    split: Literal["train", "test"] = "train"
    high_difficulty: Literal[False, True, "test"] = False
    hold_out_themes: bool = False
    view: Literal["pixels", "symbolic", "blank"] = "pixels"
    paint_velocity: bool | None = None  # by default, in the standard game only
    rewards: bool = True

    @property
    def hardest(self) -> bool:
        return self.high_difficulty is True or self.high_difficulty == self.split

    @property
    def seeds(self) -> range:
        """Those of the levels in play. A set holds each smaller one of its `level_seed`."""
        if self.split == "test":
            return range(HALF, 2 * HALF)
        # An odd multiplier spreads the sets far apart.
        first = self.level_seed * 0x9E3779B1 % MOST_LEVELS
        return range(first, first + self.num_levels) if self.num_levels else range(HALF)

    def pick_level(self, bits: Array) -> Array:
        """A level's seed, from 32 random bits."""
        return np.uint32(self.seeds.start) + bits % np.uint32(len(self.seeds))

    def theme(self, seed: Array) -> Theme:
        first, count = 0 * LOOKS, LOOKS
        if self.hold_out_themes:
            seen = self.split == "train"
            first, count = (
                (first, TRAINING_LOOKS) if seen else (TRAINING_LOOKS, LOOKS - TRAINING_LOOKS)
            )
        return Theme(*(first + Draws(seed, 0)(count, 3)))
