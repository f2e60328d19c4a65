"""The layout for populations. Every process has a copy of the search, and moves it on alike.

A member follows from that state, a seed and its number, so a wave costs one total for each
episode. Weights cross only to an actor that has just started.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.types import Trajectory
from canter.runners.cluster.actor import Actor, Played
from canter.runners.cluster.crew import Lost
from canter.runners.cluster.driver import Driver
from canter.runners.cluster.learner import Learner
from canter.runners.cluster.process import Bulky
from canter.runners.cluster.task import Task, shapes_of
from canter.runners.cluster.tracing import padded, playing, require_taped, taping
from canter.runners.engine import Engine, State, Tally, key_for, seed_table


def advanced(task: Task, actor: int, state: State, totals: Array, at: Array) -> Any:
    """The model, the method's state and metrics after a wave."""
    agent: Any = task.engine.agent
    how = jnp.array(True), totals, _own(task, actor), task.engine.clock(at)
    return agent.advance(state.policy.model, state.learner, *how)


def watched(engine: Engine, state: State, rollout: Trajectory, seeds: Array) -> Any:
    """The state after a rollout, whether the wave is over, its totals, and a tape of statistics."""
    agent: Any = engine.agent
    state, rollout = engine.stored(state, rollout)
    batch = engine.as_seen(state.policy, rollout, key_for(seeds, "sample"))
    learner, over, totals = agent.played(state.learner, batch)
    with taping() as tape:
        carries = engine.noticed(state, rollout).carries
    return state._replace(learner=learner, carries=carries), over, totals, tape


def _own(task: Task, actor: int) -> Array:
    return actor * task.engine.lanes + jnp.arange(task.engine.lanes)


class Player(Actor):
    _leaves: list[Any]  # of its copy of the state

    def compile_digest(self) -> list[int]:
        engine, shapes, self._seeds = self.engine, self.shapes, seed_table(self.seed)
        agent: Any = engine.agent
        lanes, (leaves, structure) = self.task.actors * engine.lanes, jax.tree.flatten(shapes)
        shared, whole = jax.tree.leaves(shapes[:2]), partial(jax.tree.unflatten, structure)

        def join(shared: Any) -> Any:
            state = padded(shapes, range(len(shared)), shared)
            dealt = agent.dealt(
                state.policy.model, state.learner, _own(self.task, self.index), lanes
            )
            return jax.tree.leaves(
                state._replace(learner=dealt, carries=engine.first_carries(self._seeds))
            )

        def follow(leaves: Any, totals: Array, stats: Any, at: Array) -> Any:
            model, learner, _ = advanced(self.task, self.index, state := whole(leaves), totals, at)
            policy = replace(state.policy, model=model, stats=stats)
            return jax.tree.leaves(state._replace(policy=policy, learner=learner))

        def watch(leaves: Any, rollout: Trajectory, seeds: Array) -> Any:
            state, *rest = watched(engine, whole(leaves), rollout, seeds)
            return jax.tree.leaves(state), *rest

        news = np.zeros((lanes, 2), np.float32), shapes.policy.stats, np.int32(0)
        steps = engine.blank_rollout(shapes), self._seeds
        compiling = [
            Program(join, self.device, shared).compile(),
            Program(follow, self.device, leaves, *news).compile(),
            Program(watch, self.device, leaves, *steps, donate=0).compile(),
        ]
        self._join, self._follow, self._watch = (program.result() for program in compiling)
        return list(range(len(shared)))

    def wave(self, iteration: int, shared: Any, *news: Any) -> Generator[None, None, Bulky]:
        """Play a wave, from a whole state or from what the last wave brought."""
        if shared is None:
            self._leaves = self._follow(self._leaves, *news, np.int32(iteration))
        else:
            self._leaves = self._join(shared)
        self.source.restart(max(self._iteration + 1, iteration))
        over, tapes = False, []
        while not over:
            rollout = yield from self.play(self._leaves, iteration)
            self._leaves, over, totals, tape = self._watch(self._leaves, rollout, self._seeds)
            tapes.append([*map(np.asarray, tape)])
        stacked = [np.stack(values) for values in zip(*tapes, strict=True)]
        return Bulky((np.asarray(totals), stacked), self.report(len(tapes)))


class Selector(Learner):
    def compile(self) -> None:
        engine, own, seeds = self.engine, shapes_of(self.engine), seed_table(0)
        blank = engine.blank_rollout(own)
        tape = jax.eval_shape(partial(watched, engine), own, blank, seeds)[3]

        def stats_after(rollout: Trajectory, state: State, tape: Any) -> Any:
            with playing(tape):
                state = state._replace(carries=engine.first_carries(seeds))
                return engine.noticed(state, rollout).policy.stats

        def notice(state: State, tally: Tally, _: Array, tape: Any) -> Any:
            stats = stats_after(padded(blank, (), ()), state, tape)
            return state._replace(policy=replace(state.policy, stats=stats)), tally, None

        def select(state: State, tally: Tally, _: Array, totals: Array, at: Array) -> Any:
            model, learner, metrics = advanced(self.task, 0, state, totals, at)
            state, tally = state.moved(model, learner), engine.counted(tally, metrics)
            return state, engine.gauged(state, tally, engine.clock(at)), state.policy.stats

        require_taped(stats_after, blank, own, tape)
        self._notice = self.program(notice, tape) if tape else None
        totals = np.zeros((self.task.actors * engine.lanes, 2), np.float32)
        self._select = self.program(select, totals, np.int32(0))

    def shared(self, wanted: Sequence[int]) -> list[np.ndarray]:
        return self.publish(wanted).load

    def select(self, iteration: int, *results: Any) -> tuple[np.ndarray, Any]:
        """The news for actors: every lane's totals, and the add-ons' statistics."""
        for _, tapes in results:
            for tape in zip(*tapes, strict=True):
                self._notice(list(tape))  # type: ignore[misc]
        totals = np.concatenate([totals for totals, _ in results])
        return totals, jax.tree.map(np.array, self._select(totals, np.int32(iteration)))


class Evolution(Driver):
    """An iteration is one actor's rollout, and training goes by whole waves."""

    actor_role: ClassVar[type[Actor]] = Player
    learner_role: ClassVar[type[Learner]] = Selector

    def _learners_engine(self) -> Engine:
        self._results: dict[int, tuple[Played, Any]] = {}
        self._news: Sequence[Any] = ()
        self._informed: set[tuple[int, int]] = set()  # the actors' lives that played the last wave
        return replace(self.task.engine, names={})

    def _publish(self) -> None:
        pass

    def _turn(self) -> None:
        for actor in [a for a in self.idle if a.ready and a.index not in self._results]:
            start = (None, *self._news)
            if (actor.index, actor.life) not in self._informed:
                start = (self.learners.first("shared", actor.prepared),)
            self._informed.add((actor.index, actor.life))
            keep = partial(self._results.__setitem__, actor.index)
            self.set_playing(actor, keep, "wave", self.iteration, *start)
        self.crew.wait()
        if len(self._results) == len(self.actors):
            reports, results = zip(*(self._results.pop(a.index) for a in self.actors), strict=True)
            iteration = self.iteration + sum(report.rollouts for report in reports)
            try:
                self._news = self.learners.first("select", iteration, *results)
            except Lost:  # with its node, so the wave is played again
                self.counts["lost_steps"] += (iteration - self.iteration) * self.stride
                return self._informed.clear()
            self.iteration = iteration
            self.meter.totals["learner"] += 1
