"""Choosing actions and recording steps one at a time, from Python."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action
from canter.core.device import Program
from canter.core.env import HostStep
from canter.core.errors import diverged
from canter.core.infos import lacking
from canter.core.interrupts import Interrupts
from canter.core.observations import Observation
from canter.core.trees import joined, named
from canter.core.types import INFO, Trajectory
from canter.envs.groups import joined_steps
from canter.runners.backlog import Backlog, Row, Scores, keep_row
from canter.runners.engine import PURPOSES, Engine, State, key_for, seed_table

REPLAY_LEAD = 64  # how far a lane may run ahead of the slowest, if its steps can wait
SEEDS = 2 * len(PURPOSES)


class Chooser:
    """Observations are encoded batches. With `groups`, equal parts of the lanes take turns.

    A step is one compiled call on flat leaves. Every array that crosses costs microseconds, so
    the small inputs travel as one header, and the outputs as one matrix.
    """

    _act: Any
    weights: list[Any]  # the leaves of a state that acting needs, which lie at `places`
    memory: list[list[Any]]  # of each group; empty if the policy has none

    def __init__(
        self, engine: Engine, seed: int, device: Any, interrupts: Interrupts, groups: int = 1
    ) -> None:
        self.engine, self.seed, self.device = engine, seed, device
        self._interrupts, self._groups = interrupts, groups
        self._chosen: list[Any] = [None] * groups
        self._parts: list[tuple[Row, HostStep]] = []  # of the step that groups are taking
        plan, lanes = engine.schedule, engine.lanes
        self.backlog = Backlog(lanes, plan.rollout, REPLAY_LEAD if plan.buffer_size else 0)
        self.scores, self.iteration = Scores(lanes), 0
        # Seeds, the iteration, the time and the turn in it, and where a group's episodes start.
        rest = np.zeros(3 + lanes // groups, np.uint32)
        self._header = np.concatenate([seed_table(seed).ravel(), rest])

    def choose(self, obs: Observation, first: np.ndarray, group: int = 0) -> Any:
        """Env-ready actions. Nothing changes until the step is recorded."""
        time = len(self.backlog) + (group < len(self._parts))
        when = self.iteration, time, time * self._groups + group
        actions, choice, memory = self.decide(self.weights, self.memory[group], obs, first, when)
        self._chosen[group] = obs, choice, first, memory
        return actions

    def decide(
        self, weights: Any, memory: Any, obs: Observation, first: np.ndarray, when: tuple[int, ...]
    ) -> tuple[Any, np.ndarray, list[Any]]:
        """Env-ready actions, a row's `choice`, and the next memory, at an iteration, a time and a
        turn. No iteration may have the same turn twice.
        """
        header = self._header.copy()
        header[SEEDS], header[SEEDS + 1], header[SEEDS + 2] = when
        header[SEEDS + 3 :] = first
        packed, *memory = self._act(weights, memory, obs, header)
        choice = np.array(packed)  # a copy, so that a rollout holds no device buffers
        actions = self.engine.spec.actions
        split = len(actions.sizes)
        continuous = choice[:, split : split + actions.dimensions]
        if actions.dimensions and not math.isfinite(continuous.sum()):
            raise diverged(self.iteration * self.engine.steps_per_iteration)
        return actions.decode(Action(choice[:, :split], continuous)), choice, memory

    def record(self, step: HostStep) -> None:
        """What the next group's choice led to. The step's `obs` and `first` are not read."""
        group = len(self._parts)
        obs, choice, first, self.memory[group] = self._chosen[group]
        row = self.row_of(obs, choice, first, step)
        if self._groups > 1:
            self._parts.append((row, step._replace(obs={}, next_obs={})))
            if len(self._parts) < self._groups:
                return
            (rows, steps), self._parts = zip(*self._parts, strict=True), []
            row, step = joined(rows), joined_steps(steps)
        with self._interrupts:
            keep_row(self.backlog, self.scores, row, step)

    def row_of(
        self, obs: Observation, choice: np.ndarray, first: np.ndarray, step: HostStep
    ) -> Row:
        if self._noted:
            noted = np.nan if step.noted is None else step.noted
            choice[:, self._noted] = noted
            if not np.isfinite(
                choice[... if step.valid is None else step.valid][:, self._noted]
            ).all():
                raise lacking(self.engine.notes)
        return Row(obs, choice, step.reward, step.next_obs, step.terminated, step.truncated, first)

    def rollout_of(self, rows: Row) -> Trajectory:
        """With their choices unpacked, in NumPy or in a traced program."""
        shapes, structure = jax.tree.flatten(self._choice)
        ends = np.cumsum([math.prod(x.shape[1:]) for x in shapes])
        parts = [
            rows.choice[..., start:end].reshape(*rows.first.shape, *x.shape[1:]).astype(x.dtype)
            for x, start, end in zip(shapes, [0, *ends], ends, strict=False)
        ]
        action, memory, extras = jax.tree.unflatten(structure, parts)
        reward = rows.reward.astype(np.float32)
        return Trajectory(rows.obs, action, reward, *rows[3:], memory, extras)

    def compile_acting(self, shapes: State) -> Callable[[], None]:
        """Begin to compile, and return what waits for that."""
        engine, groups, lanes = self.engine, self._groups, self.engine.lanes // self._groups
        self.places, actor = engine.acting_places(shapes)
        blank: Any = np.zeros((lanes, engine.memory_size(shapes)), np.float32)
        self.memory = [[blank] if blank.size else []] * groups
        self.scores.once = engine.scores_once(shapes)

        def act(leaves: Any, memory: Any, obs: Observation, header: Array) -> list[Array]:
            seeds, (iteration, time, turn) = header[:SEEDS].reshape(-1, 2), header[SEEDS:][:3]
            choice, after = engine.act(
                jax.tree.unflatten(actor, leaves),
                obs,
                memory[0] if memory else blank,
                header[SEEDS + 3 :] > 0,
                key_for(seeds, "act", iteration, turn),
                key_for(seeds, "round", iteration, turn % groups),
                engine.clock(iteration, time),
                (turn % groups).astype(jnp.int32) if groups > 1 else 0,
            )
            self._choice = jax.eval_shape(lambda choice: choice, choice)
            columns = [x.reshape(lanes, x.size // lanes) for x in jax.tree.leaves(choice)]
            return [jnp.concatenate(columns, axis=1), after][: 1 + len(memory)]

        obs, leaves = engine.spec.obs.zeros(lanes), jax.tree.leaves(shapes)
        weights = [leaves[place] for place in self.places]
        acting = Program(act, self.device, weights, self.memory[0], obs, self._header)
        owners = [name for name, x in named(self._choice).items() for _ in range(x.size // lanes)]
        self._noted = [column for column, name in enumerate(owners) if INFO in name]
        flag, reward = np.zeros(lanes, bool), np.zeros(lanes, np.float32)
        lead = engine.schedule.rollout, engine.lanes
        self.blank_rows = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*lead, *x.shape[1:]), x.dtype),
            Row(obs, acting.shapes[0], reward, obs, flag, flag, flag),
        )
        ready = acting.watched if engine.debug_nans else acting.compile().result

        def finish() -> None:
            self._act = ready()

        return finish
