"""The role that holds a part of the replay."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.trees import filled, named
from canter.core.types import WEIGHT, Trajectory
from canter.envs.goals import judge_of
from canter.runners.cluster.actor import Parcel, Streams
from canter.runners.cluster.process import Bulky, Role
from canter.runners.cluster.task import Task, own_device, shapes_of
from canter.runners.engine import Engine, State, key_for, seed_table
from canter.runners.runner import Arrays, require_fit, require_room, trimmed


class Stock(NamedTuple):
    """What a replay, or several, can give."""

    steps: float = 0.0
    mass: float = 0.0  # the sum of its priorities, or with none its windows
    least: float = np.inf  # the smallest of those


def together(stocks: Any) -> Stock:
    steps, mass, least = zip(Stock(), *stocks, strict=True)
    return Stock(sum(steps), sum(mass), min(least))


class Shard(Role):
    """It has a ring for each of its actors, since a ring needs each lane's steps in order. A draw
    is from all of them as from one. `batches` of `batch` windows travel together.
    """

    def __init__(self, task: Task, actors: list[int], batches: int, batch: int, seed: int) -> None:
        super().__init__()
        self._actors, self._shape, self._device = actors, (batches, batch), own_device()
        self._seeds, self._random = seed_table(seed), np.random.default_rng(seed)
        engine, self._draws, self._streams = task.engine, 0, Streams()
        if any(addon.needs_goals for addon in engine.addons):
            env = self.enter_context(task.opened(seed, task.making.plain(1, workers=None)))
            engine = replace(engine, judge=judge_of(env, engine.spec))
        self._chunk = -(-batches * batch // (2 * len(actors) - 1))
        self._engine = replace(engine, schedule=replace(engine.schedule, batch=self._chunk))

    def prepare(self) -> None:
        engine, device, whole = self._engine, self._device, shapes_of(self._engine)
        self._shapes = shapes = _kept(engine, whole)
        rings: Any = [shapes.replay] * len(self._actors)
        require_room(engine, shapes._replace(replay=rings), device)
        blank = Program(
            lambda seeds: _kept(engine, engine.init(seeds, {})), device, self._seeds
        ).compile()
        rollout, at = engine.blank_rollout(whole), np.int32(0)
        first = np.zeros(rollout.reward.shape, np.float32)
        storing = Program(self._stored, device, shapes, rollout, first, at, donate=0).compile()
        if engine.schedule.prioritized:
            count = self._shape[0] * self._shape[1]
            news = np.zeros((2, count), np.int32), np.zeros(count, np.float32), at
            self._rank = Program(self._ranked, device, shapes, *news, donate=0).compile().result()
        args = shapes, self._seeds, np.zeros(2, np.int32), np.float32(0)
        drawing = Program(self._drawn, device, *args)
        self._draw = drawing.calling_back(*args) if engine.judge else drawing.compile().result()
        self._store, self._absorb = storing.result(), jax.jit(self._stored, donate_argnums=0)
        self._states = {actor: blank.result()(self._seeds) for actor in self._actors}
        self._stocks = dict.fromkeys(self._actors, Stock())

    def add(self, parcel: Parcel, iteration: int) -> Stock:
        rollout, priority = parcel.content
        rollout, state = self._streams.cut(parcel, rollout), self._states[parcel.actor]
        return self._keep(parcel.actor, *self._store(state, rollout, priority, np.int32(iteration)))

    def absorb(self, actor: int, rollout: Trajectory) -> Stock:
        """Steps from a log, in any number, which get the greatest priority so far."""
        unknown = np.full(rollout.reward.shape, np.nan, np.float32)
        return self._keep(actor, *self._absorb(self._states[actor], rollout, unknown, np.int32(0)))

    def sample(self, iteration: int, least: float) -> Bulky:
        """Batches, [time, batch, window, ...], and the actor, first step and lane of each window.

        `least` is the smallest priority of all shards, whose weight is 1.
        """
        mass, size = np.array([self._stocks[a].mass for a in self._actors]), np.prod(self._shape)
        parts, unit = [], np.float32(min(least, together(self._stocks.values()).least))
        counts = self._random.multinomial(size, mass / mass.sum())
        for actor, count in zip(self._actors, counts, strict=True):
            for start in range(0, count, self._chunk):
                self._draws += 1
                when = np.array([iteration, self._draws % 2**31], np.int32)
                batch, places = self._draw(self._states[actor], self._seeds, when, unit)
                drawn = batch, np.vstack([np.full(self._chunk, actor, np.int32), places])
                parts.append(jax.tree.map(lambda x, n=count - start: np.asarray(x)[:, :n], drawn))
        batch, places = parts[0]
        if parts[1:]:
            order = self._random.permutation(size)
            batch, places = jax.tree.map(lambda *x: np.concatenate(x, 1).take(order, 1), *parts)
        batches = jax.tree.map(lambda x: x.reshape(len(x), *self._shape, *x.shape[2:]), batch)
        return Bulky(batches, places)

    def rank(self, places: np.ndarray, priority: np.ndarray, iteration: int) -> Stock:
        for actor in np.unique(places[0]).tolist():
            own = np.where(places[0] == actor, priority.ravel(), np.float32(np.nan))
            self._keep(
                actor, *self._rank(self._states[actor], places[1:], own, np.int32(iteration))
            )
        return together(self._stocks.values())

    def arrays(self) -> dict[str, np.ndarray]:
        """Without the blank ends of the rings."""
        return {
            f"shards.{actor}.{name}": np.array(x)
            for actor, state in self._states.items()
            for name, x in trimmed(named({"state": state}))[0].items()
        }

    def restore(self, actor: int, arrays: Arrays) -> Stock:
        shapes, whole = named({"state": self._shapes}), {}
        for name, x in arrays.items():
            lacking = shapes[name].shape[0] - len(x) if x.ndim and name in shapes else 0
            whole[name] = (
                np.pad(x, [(0, max(lacking, 0))] + [(0, 0)] * (x.ndim - 1)) if x.ndim else x
            )
        require_fit(shapes, whole)
        state = jax.device_put(filled({"state": self._shapes}, whole)["state"], self._device)
        return self._keep(actor, state, self._stock(state))

    def _keep(self, actor: int, state: State, stock: Array) -> Stock:
        self._states[actor], self._stocks[actor] = state, Stock(*np.asarray(stock).tolist())
        return together(self._stocks.values())

    def _stored(self, state: State, rollout: Trajectory, priority: Array, at: Array) -> Any:
        """`priority` is that of each window that the rollout completes."""
        state, _ = self._engine.stored(state, rollout)
        assert state.replay is not None
        time, lane = jnp.indices(priority.shape).reshape(2, -1)
        start = state.replay.steps_written - len(priority) - self._engine.schedule.window + 1 + time
        return self._ranked(state, jnp.stack([start, lane]), priority.ravel(), at)

    def _ranked(self, state: State, places: Array, priority: Array, at: Array) -> Any:
        engine, ring = self._engine, self._engine.ring
        assert ring is not None and state.replay is not None
        exponent, _ = engine.agent.priority_exponents(engine.clock(at))
        state = state._replace(
            replay=ring.ranked(state.replay, places[0], places[1], priority, exponent)
        )
        return state, self._stock(state)

    def _stock(self, state: State) -> Array:
        engine, ring, replay = self._engine, self._engine.ring, state.replay
        assert ring is not None and replay is not None
        rows = jnp.minimum(replay.steps_written, ring.rows)
        mass, least = jnp.maximum(rows - engine.schedule.window + 1, 0) * ring.lanes, jnp.ones(())
        if replay.priorities:
            mass, least = replay.priorities.total, replay.priorities.smallest
        return jnp.array([rows * ring.lanes, mass, least], jnp.float32)

    def _drawn(self, state: State, seeds: Array, when: Array, least: Array) -> Any:
        engine, ring, replay = self._engine, self._engine.ring, state.replay
        assert ring is not None and replay is not None
        key, clock = partial(key_for, seeds, index=when[1]), engine.clock(when[0])
        batch, leaves = engine.sample(replay, replay.priorities, key, False, clock)
        if leaves is None or replay.priorities is None:
            return batch, jnp.zeros((2, self._chunk), jnp.int32)
        scale = (least / replay.priorities.smallest) ** engine.agent.priority_exponents(clock)[1]
        batch = batch._replace(extras=batch.extras | {WEIGHT: scale * batch.extras[WEIGHT]})
        return batch, jnp.stack(ring.place_of(replay, leaves))


def _kept(engine: Engine, state: Any) -> State:
    recording = {type(addon).__name__ for addon in engine.addons if addon.records}
    carries = {name: x if name in recording else () for name, x in state.carries.items()}
    return state._replace(policy=None, learner=None, carries=carries)
