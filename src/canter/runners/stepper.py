"""Acting, recording and learning one step at a time, from Python."""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from canter.core.actions import Action
from canter.core.device import Program
from canter.core.env import HostStep
from canter.core.errors import diverged
from canter.core.interrupts import Interrupts
from canter.core.observations import Observation
from canter.core.policy import Policy
from canter.core.trees import filled, joined, named
from canter.core.types import Trajectory
from canter.envs.groups import joined_steps
from canter.runners.backlog import Backlog, Row, Scores
from canter.runners.engine import PURPOSES, Choice, Engine, State, Tally, key_for, seed_table
from canter.runners.runner import Arrays, device_for, require_fit, require_room, size_in_bytes

REPLAY_LEAD = 64  # how far a lane may run ahead of the slowest, if its steps can wait
SEEDS = 2 * len(PURPOSES)

log = logging.getLogger("canter")


class Stepper:
    """The heart of `Trainer` and of the host runner. Observations are encoded batches.

    A step is one compiled call on flat leaves. Every array that crosses costs microseconds, so
    the small inputs travel as one header, and the outputs as one matrix.

    With `groups`, equal parts of the lanes choose and are recorded in turn.
    """

    _act: Any
    wants_restart = False  # whether the method has no more use for the episodes under way
    _memory: list[list[Any]]  # of each group; empty if the policy has none

    def __init__(
        self, engine: Engine, seed: int, device: str, interrupts: Interrupts, groups: int = 1
    ) -> None:
        self.engine, self.seed, self._interrupts, self._groups = engine, seed, interrupts, groups
        self._chosen: list[Any] = [None] * groups
        self._parts: list[tuple[Row, HostStep]] = []  # of the step that groups are taking
        self.device = device_for(engine, device)
        plan, lanes = engine.schedule, engine.lanes
        self.backlog = Backlog(lanes, plan.rollout, REPLAY_LEAD if plan.buffer_size else 0)
        self.scores, self.iteration = Scores(lanes), 0
        # Seeds, the iteration, the turn within it, and where a group's episodes start.
        rest = np.zeros(2 + lanes // groups, np.uint32)
        self._header = np.concatenate([seed_table(seed).ravel(), rest])
        self._tally, self._warned = engine.empty_tally(), False

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: State) -> None:
        self._leaves = jax.tree.leaves(state)

    def start(self, weights: Arrays) -> None:
        first = self._trace_init(weights)
        make = first.compile(optimise=size_in_bytes(first.shapes) > 2**24)
        self._compile(first.shapes)
        self._leaves = jax.tree.leaves(make.result()(seed_table(self.seed), weights))

    def restore(self, arrays: Arrays, iteration: int) -> None:
        """Go on from `arrays`. Simulators are not saved, so every lane starts a new episode."""
        shapes = self._trace_init({}).shapes
        saved = {name: x for name, x in arrays.items() if name.startswith("state.")}
        require_fit(named({"state": shapes}), saved)
        self._compile(shapes)
        self._leaves = jax.device_put(
            jax.tree.leaves(filled({"state": shapes}, saved)), self.device
        )
        self.scores.count = int(arrays["episodes.count"])
        self.scores.recent.extend(map(tuple, arrays["episodes.recent"][: self.scores.count]))
        if "backlog.valid" in arrays:
            rows = filled({"backlog": self._blank_rows}, arrays)["backlog"]
            self.backlog.hold(rows, arrays["backlog.valid"])
        self.iteration = iteration

    def arrays(self) -> dict[str, Any]:
        arrays = dict(zip(self._names, self._leaves, strict=True))
        arrays["episodes.recent"] = np.array(self.scores.recent, float).reshape(-1, 2)
        arrays["episodes.count"] = np.array(self.scores.count)
        if len(self.backlog):
            rows, arrays["backlog.valid"] = self.backlog.waiting()
            arrays |= named({"backlog": rows})
        return arrays

    def policy(self) -> Policy:
        return Policy(self.state.policy, self.engine.spec, self.seed)

    def choose(self, obs: Observation, first: np.ndarray, group: int = 0) -> Any:
        """Env-ready actions. Nothing changes until the step is recorded."""
        header = self._header.copy()
        time = len(self.backlog) + (group < len(self._parts))
        header[SEEDS], header[SEEDS + 1] = self.iteration, time * self._groups + group
        header[SEEDS + 2 :] = first
        packed, *memory = self._act(self._acting(self._leaves), self._memory[group], obs, header)
        choice = np.array(packed)  # a copy, so that a rollout holds no device buffers
        self._chosen[group] = obs, choice, first, memory
        actions = self.engine.spec.actions
        split = len(actions.sizes)
        continuous = choice[:, split : split + actions.dimensions]
        if actions.dimensions and not math.isfinite(continuous.sum()):
            raise diverged(self.iteration * self.engine.steps_per_iteration)
        return actions.decode(Action(choice[:, :split], continuous))

    def record(self, step: HostStep) -> None:
        """What the next group's choice led to. The step's `obs` and `first` are not read."""
        group = len(self._parts)
        obs, choice, first, self._memory[group] = self._chosen[group]
        row = Row(obs, choice, step.reward, step.next_obs, step.terminated, step.truncated, first)
        if self._groups > 1:
            self._parts.append((row, step._replace(obs={}, next_obs={})))
            if len(self._parts) < self._groups:
                return
            (rows, steps), self._parts = zip(*self._parts, strict=True), []
            row, step = joined(rows), joined_steps(steps)
        with self._interrupts:
            self.scores.add(row, step.valid)
            if step.life_lost is not None:
                row = row._replace(terminated=row.terminated | step.life_lost)
            self.backlog.add(row, step.valid)

    def learn(self) -> bool:
        """Learn from one rollout, if one is ready."""
        if not self.backlog.ready:
            return False
        with self._interrupts:
            rows = self.backlog.take()
            self._header[SEEDS] = self.iteration
            rows = rows._replace(reward=rows.reward.astype(np.float32))
            self._leaves, self._tally, restarts = self._learn(
                self._leaves, self._tally, rows, self._header.copy()
            )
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

    def _trace_init(self, weights: Arrays) -> Program:
        program = Program(self.engine.init, self.device, seed_table(self.seed), weights)
        require_room(self.engine, program.shapes, self.device)
        return program

    def _compile(self, shapes: State) -> None:
        engine, groups, lanes = self.engine, self._groups, self.engine.lanes // self._groups
        leaves, structure = jax.tree.flatten(shapes)
        self._names, self._structure = list(named({"state": shapes})), structure
        numbered = jax.tree.unflatten(structure, range(len(leaves)))
        places, actor = jax.tree.flatten(engine.actor(numbered))
        self._acting = lambda leaves: [leaves[place] for place in places]
        blank: Any = np.zeros((lanes, engine.memory_size(shapes)), np.float32)
        self._memory = [[blank] if blank.size else []] * groups
        self.scores.once = jax.eval_shape(engine.agent.restarts, shapes.learner) is not None
        unpack: list[Any] = []

        def pack(choice: Choice) -> Array:
            row, unravel = ravel_pytree(choice)
            unpack.append(unravel)
            return row

        def act(leaves: Any, memory: Any, obs: Observation, header: Array) -> list[Array]:
            seeds, (iteration, turn) = header[:SEEDS].reshape(-1, 2), header[SEEDS : SEEDS + 2]
            choice, after = engine.act(
                jax.tree.unflatten(actor, leaves),
                obs,
                memory[0] if memory else blank,
                header[SEEDS + 2 :] > 0,
                key_for(seeds, "act", iteration, turn),
                key_for(seeds, "round", iteration, turn % groups),
                engine.clock(iteration, turn // groups),
                (turn % groups).astype(jnp.int32) if groups > 1 else 0,
            )
            return [jax.vmap(pack)(choice), after][: 1 + len(memory)]

        def learn(leaves: Any, tally: Tally, rows: Row, header: Array) -> Any:
            action, memory, extras = jax.vmap(jax.vmap(unpack[0]))(rows.choice)
            rollout = Trajectory(rows.obs, action, *rows[2:], memory, extras)
            seeds, iteration = header[:SEEDS].reshape(-1, 2), header[SEEDS].astype(jnp.int32)
            state, tally = engine.learn(
                jax.tree.unflatten(structure, leaves), tally, rollout, seeds, iteration
            )
            return jax.tree.leaves(state), tally, engine.agent.restarts(state.learner)

        obs, policy = engine.spec.obs.zeros(lanes), self._acting(leaves)
        acting = Program(act, self.device, policy, self._memory[0], obs, self._header)
        act_later = None if engine.debug_nans else acting.compile()
        flag, reward = np.zeros(lanes, bool), np.zeros(lanes, np.float32)
        lead = engine.schedule.rollout, engine.lanes
        self._blank_rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*lead, *x.shape[1:]), x.dtype),
            Row(obs, acting.shapes[0], reward, obs, flag, flag, flag),
        )
        args = leaves, self._tally, self._blank_rows, self._header
        if act_later is None:
            self._learn, self._act = Program(learn, self.device, *args).watched(), acting.watched()
        else:
            learning = Program(learn, self.device, *args, donate=0)
            self._learn = (
                learning.calling_back(*args) if engine.judge else learning.compile().result()
            )
            self._act = act_later.result()
