"""One large maze, the same in every episode, for studies of exploration."""

import random
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from jax import Array
from scipy.sparse import csgraph, csr_array

from canter.core.env import Env, Step
from canter.core.parsing import Range
from canter.core.settings import Natural, Settings
from canter.envs.sparse import arrival

MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])  # up, right, down and left
FRAME = 16  # pixels; a room and the wall beside it are two
CHANNELS = 4  # of the television
GOAL, AGENT = (255, 40, 40), (255, 255, 255)


class MazeOptions(Settings):
    size: Annotated[int, Range(2, 64)] = 16  # rooms a side
    layout: Natural = 0  # which maze of that size
    view: Literal["room", "pixels"] = "room"
    television: bool = False
    rewards: bool = True  # without them there is no goal


class Maze(Env):
    """From a corner to the room that lies farthest from it. The state is a row and a column.

    The television is in the room after the first, and shows new noise at each step spent there.
    """

    def __init__(self, **options: Any) -> None:
        self.options = MazeOptions(**options)
        size, draw = self.options.size, random.Random(self.options.layout).random
        rooms = np.arange(size * size).reshape(size, size)
        pairs = np.append(rooms[:, :-1], rooms[:-1]), np.append(rooms[:, 1:], rooms[1:])
        walls = csr_array(([1 + draw() for _ in pairs[0]], pairs), (size * size,) * 2)
        tree = csgraph.minimum_spanning_tree(walls)
        order, _ = csgraph.breadth_first_order(tree, 0, directed=False)
        self.screen, self.goal = (np.array(divmod(room, size)) for room in order[[1, -1]])

        self.free = np.zeros((2 * size + 1,) * 2, bool)
        one, other = (np.array(divmod(ends, size)) for ends in tree.nonzero())
        self.free[1::2, 1::2] = self.free[tuple(1 + one + other)] = True
        colours = 60 + 140 * np.array([draw() for _ in range(3 * self.free.size)])
        self.tiles = (colours.reshape(*self.free.shape, 3) * self.free[..., None]).astype(np.uint8)
        if self.options.rewards:
            self.tiles[tuple(1 + 2 * self.goal)] = GOAL

        self.action_space = Discrete(len(MOVES))
        self.observation_space = MultiDiscrete([size, size])
        if self.options.view == "pixels":
            self.observation_space = Box(0, 255, (FRAME, FRAME, 3), np.uint8)
        if self.options.television:
            screen = Box(-1.0, 1.0, (CHANNELS,))
            self.observation_space = Dict(room=self.observation_space, screen=screen)

    def reset(self, key: Array) -> tuple[Array, Any]:
        room = jnp.zeros(2, jnp.int32)
        return room, self.observe(room, key)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Step]:
        free, move = jnp.asarray(self.free), jnp.asarray(MOVES)[action]
        room = state + move * free[tuple(1 + 2 * state + move)]
        arrived = (room == self.goal).all() & self.options.rewards
        return room, arrival(self.observe(room, key), arrived, depth=depths(free, 1 + 2 * room))

    def observe(self, room: Array, key: Array) -> Any:
        seen = self._frame(room) if self.options.view == "pixels" else room
        if not self.options.television:
            return seen
        noise = jax.random.uniform(key, (CHANNELS,), minval=-1, maxval=1)
        return {"room": seen, "screen": (room == self.screen).all() * noise}

    def render(self, state: Array) -> np.ndarray:
        tiles = self.tiles.copy()
        tiles[tuple(1 + 2 * np.asarray(state))] = AGENT
        times = 512 // len(tiles)
        return tiles.repeat(times, 0).repeat(times, 1)

    def keys(self) -> dict[str, Any]:
        return {key: action for action, key in enumerate(["up", "right", "down", "left"])}

    def _frame(self, room: Array) -> Array:
        """What lies around the agent, who is in the middle."""
        picture = np.pad(self.tiles, [(FRAME // 2,) * 2] * 2 + [(0, 0)])
        frame = jax.lax.dynamic_slice(picture, (*(1 + 2 * room), jnp.int32(0)), (FRAME, FRAME, 3))
        return frame.at[FRAME // 2, FRAME // 2].set(np.array(AGENT, np.uint8))


def depths(free: Array, tile: Array, reach: int = 8) -> Array:
    """How many free tiles lie each of the four ways from one, up to `reach`."""
    along = jnp.clip(tile + np.arange(1, reach + 1)[:, None, None] * MOVES, 0, len(free) - 1)
    return jnp.cumprod(free[along[..., 0], along[..., 1]], 0, jnp.int32).sum(0)
