"""The offline runner, which only learns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import seed_words
from canter.core.trees import filled, named, rows_of
from canter.core.types import Trajectory
from canter.ops.returns import along_episodes
from canter.replay.dataset import Dataset, Pages
from canter.runners.engine import Engine, State, Tally, key_for, seed_table
from canter.runners.priming import absorb
from canter.runners.runner import Arrays, Runner, device_for, require_fit, size_in_bytes

VALIDATION_ROWS = 8192


class OfflineRunner(Runner):
    """A step is one update. `engine` is from `offline_engine`.

    Runners of one engine that are given the same `programs` compile each one once.
    """

    name = "offline"

    def __init__(
        self,
        engine: Engine,
        data: Dataset,
        seed: int,
        device: str,
        interrupts: Interrupts,
        held_out: Dataset | None = None,
        programs: dict[Any, Any] | None = None,
    ) -> None:
        self.engine, self._data, self._seed, self._interrupts = engine, data, seed, interrupts
        self.device, self._seeds = device_for(engine, device), seed_table(seed)
        self._pages = Pages(data, engine.schedule.batch, seed_words(seed, "pages"))
        self._held_out = None
        if held_out and engine.agent.has_policy:
            self._held_out = held_out.sample(VALIDATION_ROWS)
        self._programs = {} if programs is None else programs
        self._tally, self._number = engine.empty_tally(), -1
        self._page: Any = None
        self._validated: dict[str, float] = {}

    def start(self, weights: Arrays) -> None:
        engine, kind = self.engine, ("begin", self.engine.spec, repr(self.engine.agent), *weights)
        if kind not in self._programs:
            first = Program(engine.init, self.device, self._seeds, weights)
            self._programs[kind] = first.shapes, first.compile(size_in_bytes(first.shapes) > 2**24)
        shapes, make = self._programs[kind]
        self._compile(shapes, kind)
        self.state = make.result()(self._seeds, weights)
        learning = [type(addon).__name__ for addon in engine.addons if addon.learns]
        if learning and not any(f"stats.{name}." in n for name in learning for n in weights):
            alike = "absorb", engine.spec, repr(engine.agent)
            self._absorbing = self._programs.setdefault(alike, self._absorbing)
            absorb(self, self._data)

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        shapes = jax.eval_shape(self.engine.init, self._seeds, {})
        require_fit(named({"state": shapes}), members[0])
        self._compile(shapes, None)
        self.state = jax.device_put(filled({"state": shapes}, members[0])["state"], self.device)
        self.iteration = iteration

    def advance(self, iterations: int) -> None:
        end, each = self.iteration + iterations, self._pages.updates
        while self.iteration < end:
            self._turn_to(self.iteration // each)
            stop = min(end, (self._number + 1) * each)
            span = np.array([self.iteration, stop], np.int32)
            with self._interrupts:
                self.intact = False
                self.state, self._tally = jax.block_until_ready(
                    self._run(self.state, self._tally, self._seeds, self._page, span)
                )
                self.iteration, self.intact = stop, True

    def metrics(self) -> list[dict[str, float]]:
        tally, self._tally = self._tally, self.engine.empty_tally()
        found = self._validate(self.state.policy, self._held_out) if self._validate else {}
        self._validated = {name: float(str(x)) for name, x in found.items()}
        return [self.engine.read(tally) | self._validated]

    def standing(self) -> str:
        parts = [f"{name.replace('_', ' ')} {x:.3g}" for name, x in self._validated.items()]
        return ", ".join(parts) or "no validation yet"

    def arrays(self, member: int) -> dict[str, Any]:
        return named({"state": self.state})

    def policy(self, member: int) -> Policy:
        return Policy(self.state.policy, self.engine.spec, self._seed)

    def _turn_to(self, number: int) -> None:
        if number == self._number:
            return
        kept, self._page = self._page if self._pages.resident else None, None
        steps, count = kept[:2] if kept else self._pages.steps(number)
        page = steps, np.int32(count), self._pages.starts(number, int(count))
        self._page, self._number = jax.device_put(page, self.device), number

    def _compile(self, shapes: State, kind: Any) -> None:
        engine, window = self.engine, jnp.arange(self.engine.schedule.window)[:, None]

        def run(state: State, tally: Tally, seeds: Array, page: Any, span: Array) -> Any:
            steps, count, starts = page

            def iterate(iteration: Array, carry: tuple[State, Tally]) -> tuple[State, Tally]:
                rows = starts[iteration % len(starts)] + window
                batch = rows_of(steps, rows % count if len(window) > 1 else rows)
                memory = jnp.zeros((*rows.shape, shapes.policy.model.memory_size))
                key, clock = partial(key_for, seeds, iteration=iteration), engine.clock(iteration)
                return engine.study(*carry, batch._replace(memory=memory), key, clock)[:2]

            return jax.lax.fori_loop(span[0], span[1], iterate, (state, tally))

        self._validate = None
        if self._held_out is not None and len(self._held_out.first):
            scoring = Program(agreement, self.device, shapes.policy, self._held_out).compile()
            self._validate = lambda *args: scoring.result()(*args)
        self._turn_to(0)
        args = shapes, self._tally, self._seeds, self._page, np.zeros(2, np.int32)
        if engine.debug_nans:
            self._run = Program(run, self.device, *args).watched()
            return
        kind = kind, engine.total_steps, *(leaf.shape for leaf in jax.tree.leaves(self._page))
        if kind not in self._programs:
            compiled = Program(run, self.device, *args, donate=0).compile().result()
            self._programs[kind] = compiled, engine.names
        self._run, names = self._programs[kind]
        engine.names.update(names)


def agreement(policy: PurePolicy, steps: Trajectory) -> dict[str, Array]:
    """How near the greedy actions come to the logged ones."""
    ours = along_episodes(
        lambda step, memory: policy.act(step.obs, memory, None),
        steps,
        jnp.zeros(policy.model.memory_size),
    )[0]
    found, theirs = {}, steps.action
    if theirs.discrete.size:
        found["validation_accuracy"] = (ours.discrete == theirs.discrete).all(-1).mean()
    if theirs.continuous.size:
        found["validation_error"] = jnp.mean((ours.continuous - theirs.continuous) ** 2)
    return found


def offline_engine(engine: Engine) -> Engine:
    """One whose iteration is an update, on windows that it is handed."""
    if engine.schedule.prioritized:
        raise SettingError("A log is sampled uniformly. Set prioritized=no.")
    for addon in engine.addons:
        if addon.needs_play:
            raise SettingError(
                f"{type(addon).__name__} works on steps as they are played, so it cannot be used "
                "offline. Leave it out."
            )
    return replace(engine, lanes=1, schedule=replace(engine.schedule, rollout=1, buffer_size=None))
