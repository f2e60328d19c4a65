"""A ring of steps, beside a ring of frames that holds each observation once.

Each lane keeps its frames in order: the whole first observation of an episode, then one new frame
for each step. A step points at its newest frame, so its observation, its true successor and any
frame stack are all slices of that ring.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.spec import Spec
from canter.core.types import Trajectory
from canter.replay.priorities import Priorities

ROOMY_BYTES = 2**28  # up to this size, there are frames enough even for one-step episodes
SPARE = 0.005  # beyond it, the share of extra frames for the starts of episodes


class Replay(NamedTuple):
    steps: Trajectory  # [rows, lane, ...], with no observations
    frame: Array  # [rows, lane]: which of its lane's frames each step saw last
    frames: Observation  # [frame rows, lane, ...]
    steps_written: Array
    frames_written: Array  # [lane]
    priorities: Priorities | None = None  # of the window that starts at each [row, lane]


@dataclass(frozen=True)
class Ring:
    """The sizes of a replay, and the pure functions on it.

    If episodes are so short that the frames run out first, the oldest steps expire with them.
    """

    spec: Spec
    lanes: int
    rows: int
    frame_rows: int

    @classmethod
    def sized(cls, spec: Spec, lanes: int, capacity: int, rollout: int, window: int) -> Ring:
        rows, least = -(-capacity // lanes), max(rollout, window)
        if rows < least:
            raise SettingError(
                f"buffer_size={capacity} cannot hold {least} steps of each of {lanes} "
                f"environments. Make it at least {least * lanes}."
            )
        frame_bytes = sum(leaf.nbytes for leaf in spec.obs.zeros(lanes).values()) // spec.stack
        worst, roomy = rows * (1 + spec.stack), ROOMY_BYTES // max(frame_bytes, 1)
        tight = math.ceil(rows * (1 + SPARE)) + least * (1 + spec.stack)
        return cls(spec, lanes, rows, min(worst, max(roomy, tight)))

    def init(self, like: Trajectory, prioritized: bool = False) -> Replay:
        """An empty replay for rollouts shaped `like` this one."""

        def empty(rows: int, tree: Any) -> Any:
            return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), tree)

        newest = jax.eval_shape(lambda obs: self._frames(obs, -1), like.obs)
        return Replay(
            steps=empty(self.rows, like._replace(obs={}, next_obs={})),
            frame=jnp.zeros((self.rows, self.lanes), jnp.int32),
            frames=empty(self.frame_rows, newest),
            steps_written=jnp.zeros((), jnp.int32),
            frames_written=jnp.zeros(self.lanes, jnp.int32),
            priorities=Priorities.empty(self.rows * self.lanes) if prioritized else None,
        )

    def add(self, replay: Replay, rollout: Trajectory, window: int = 1) -> Replay:
        """Store a rollout. Each `window` that it completes gets the greatest priority so far."""
        stack, lane = self.spec.stack, jnp.arange(self.lanes)
        written = replay.frames_written + jnp.cumsum(1 + stack * rollout.first, 0, jnp.int32)
        frame = written - 2  # the last one written is the successor
        # Each step offers its stack and its successor. The stack is dropped unless it is first.
        places = [
            jnp.where(rollout.first, (frame - back) % self.frame_rows, self.frame_rows)
            for back in reversed(range(stack))
        ] + [(frame + 1) % self.frame_rows]
        offered = [self._frames(rollout.obs, i) for i in range(stack)]
        frames = jax.tree.map(
            lambda ring, *new: ring.at[jnp.stack(places), lane].set(jnp.stack(new), mode="drop"),
            replay.frames,
            *offered,
            self._frames(rollout.next_obs, -1),
        )
        rows = (replay.steps_written + jnp.arange(len(frame))) % self.rows
        steps, frame = jax.tree.map(
            lambda ring, new: ring.at[rows].set(new, unique_indices=True),
            (replay.steps, replay.frame),
            (rollout._replace(obs={}, next_obs={}), frame),
        )
        added = replay.steps_written + len(rows)
        replay = Replay(steps, frame, frames, added, written[-1], replay.priorities)
        return replay._replace(priorities=self._admitted(replay, len(rows), window))

    def uniform(self, replay: Replay, key: Array, batch: int, window: int) -> tuple[Array, Array]:
        """The first step and the lane of random windows.

        A window never crosses the write head. It may cross episodes, which `first` shows.
        """
        oldest = self._oldest(replay)
        starts = replay.steps_written - window + 1 - oldest
        bits = jax.random.bits(key, (2, batch), jnp.uint32)
        lane = (bits[0] % self.lanes).astype(jnp.int32)
        return oldest[lane] + (bits[1] % starts[lane].astype(jnp.uint32)).astype(jnp.int32), lane

    def place_of(self, replay: Replay, leaf: Array) -> tuple[Array, Array]:
        """The step and the lane that a leaf of the priorities stands for."""
        row, lane = jnp.divmod(leaf, self.lanes)
        newest = replay.steps_written - 1
        return newest - (newest - row) % self.rows, lane

    def ranked(
        self, replay: Replay, start: Array, lane: Array, priority: Array, exponent: Any
    ) -> Replay:
        """Give windows their priorities, but for those that are NaN or have been written over."""
        if replay.priorities is None:
            return replay
        held = (start >= self._oldest(replay)[lane]) & ~jnp.isnan(priority)
        leaves = jnp.where(held, start % self.rows * self.lanes + lane, -1)
        return replay._replace(priorities=replay.priorities.update(leaves, priority, exponent))

    def last_of_episode(self, replay: Replay, step: Array, lane: Array) -> Array:
        """The last stored step of the episode that each of these is in."""

        def lead(step: Array) -> Array:  # frames gain on steps only where an episode starts
            return replay.frame[step % self.rows, lane] - step

        own, end = lead(step), jnp.full_like(step, replay.steps_written)
        return self._bisect(lambda middle: lead(middle) > own, step, end) - 1

    def read(self, replay: Replay, step: Array, lane: Array) -> Trajectory:
        """The steps with these numbers, counted from the start of their lanes."""
        steps, frame = jax.tree.map(
            lambda ring: ring[step % self.rows, lane], (replay.steps, replay.frame)
        )

        def observed(newest: Array) -> Observation:
            if self.spec.stack == 1:
                return {k: x[newest % self.frame_rows, lane] for k, x in replay.frames.items()}
            rows = (newest[..., None] + jnp.arange(1 - self.spec.stack, 1)) % self.frame_rows
            return {k: x[rows, lane[..., None]] for k, x in replay.frames.items()}

        return steps._replace(obs=observed(frame), next_obs=observed(frame + 1))

    def _oldest(self, replay: Replay) -> Array:
        """The number of each lane's oldest step that still has all its frames."""
        low = jnp.full(self.lanes, jnp.maximum(replay.steps_written - self.rows, 0))
        if self.frame_rows >= self.rows * (1 + self.spec.stack):
            return low
        needed = replay.frames_written - self.frame_rows + self.spec.stack - 1

        def kept(step: Array) -> Array:
            return replay.frame[step % self.rows, jnp.arange(self.lanes)] >= needed

        return self._bisect(kept, low, jnp.full_like(low, replay.steps_written - 1))

    def _bisect(self, holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
        """The first step from `low` at which something `holds`. It is taken to hold at `high`."""

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            found = holds(middle) | (low >= high)
            return jnp.where(found, low, middle + 1), jnp.where(found, middle, high)

        return jax.lax.fori_loop(0, self.rows.bit_length(), halve, (low, high))[1]

    def _admitted(self, replay: Replay, count: int, window: int) -> Priorities | None:
        """The priorities after `count` new rows: a window has a mass only while it is whole."""
        if replay.priorities is None:
            return None
        written, oldest = replay.steps_written, self._oldest(replay)
        steps = jnp.tile(written + jnp.arange(1 - count - window, 0)[:, None], self.lanes)
        if self.frame_rows < self.rows * (1 + self.spec.stack):
            expired = oldest + jnp.arange(-count * (1 + self.spec.stack), 0)[:, None]
            steps = jnp.concatenate([expired, steps])
        whole = (steps >= oldest) & (steps <= written - window)
        leaves = steps % self.rows * self.lanes + jnp.arange(self.lanes)
        leaves = jnp.where(steps >= jnp.maximum(written - self.rows, 0), leaves, -1)
        return replay.priorities.put(leaves.ravel(), whole.ravel() * replay.priorities.for_new)

    def _frames(self, obs: Observation, index: int) -> Observation:
        """One frame of each stack in a rollout's observations."""
        return obs if self.spec.stack == 1 else {k: x[:, :, index] for k, x in obs.items()}


@dataclass
class Windows:
    """Some windows of a replay: the `History` that add-ons are given."""

    ring: Ring
    replay: Replay
    start: Array
    lane: Array
    judge: Any = None

    def read(self, length: int) -> Trajectory:
        """Their steps, [length, window, ...]."""
        return self.ring.read(self.replay, self.start + jnp.arange(length)[:, None], self.lane)

    def later(self, key: Array) -> Trajectory:
        last = self.ring.last_of_episode(self.replay, self.start, self.lane)
        step = jax.random.randint(key, last.shape, self.start, last + 1, jnp.int32)
        return self.ring.read(self.replay, step, self.lane)


def rows_in_use(arrays: Mapping[str, Any]) -> dict[str, int]:
    """For a replay's arrays by name: how many rows come before those that are still all zeros."""
    steps, frames = (int(np.max(arrays.get(f"{n}_written", 0))) for n in ("steps", "frames"))
    rings = {"steps": steps, "frame": steps, "frames": frames}
    return {name: rings[kind] for name in arrays if (kind := name.partition(".")[0]) in rings}
