"""The layout for methods that learn from rollouts: in step as PPO, or through a queue as IMPALA."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from canter.core.errors import SettingError
from canter.core.types import Trajectory
from canter.runners.cluster.actor import Parcel, Streams
from canter.runners.cluster.crew import Member
from canter.runners.cluster.driver import Driver
from canter.runners.cluster.learner import Learner
from canter.runners.cluster.process import Bulky
from canter.runners.engine import Engine, State, Tally

AHEAD = 2  # updates that a learner is given at once, so that it never waits for the driver


class RolloutLearner(Learner):
    def compile(self) -> None:
        engine, self._streams = self.engine, Streams()

        def learn(
            state: State, tally: Tally, seeds: Array, rollout: Trajectory, lanes: Array, at: Array
        ) -> Any:
            work = partial(engine.learn, tally=tally, rollout=rollout, seeds=seeds, iteration=at)
            return *self.on_lanes(state, lanes, work), None

        args = engine.blank_rollout(self.shapes), np.zeros(engine.lanes, np.int32), np.int32(0)
        self._learn = self.program(learn, *args, pooling=True)

    def learn(self, iteration: int, *parcels: Parcel) -> Bulky:
        parts = [
            self._streams.cut(p, p.content) if self.engine.ring else p.content for p in parcels
        ]
        rollout = jax.tree.map(lambda *x: np.concatenate(x, 1), *parts) if parts[1:] else parts[0]
        self._learn(rollout, self.lanes_of([p.actor for p in parcels]), np.int32(iteration))
        return self.publish()


class Waiting(NamedTuple):
    actor: int
    version: int  # the updates that its policy had had
    parcel: Any


class Rounds(Driver):
    """An iteration is an update, on a rollout from each of some actors.

    An actor waits while its rollout would be too old by the time that it was used. One that comes
    too late all the same, from a slow actor, is dropped. With no lag allowed, all go in step.
    """

    learner_role: ClassVar[type[Learner]] = RolloutLearner
    takes: ClassVar[set[str]] = {"learners", "max_lag", "actors_per_update", "queue_size"}

    @property
    def stride(self) -> int:
        return self.learning.steps_per_iteration * self.options.learners

    def _learners_engine(self) -> Engine:
        options, engine = self.options, self.engine
        actors, learners, plan = options.actors, options.learners, engine.schedule
        in_step = options.max_lag == 0 or not (plan.lag or options.max_lag)
        everyone = in_step or plan.buffer_size is not None  # a replay has a column for each lane
        taken = options.actors_per_update or (actors if everyone else self._usually_taken())
        if actors % learners or taken % learners:
            raise SettingError(
                f"learners={learners} must divide actors ({actors}) and actors_per_update "
                f"({taken}), so that each has an equal part of a batch."
            )
        if taken > actors or (everyone and taken < actors):
            raise SettingError(
                f"actors_per_update={taken} does not suit {actors} actors. It can be fewer only "
                "with max_lag above 0 and no replay_ratio."
            )
        usual = plan.lag * math.ceil(actors / taken)
        self._max_lag = usual if options.max_lag is None else options.max_lag
        self._each = taken // learners  # rollouts for each learner
        self._queue: list[Waiting] = []
        self._version = self._updating = 0
        lanes = self._each * self.task.engine.lanes
        schedule = replace(engine.agent.schedule(lanes), rollout=plan.rollout)
        return replace(engine, lanes=lanes, schedule=schedule, names={})

    def _usually_taken(self) -> int:
        """The quicker half."""
        return max(self.options.actors // self.options.learners // 2, 1) * self.options.learners

    def _published(self, _: Any, weights: Any) -> None:
        self.weights, self._version = weights, self.iteration

    def _has_arrived(self) -> bool:
        return self.iteration >= self.end and not self._updating

    def _turn(self) -> None:
        while self._updating < AHEAD and self.iteration < self.end and self._update():
            pass
        self._set_going()
        self.crew.wait()

    def _set_going(self) -> None:
        teams, behind = self.options.learners, self.iteration - self._version
        held = Counter(one.actor for one in self._queue)
        held.update(actor.index for actor in set(self.actors) - set(self.idle))
        of_team = Counter(index % teams for index in held.elements())
        for actor in [actor for actor in self.idle if actor.ready]:
            own, team = held[actor.index], actor.index % teams
            lag = behind + max(of_team[team] // self._each, own)
            if lag <= self._max_lag and own < self.options.queue_size:
                of_team[team] += 1
                self.set_playing(actor, partial(self._arrive, actor, self._version))

    def _arrive(self, actor: Member, version: int, played: Any) -> None:
        self._queue.append(Waiting(actor.index, version, played[1]))

    def _update(self) -> bool:
        """Begin one, if each learner has enough rollouts."""
        fresh = [one for one in self._queue if self.iteration - one.version <= self._max_lag]
        late, self._queue = len(self._queue) - len(fresh), fresh
        self.counts["dropped_steps"] += late * self.task.engine.steps_per_iteration
        teams: list[dict[int, Waiting]] = [{} for _ in range(self.options.learners)]
        for one in fresh:
            if len(team := teams[one.actor % len(teams)]) < self._each:
                team.setdefault(one.actor, one)
        if any(len(team) < self._each for team in teams):
            return False
        self.meter.note("queue", len(fresh))
        for one in (one for team in teams for one in team.values()):
            self.meter.note("lag", self.iteration - one.version)
            self._queue = [other for other in self._queue if other is not one]
        each = [(self.iteration, *(team[actor].parcel for actor in sorted(team))) for team in teams]
        self.iteration, self._updating = self.iteration + 1, self._updating + 1
        updated = partial(self._updated, self.iteration)
        self.learners.work("learn", each, updated, partial(self._missed, updated))
        return True

    def _updated(self, version: int, _: Any, weights: Any) -> None:
        self._updating -= 1
        self.meter.totals["learner"] += 1
        if version > self._version:
            self.weights, self._version = weights, version

    def _missed(self, updated: Any) -> None:
        """A rollout was lost with its node, on its way to the learner."""
        self.counts["lost_steps"] += self.stride
        self.crew.ask(self.learners.members[0], "publish", then=updated, bulky=True)
