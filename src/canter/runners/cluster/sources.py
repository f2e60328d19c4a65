"""Where an actor's rollouts come from: a JAX environment, or simulators."""

from collections.abc import Generator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.env import Env, HostEnv
from canter.core.interrupts import Interrupts
from canter.core.types import Trajectory
from canter.runners.chooser import Chooser
from canter.runners.engine import Engine, State, seed_table
from canter.runners.host import Play
from canter.runners.lanes import (
    collect,
    count_episodes,
    fault_error,
    first_fault,
    first_lanes,
    restart,
)
from canter.runners.runner import WINDOW

Collecting = Generator[None, None, Trajectory]


class FusedSource:
    restarts = 0

    def __init__(self, engine: Engine, env: Env, seed: int, device: Any) -> None:
        self._engine, self._env, self._device = engine, env, device
        self._seeds, self._cut, self._drained = seed_table(seed), False, 0

    def compile(self, shapes: State) -> None:
        engine, env, device = self._engine, self._env, self._device
        places, actor = engine.acting_places(shapes)
        first = Program(partial(first_lanes, engine, env, state=shapes), device, self._seeds)
        make, (leaves, structure) = first.compile(optimise=False), jax.tree.flatten(first.shapes)

        def play(leaves: Any, weights: Any, seeds: Array, when: Array) -> Any:
            (lanes, episodes), (iteration, cut) = jax.tree.unflatten(structure, leaves), when
            if lanes.scored is not None:
                lanes = restart(engine, env, lanes, cut > 0, seeds, iteration)
            policy = jax.tree.unflatten(actor, weights)
            lanes, rollout = collect(engine, env, policy, lanes, seeds, iteration)
            episodes, lanes = count_episodes(episodes, lanes, rollout)
            return jax.tree.leaves((lanes, episodes)), rollout, first_fault(engine, rollout)

        weights = [jax.tree.leaves(shapes)[place] for place in places]
        args = leaves, weights, self._seeds, np.zeros(2, np.int32)
        self._play = Program(play, device, *args, donate=0).compile().result()
        self._leaves = jax.tree.leaves(make.result()(self._seeds))

    def restart(self, iteration: int) -> None:
        self._cut = True

    def collect(self, weights: list[Any], iteration: int) -> Collecting:
        when, self._cut = np.array([iteration, self._cut], np.int32), False
        self._leaves, rollout, fault = self._play(self._leaves, weights, self._seeds, when)
        if (fault := int(fault)) >= 0:
            raise fault_error(self._engine, iteration, fault)
        yield
        return jax.tree.map(np.asarray, rollout)

    def drain(self) -> tuple[int, np.ndarray]:
        recent, count = np.array(self._leaves[-2]), int(self._leaves[-1])
        new, self._drained = (count - self._drained) % 2**32, count
        return new, recent[np.arange(count - min(new, WINDOW), count) % WINDOW]


class HostSource:
    def __init__(self, engine: Engine, envs: HostEnv, seed: int, device: Any) -> None:
        self._chooser = Chooser(engine, seed, device, Interrupts(), envs.groups)
        self._play, self.drain = Play(envs, seed, engine.notes), self._chooser.scores.drain

    @property
    def restarts(self) -> int:
        return self._play.envs.restarts

    def compile(self, shapes: State) -> None:
        self._chooser.compile_acting(shapes)()

    def restart(self, iteration: int) -> None:
        self._chooser.scores.scored[:] = True
        self._play.restart(iteration)

    def collect(self, weights: list[Any], iteration: int) -> Collecting:
        chooser = self._chooser
        chooser.weights, chooser.iteration = jax.device_put(weights, chooser.device), iteration
        yield from self._play.steps(chooser)
        return chooser.rollout_of(chooser.backlog.take())
