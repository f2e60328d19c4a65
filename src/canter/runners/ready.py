"""The host runner without lockstep: it acts for whichever simulators are ready."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import jax
import numpy as np

from canter.core.agent import Evolving
from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.core.trees import joined, rows_of
from canter.envs.groups import Loose
from canter.runners.host import HostRunner
from canter.runners.runner import CHUNK_SECONDS
from canter.runners.stepper import Stepper
from canter.runners.stretches import Stretches


class ReadyRunner(HostRunner):
    """Learning has a thread of its own. Meanwhile, actions come from a copy of the last weights."""

    _envs: Loose
    _stretches: Stretches | None = None

    def _make_stepper(self, seed: int, device: str) -> Stepper:
        if isinstance(self.engine.agent, Evolving):
            raise SettingError(
                f"{type(self.engine.agent).__name__} plays its members in waves, so it needs "
                "lockstep. Leave out lockstep=no, or use --actors."
            )
        self._stepping: dict[int, tuple[np.ndarray, int]] = {}  # each group's choice, and its age
        self._turn, self._lags, self._thread = 0, list[int](), ThreadPoolExecutor(1)
        return Stepper(self.engine, seed, device, Interrupts())  # Ctrl-C is for this thread

    def advance(self, iterations: int) -> None:
        stepper, began = self._stepper, perf_counter()
        end, groups = self.iteration + iterations, self._envs.groups
        self._stretches = self._stretches or Stretches(self.engine, groups, bool(stepper.memory[0]))
        with ExitStack() as stack:
            learned, tell = os.pipe()
            stack.callback(os.close, learned)
            stack.callback(os.close, tell)
            stack.callback(self._join)
            while self.iteration < end:
                self._weights = jax.device_put([*map(np.array, stepper.weights)], self.device)
                self._age = self.iteration
                while not stepper.backlog.ready:
                    self._step(self._stretches)
                    self._refill(self._stretches)
                if self.engine.judge:  # learning asks the first worker about goals
                    self._receive(self._stretches, list(self._stepping.keys() & {0}))
                learning: Future[None] = self._thread.submit(self._learn_and_time)
                learning.add_done_callback(lambda _: os.write(tell, b"."))
                while not learning.done():
                    self._step(self._stretches, learned)
                os.read(learned, 1)
                learning.result()
        self._collecting += perf_counter() - began

    def metrics(self) -> list[dict[str, float]]:
        lags, self._lags = self._lags, []
        found = {"lag_mean": float(np.mean(lags)), "lag_max": max(lags)} if lags else {}
        if self._stretches and self._stretches.dropped:
            found["dropped_steps"] = self._stretches.dropped
        return [super().metrics()[0] | found]

    def _join(self) -> None:
        with self._interrupts:
            self._thread.submit(lambda: None).result()

    def _learn_and_time(self) -> None:
        began = perf_counter()
        self._learn()
        self._learning += perf_counter() - began

    def _refill(self, stretches: Stretches) -> None:
        if stretches.ready:
            with self._interrupts:
                rows, ages = stretches.take()
                self._stepper.backlog.hold(rows, np.ones_like(rows.first))
                self._lags += [self.iteration - age for age in ages]

    def _step(self, stretches: Stretches, *learning: int) -> None:
        """Set idle groups going, and take in any that finish before the `learning` does."""
        idle = set(range(self._envs.groups)) - self._stepping.keys()
        idle -= {0} if learning and self.engine.judge else set()
        if wanted := sorted(filter(stretches.wants, idle)):
            self._send(wanted)
        began, seconds = perf_counter(), 0 if stretches.ready and not learning else CHUNK_SECONDS
        ready = self._envs.ready(self._stepping, seconds, *learning)
        self._play.simulating += perf_counter() - began
        self._receive(stretches, ready)

    def _send(self, groups: list[int]) -> None:
        """The policy acts for every lane, so that its program keeps one shape."""
        stepper, size = self._stepper, self.engine.lanes // self._envs.groups
        (obs, first), self._turn = joined(self._play.waiting), (self._turn + 1) % 2**32
        memory, when = stepper.memory[0], (self._age, 0, self._turn)
        actions, choice, after = stepper.decide(self._weights, memory, obs, first, when)
        if memory:
            acted = np.isin(np.arange(len(first)) // size, groups)[:, None]
            stepper.memory[0] = [np.where(acted, after[0], memory[0])]
        for group in groups:
            lanes: Any = slice(group * size, (group + 1) * size)
            self._envs.send(rows_of(actions, lanes), group)
            self._stepping[group] = choice[lanes].copy(), self._age

    def _receive(self, stretches: Stretches, groups: list[int]) -> None:
        for group in groups:
            (choice, age), step = self._stepping.pop(group), self._envs.receive(group)
            (obs, first), self._play.waiting[group] = (
                self._play.waiting[group],
                (step.obs, step.first),
            )
            row = self._stepper.row_of(obs, choice, first, step)
            stretches.add(group, row, step, age, self._stepper.scores)
