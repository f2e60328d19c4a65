"""Ape-X's layout, for any method with a replay: actors fill shards, which feed the learners."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.curves import Clock
from canter.core.device import Program
from canter.core.errors import ProcessError, SettingError
from canter.core.seeds import derive_seed
from canter.core.types import WEIGHT, Trajectory
from canter.runners.cluster.actor import Actor, Parcel
from canter.runners.cluster.crew import Lost, Member
from canter.runners.cluster.driver import Driver
from canter.runners.cluster.learner import Learner
from canter.runners.cluster.process import Bulky, Role
from canter.runners.cluster.rounds import AHEAD, Waiting
from canter.runners.cluster.shard import Shard, Stock, together
from canter.runners.cluster.tracing import padded, read_by
from canter.runners.engine import Engine, State, Tally, key_for, seed_table
from canter.runners.runner import CHUNK_SECONDS, Arrays, size_in_bytes

LEAST_SENT = 32  # steps of each lane in an actor's message
MOST_BATCHES, MOST_BYTES = 64, 2**25  # in a shard's


def batches_in(engine: Engine) -> int:
    """How many travel together: those that one actor's rollout pays for, within limits."""
    plan = engine.schedule
    size = 2 * size_in_bytes(engine.spec.obs.zeros()) * plan.window * plan.batch
    paid = round(plan.updates_per_step * engine.steps_per_iteration)
    return max(min(paid, MOST_BATCHES, MOST_BYTES // size), 1)


class RankingActor(Actor):
    """It gives each new window the priority that the method's own update would."""

    def compile_digest(self) -> list[int]:
        engine, shapes, window = self.engine, self.shapes, self.engine.schedule.window
        if not engine.schedule.prioritized:
            return []

        def ranked(state: State, tail: Any, rollout: Trajectory, seeds: Array, at: Array) -> Any:
            steps = jax.tree.map(lambda *parts: jnp.concatenate(parts), tail, rollout)
            rows = jnp.arange(window)[:, None] + jnp.arange(len(rollout.first))
            batch = jax.tree.map(lambda x: jax.lax.collapse(x[rows], 1, 3), steps)
            key, tally = partial(key_for, seeds, iteration=at), engine.empty_tally()
            priority: Any = engine.study(state, tally, batch, key, engine.clock(at))[2]
            tail = jax.tree.map(lambda x: x[len(rollout.first) :], steps)
            return tail, priority.reshape(rollout.first.shape)

        blank, self._seeds, self._unknown = (
            engine.blank_rollout(shapes),
            seed_table(self.seed),
            True,
        )
        self._tail = jax.tree.map(lambda x: np.zeros((window - 1, *x.shape[1:]), x.dtype), blank)
        rest = self._tail, blank, self._seeds, np.int32(0)
        self._read = read = read_by(ranked, shapes, *rest)
        leaves = [jax.tree.leaves(shapes)[place] for place in read]
        program = Program(
            lambda x, *rest: ranked(padded(shapes, read, x), *rest), self.device, leaves, *rest
        )
        self._rank = program.compile().result()
        return read

    def digest(self, weights: dict[int, Any], rollout: Trajectory, iteration: int) -> Any:
        plan = self.engine.schedule
        if not plan.prioritized:
            return rollout, np.zeros(rollout.first.shape, np.float32)
        leaves, at = [weights[place] for place in self._read], np.int32(iteration)
        self._tail, found = self._rank(leaves, self._tail, rollout, self._seeds, at)
        priority = np.array(found, np.float32)
        if self._unknown:  # these windows begin before this actor did
            priority[: plan.window - 1], self._unknown = np.nan, False
        return rollout, priority


class BatchLearner(Learner):
    def compile(self) -> None:
        engine, plan = self.engine, self.task.engine.schedule
        blank = self.task.engine.blank_rollout(self.shapes)
        lead = plan.window, batches_in(self.task.engine), engine.schedule.batch
        batches = jax.tree.map(lambda x: x.update(shape=(*lead, *x.shape[2:])), blank)
        if plan.prioritized:
            batches = batches._replace(extras=batches.extras | {WEIGHT: batches.reward})

        def study(state: State, tally: Tally, seeds: Array, batches: Any, *when: Array) -> Any:
            clock = Clock(when[0], engine.total_steps)

            def update(carry: tuple[State, Tally], index: Array) -> Any:
                batch = jax.tree.map(lambda x: x[:, index], batches)
                key = partial(key_for, seeds, iteration=when[1], index=index)
                state, tally, priority = engine.study(*carry, batch, key, clock)
                return (state, tally), priority if plan.prioritized else None

            carry, priorities = jax.lax.scan(update, (state, tally), jnp.arange(lead[1]))
            return *carry, priorities

        def notice(state: State, tally: Tally, _: Array, rollout: Any, lanes: Array) -> Any:
            return *self.on_lanes(state, lanes, lambda x: (engine.absorb(x, rollout), tally)), None

        self._study = self.program(study, batches, np.float32(0), np.int32(0), pooling=True)
        self._noticing, self._notice = notice, dict[int, Any]()
        if any(addon.learns for addon in engine.addons):
            self._notice[plan.rollout] = self.program(notice, blank, self.lanes_of([0]))

    def study(self, batches: Trajectory, steps: int, key: int) -> Bulky:
        priorities = self._study(batches, np.float32(steps), np.int32(key))
        return self.publish(note=priorities if priorities is None else np.asarray(priorities))

    def notice(self, parcel: Parcel) -> None:
        """Let the add-ons learn from a rollout."""
        rollout, lanes = parcel.content[0], self.lanes_of([parcel.actor])
        if (length := len(rollout.first)) not in self._notice:  # it is from a log
            self._notice[length] = self.program(self._noticing, rollout, lanes)
        self._notice[length](rollout, lanes)


class Drawn(NamedTuple):
    shard: Member
    life: int
    places: np.ndarray
    batches: Any


class Replays(Driver):
    """An iteration is one actor's rollout. Learners wait when they are ahead of `updates_per_step`,
    and actors when the learners are far behind it, so samples per insert are as on one machine.
    """

    actor_role: ClassVar[type[Actor]] = RankingActor
    learner_role: ClassVar[type[Learner]] = BatchLearner
    takes: ClassVar[set[str]] = {"learners", "shards", "queue_size"}

    def launch(self) -> None:
        super().launch()
        self.shards = self.role("shard")

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        super().restore(members, iteration)
        for actor in range(self.options.actors):
            prefix = f"shards.{actor}."
            own = {n.removeprefix(prefix): x for n, x in members[0].items() if n.startswith(prefix)}
            if own:  # its shard may have been down
                self._tell(actor, "restore", own)

    def absorb(self, rollout: Trajectory) -> None:
        each = self.task.engine.lanes
        for actor in range(self.options.actors):
            own = jax.tree.map(lambda x, at=actor * each: x[:, at : at + each], rollout)
            self._tell(actor, "absorb", own)
            if self._notices:
                self.learners.each("notice", Parcel(actor, 0, 0, (own,)))

    def arrays(self, member: int) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for shard in filter(lambda shard: shard.ready, self.shards):
            with suppress(Lost):
                arrays |= self.crew.get([(shard, "arrays")])[0]
        return super().arrays(member) | arrays

    def metrics(self) -> list[dict[str, float]]:
        totals, held = self.meter.totals, together(self._stocks.values()).steps
        sampled = totals["learner"] * self.engine.schedule.batch
        found = {"replay_steps": held, "samples_per_insert": sampled / max(totals["inserted"], 1)}
        return [super().metrics()[0] | found]

    def _actors_engine(self, engine: Engine) -> Engine:
        plan: Any = engine.schedule
        rollout = plan.rollout * math.ceil(max(LEAST_SENT, plan.window) / plan.rollout)
        share, least = plan.buffer_size // self.options.actors, rollout * engine.lanes
        if share < least:
            raise SettingError(
                f"buffer_size={plan.buffer_size} cannot hold a rollout from each actor. Make it at "
                f"least {least * self.options.actors}."
            )
        return replace(engine, schedule=replace(plan, rollout=rollout, buffer_size=share))

    def _learners_engine(self) -> Engine:
        options, engine = self.options, self.task.engine
        if (options.shards or 1) > options.actors or engine.schedule.batch % options.learners:
            raise SettingError(
                f"There can be no more shards than actors, and learners must divide a batch's "
                f"{engine.schedule.batch} windows. Change shards, learners or batch_size."
            )
        self._batches, self._random = batches_in(engine), random.Random(self._env_seed)
        self._notices = any(addon.learns for addon in engine.addons)
        self._stocks: dict[int, Stock] = {}
        self._queue, self._drawn = list[Waiting](), deque[Drawn]()
        self._unstored = Counter[int]()  # each actor's rollouts that no shard has taken yet
        self._owed = 0.0  # updates
        self._drawing = self._studying = self._version = 0
        batch = engine.schedule.batch // options.learners
        schedule = replace(engine.schedule, buffer_size=None, batch=batch)
        return replace(engine, schedule=schedule, names={})

    def _members(self) -> list[Member]:
        options, count = self.options, self.options.shards or 1

        def shard(index: int, life: int) -> Callable[[], Role]:
            actors = list(range(index, options.actors, count))
            seed = derive_seed(self._env_seed, "shard", index, life)
            return partial(
                Shard, self.task, actors, self._batches, self.learning.schedule.batch, seed
            )

        def without(index: int) -> str:
            steps = int(self._stocks.pop(index, Stock()).steps)
            self.counts["lost_steps"] += steps
            return f", with its {steps:,} steps"

        needs = options.shard_cpus, options.shard_gpus
        return super()._members() + [
            Member("shard", i, partial(shard, i), *needs, on_loss=partial(without, i))
            for i in range(count)
        ]

    def _turn(self) -> None:
        learners, stocks = self.options.learners, self._stocks.items()
        mass = {self.shards[index]: stock.mass for index, stock in stocks if stock.mass > 0}
        self._insert(held_back=bool(mass))
        wanted = learners * min(AHEAD, self._owed // self._batches)
        while mass and self._drawing + len(self._drawn) < wanted:
            self._draw(self._random.choices(list(mass), list(mass.values()))[0])
        while len(self._drawn) >= learners and self._studying < AHEAD:
            self._study([self._drawn.popleft() for _ in range(learners)])
        for actor in [actor for actor in self.idle if actor.ready]:
            if self._unstored[actor.index] < self.options.queue_size:
                self.set_playing(actor, partial(self._arrive, actor.index, self._version))
        self.crew.wait(0 if self._has_arrived() else CHUNK_SECONDS)

    def _arrive(self, actor: int, version: int, played: Any) -> None:
        self._unstored[actor] += 1
        self._queue.append(Waiting(actor, version, played[1]))

    def _insert(self, held_back: bool) -> None:
        engine = self.task.engine
        steps = engine.steps_per_iteration
        paid = engine.schedule.updates_per_step * steps
        slack = paid * self.options.actors + AHEAD * self._batches
        for one in list(self._queue):
            if self._has_arrived() or (held_back and self._owed > slack):
                return
            if not (shard := self._shard_of(one.actor)).ready:
                continue

            def settled(stock: Stock | None = None, actor: int = one.actor) -> None:
                self._unstored[actor] -= 1
                if stock is None:
                    self.counts["lost_steps"] += steps
                else:
                    self._stocks[self._shard_of(actor).index] = stock

            self.meter.note("queue", len(self._queue))
            self.meter.note("lag", self._version - one.version)
            self.meter.totals.update(shard=steps, inserted=steps)
            self._queue = [other for other in self._queue if other is not one]
            self.crew.ask(shard, "add", one.parcel, self.iteration, then=settled, lost=settled)
            for learner in self.learners.members * self._notices:
                self.crew.ask(learner, "notice", one.parcel)
            self._owed += paid * (self.iteration >= engine.first_due)
            self.iteration += 1

    def _draw(self, shard: Member) -> None:
        def drawn(places: np.ndarray, batches: Any) -> None:
            self._drawing, shard.failures = self._drawing - 1, 0
            self.meter.totals["shard"] += places.shape[1]
            self._drawn.append(Drawn(shard, shard.life, places, batches))

        def lost() -> None:
            self._drawing -= 1

        self._drawing += 1
        how = self.iteration, together(self._stocks.values()).least
        self.crew.ask(shard, "sample", *how, then=drawn, lost=lost, bulky=True)

    def _study(self, each: list[Drawn]) -> None:
        def studied(priorities: list[Any], weights: Any) -> None:
            self._studying, self.weights = self._studying - 1, weights
            self._version += self._batches
            self.meter.totals["learner"] += self._batches
            for (shard, life, places, _), priority in zip(each, priorities, strict=True):
                if priority is not None and shard.life == life:
                    then = partial(self._stocks.__setitem__, shard.index)
                    self.crew.ask(shard, "rank", places, priority, self.iteration, then=then)

        def lost() -> None:
            self._studying -= 1

        self.meter.note(
            "batch_queue", self._batches * (len(self._drawn) // len(each) + self._studying)
        )
        self._studying, self._owed = self._studying + 1, self._owed - self._batches
        key = int(self._random.getrandbits(31))
        self.learners.work("study", [(one.batches, self.steps, key) for one in each], studied, lost)

    def _shard_of(self, actor: int) -> Member:
        return self.shards[actor % len(self.shards)]

    def _tell(self, actor: int, method: str, what: Any) -> None:
        shard = self._shard_of(actor)
        try:
            (self._stocks[shard.index],) = self.crew.get([(shard, method, actor, what)])
        except Lost:
            raise ProcessError(f"{shard} died while it was being filled. Start again.") from None
