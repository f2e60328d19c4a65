"""The 16 Procgen games (Cobbe et al. 2020), through EnvPool."""

import re
from typing import Annotated, Any, Literal

import numpy as np

from canter.core.errors import SettingError
from canter.core.parsing import Range
from canter.core.settings import Settings
from canter.envs.pooled import EnvPool

HALF = 2**30  # training levels have seeds below this, and test levels the rest of an int32's
# The scores that normalise to 0 and 1, in the easy and the hard mode, from OpenAI's train-procgen.
RANGES = {
    "Bigfish": ((1, 40), (0, 40)),
    "Bossfight": ((0.5, 13), (0.5, 13)),
    "Caveflyer": ((3.5, 12), (2, 13.4)),
    "Chaser": ((0.5, 13), (0.5, 14.2)),
    "Climber": ((2, 12.6), (1, 12.6)),
    "Coinrun": ((5, 10), (5, 10)),
    "Dodgeball": ((1.5, 19), (1.5, 19)),
    "Fruitbot": ((-1.5, 32.4), (-0.5, 27.2)),
    "Heist": ((3.5, 10), (2, 10)),
    "Jumper": ((1, 10), (1, 10)),
    "Leaper": ((1.5, 10), (1.5, 10)),
    "Maze": ((5, 10), (4, 10)),
    "Miner": ((1.5, 13), (1.5, 20)),
    "Ninja": ((3.5, 10), (2, 10)),
    "Plunder": ((4.5, 30), (3, 30)),
    "Starpilot": ((2.5, 64), (1.5, 35)),
}
KEYS = "left+down left left+up down none up right+down right right+up d a w s q e"
NAMES = [f"{game}{mode}-v0" for game in RANGES for mode in ("Easy", "Hard")]
PATTERN = re.compile(f"({'|'.join(RANGES)})(Easy|Hard|Extreme|Memory|Exploration)-v0")


def score_range(name: str) -> tuple[float, float] | None:
    return dict(zip(NAMES, sum(RANGES.values(), ()), strict=True)).get(name)


class ProcgenOptions(Settings):
    """Beyond the first three, these are Procgen's own."""

    num_levels: Annotated[int, Range(0, HALF)] = 0  # to train on; 0 is no limit
    start_level: Annotated[int, Range(0, HALF - 1)] = 0
    split: Literal["train", "test"] = "train"
    use_sequential_levels: bool = False
    paint_vel_info: bool = False
    center_agent: bool = True
    use_backgrounds: bool = True
    use_monochrome_assets: bool = False
    use_generated_assets: bool = False
    restrict_themes: bool = False
    use_easy_jump: bool = False

    @property
    def seeds(self) -> range:
        if self.start_level + self.num_levels > HALF:
            raise SettingError(f"Levels from {HALF:,} on are for tests. Lower start_level.")
        if self.split == "test":
            return range(HALF, 2 * HALF - 1)
        return range(
            self.start_level, self.start_level + self.num_levels if self.num_levels else HALF
        )


class Procgen(EnvPool):
    def __init__(
        self, name: str, count: int, seed: int, options: ProcgenOptions, limit: dict[str, int]
    ) -> None:
        own = {key: value for key, value in vars(options).items() if key != "split"}
        levels = {"start_level": options.seeds.start, "num_levels": len(options.seeds)}
        super().__init__(name, count, seed, own | levels | limit | {"channel_first": False})

    def keys(self) -> dict[str, Any]:
        return {keys: action for action, keys in enumerate(KEYS.split())}

    def _success(self, info: dict[str, Any]) -> np.ndarray:
        return info["prev_level_complete"] > 0
