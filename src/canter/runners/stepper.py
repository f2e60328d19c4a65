"""Acting, recording and learning one step at a time, from Python."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.trees import filled, named
from canter.runners.backlog import Row
from canter.runners.chooser import SEEDS, Chooser
from canter.runners.engine import Engine, State, Tally, seed_table
from canter.runners.runner import Arrays, device_for, require_fit, require_room, size_in_bytes

log = logging.getLogger("canter")


class Stepper(Chooser):
    """The heart of `Trainer` and of the host runner."""

    wants_restart = False  # whether the method has no more use for the episodes under way

    def __init__(
        self, engine: Engine, seed: int, device: str, interrupts: Interrupts, groups: int = 1
    ) -> None:
        super().__init__(engine, seed, device_for(engine, device), interrupts, groups)
        self._tally, self._warned = engine.empty_tally(), False

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: State) -> None:
        self._hold(jax.tree.leaves(state))

    def start(self, weights: Arrays) -> None:
        first = self._trace_init(weights)
        make = first.compile(optimise=size_in_bytes(first.shapes) > 2**24)
        self._compile(first.shapes)
        self.state = make.result()(seed_table(self.seed), weights)

    def restore(self, arrays: Arrays, iteration: int) -> None:
        """Go on from `arrays`. Simulators are not saved, so every lane starts a new episode."""
        shapes = self._trace_init({}).shapes
        saved = {name: x for name, x in arrays.items() if name.startswith("state.")}
        require_fit(named({"state": shapes}), saved)
        self._compile(shapes)
        self.state = jax.device_put(filled({"state": shapes}, saved)["state"], self.device)
        self.scores.restore(arrays)
        if "backlog.valid" in arrays:
            rows = filled({"backlog": self.blank_rows}, arrays)["backlog"]
            self.backlog.hold(rows, arrays["backlog.valid"])
        self.iteration = iteration

    def arrays(self) -> dict[str, Any]:
        arrays = dict(zip(self._names, self._leaves, strict=True)) | self.scores.arrays()
        if len(self.backlog):
            rows, arrays["backlog.valid"] = self.backlog.waiting()
            arrays |= named({"backlog": rows})
        return arrays

    def policy(self) -> Policy:
        return Policy(self.state.policy, self.engine.spec, self.seed)

    def learn(self) -> bool:
        """Learn from one rollout, if one is ready."""
        if not self.backlog.ready:
            return False
        with self._interrupts:
            rows, header = self.backlog.take(), self._header.copy()
            header[SEEDS] = self.iteration
            rows = rows._replace(reward=rows.reward.astype(np.float32))
            leaves, self._tally, restarts = self._learn(self._leaves, self._tally, rows, header)
            self._hold(leaves)
            self.iteration += 1
            self.wants_restart = restarts is not None and bool(restarts)
            if self.wants_restart:
                self.scores.scored[:] = True
        if not self._warned and (problem := self.engine.spec.obs.out_of_bounds(rows.next_obs)):
            log.warning("The environment leaves its bounds: %s. It is used as it is.", problem)
            self._warned = True
        return True

    @property
    def has_updated(self) -> bool:
        """Whether the method has made an update since the last `metrics`."""
        return bool(np.asarray(self._tally.updates))

    def metrics(self) -> dict[str, float]:
        tally, self._tally = self._tally, self.engine.empty_tally()
        dropped = {"dropped_steps": self.backlog.dropped} if self.backlog.dropped else {}
        return self.scores.metrics() | self.engine.read(tally) | dropped

    def _hold(self, leaves: list[Any]) -> None:
        self._leaves, self.weights = leaves, [leaves[place] for place in self.places]

    def _trace_init(self, weights: Arrays) -> Program:
        program = Program(self.engine.init, self.device, seed_table(self.seed), weights)
        require_room(self.engine, program.shapes, self.device)
        return program

    def _compile(self, shapes: State) -> None:
        engine, (leaves, structure) = self.engine, jax.tree.flatten(shapes)
        self._names, self._structure = list(named({"state": shapes})), structure
        finish_acting = self.compile_acting(shapes)

        def learn(leaves: Any, tally: Tally, rows: Row, header: Array) -> Any:
            seeds, iteration = header[:SEEDS].reshape(-1, 2), header[SEEDS].astype(jnp.int32)
            state = jax.tree.unflatten(structure, leaves)
            state, tally = engine.learn(state, tally, self.rollout_of(rows), seeds, iteration)
            return jax.tree.leaves(state), tally, engine.agent.restarts(state.learner)

        args = leaves, self._tally, self.blank_rows, self._header
        if engine.debug_nans:
            self._learn = Program(learn, self.device, *args).watched()
        else:
            learning = Program(learn, self.device, *args, donate=0)
            self._learn = (
                learning.calling_back(*args) if engine.judge else learning.compile().result()
            )
        finish_acting()
