"""The three games as environments."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from canter.core.env import Env, Step
from canter.core.hashing import mix
from canter.envs.coinrun import atlas, frames, maze, physics, platforms, standard, symbols
from canter.envs.coinrun.frames import FRAME, GAUGE
from canter.envs.coinrun.options import GameOptions
from canter.envs.coinrun.physics import Body
from canter.envs.coinrun.world import SIDE, Level, Theme, is_solid
from canter.envs.labyrinth import depths

LAST_COIN = 10.0  # each earlier one is worth 1
ZOOM = 8  # of the picture for people
KEYS = "none right left up right+up left+up down"


class State(NamedTuple):
    seed: Array
    theme: Theme
    level: Level
    body: Body
    time: Array


class CoinRun(Env):
    """Cross a generated level to its coin, from 64x64 frames."""

    costly_reset = True
    generate: ClassVar[Callable[..., Level]] = staticmethod(standard.generate)
    move: ClassVar[Callable[..., Any]] = staticmethod(physics.run_and_jump)
    paints_velocity: ClassVar[bool] = True
    sight: ClassVar[int] = 6  # tiles each way, in the symbolic view

    def __init__(self, **options: Any) -> None:
        self.options = GameOptions(**options)
        self.action_space = Discrete(len(physics.MOVES))
        self.observation_space = Box(0, 255, (FRAME, FRAME, 3), np.uint8)
        if self.options.view == "symbolic":
            self.observation_space = Box(-1, 1, (symbols.size_of(self.sight),))
        chosen = self.options.paint_velocity
        self.painted = self.paints_velocity if chosen is None else chosen
        self.overlay = (GAUGE, 2 * GAUGE) if self.painted else (0, 0)

    def reset(self, key: Array) -> tuple[State, Array]:
        state = self.start(self.options.pick_level(mix(*jax.random.key_data(key))))
        return state, self.observe(state)

    def start(self, seed: Array) -> State:
        """The beginning of the level with this uint32 seed."""
        level = type(self).generate(seed, self.options.hardest)
        return State(seed, self.options.theme(seed), level, Body.at(level.spawn, 1), jnp.int32(0))

    def step(self, state: State, action: Array, key: Array) -> tuple[State, Step]:
        level, body, died = type(self).move(state.level, state.body, action)
        taken = state.level.coins - level.coins
        won = (taken > 0) & (level.coins == 0)
        reward = (taken + (LAST_COIN - 1) * won) * self.options.rewards
        state = state._replace(level=level, body=body, time=state.time + 1)
        info = {"success": won, "level_seed": state.seed}
        return state, Step(self.observe(state), reward, won | died, info=info)

    def observe(self, state: State) -> Array:
        if self.options.view == "symbolic":
            return symbols.symbols(state.level, state.body, self.sight)
        if self.options.view == "blank":
            return jnp.zeros((FRAME, FRAME, 3), jnp.uint8)
        return self._finished(self._scene(state, None, 1), state, 1)

    def render(self, state: State) -> np.ndarray:
        """The frame at 512x512, whatever the agent's own view is."""
        backdrop = atlas.background(int(state.theme.background), ZOOM)[None]
        alone = state._replace(theme=state.theme._replace(background=jnp.int32(0)))
        return np.array(self._large(alone, backdrop))

    def keys(self) -> dict[str, Any]:
        return {keys: action for action, keys in enumerate(KEYS.split())}

    @cached_property
    def _large(self) -> Callable[[State, np.ndarray], Array]:
        return jax.jit(
            lambda state, art: self._finished(self._scene(state, art, ZOOM), state, ZOOM)
        )

    def _scene(self, state: State, backgrounds: Any, zoom: int) -> Array:
        backgrounds = atlas.backgrounds() if backgrounds is None else backgrounds
        return frames.side_view(state.level, state.body, state.theme, state.time, backgrounds, zoom)

    def _finished(self, scene: Array, state: State, zoom: int) -> Array:
        return frames.as_rgb(
            frames.with_velocity(scene, state.body, zoom) if self.painted else scene
        )


class CoinRunPlatforms(CoinRun):
    """Collect every coin among platforms and ladders. It needs memory."""

    generate = staticmethod(platforms.generate)
    paints_velocity = False


class CoinRunMaze(CoinRun):
    """Find the coin in a generated maze, seen from above. It needs memory."""

    generate = staticmethod(maze.generate)
    move = staticmethod(physics.walk)
    paints_velocity = False
    sight = 4

    def step(self, state: State, action: Array, key: Array) -> tuple[State, Step]:
        state, step = super().step(state, action, key)
        tile = jnp.stack([state.body.y, state.body.x]).round().astype(int)
        depth = depths(~is_solid(state.level.grid)[::-1], tile.at[0].set(SIDE - 1 - tile[0]))
        return state, step._replace(info=step.info | {"depth": depth})

    def _scene(self, state: State, backgrounds: Any, zoom: int) -> Array:
        return frames.top_view(state.level, state.body, zoom)
