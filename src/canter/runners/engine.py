"""Choosing an action and learning from a rollout: the steps that every runner shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action
from canter.core.agent import Addon, Agent
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.infos import Notes
from canter.core.keys import method_key
from canter.core.noise import NOISE, draw_noise, takes_noise
from canter.core.observations import Observation
from canter.core.policy import PurePolicy, new_policy, shown_by
from canter.core.seeds import seed_words
from canter.core.spec import Spec
from canter.core.trees import filled
from canter.core.types import (
    DUE,
    INFO,
    LANE,
    PRIORITY,
    RANK,
    WEIGHT,
    Judge,
    Metrics,
    Schedule,
    Trajectory,
)
from canter.ops.gradient import layer_norms
from canter.ops.pooling import learners, spread
from canter.replay.ring import Replay, Ring, Windows

MOST_METRICS, MOST_WITH_NORMS = 32, 512
PURPOSES = ["init", "act", "sample", "update", "env", "round", "start", "resample", "restart"]
PURPOSES += ["carry", "train"]
Keys = Callable[[str], Array]
"""From a purpose to its key."""


def seed_table(seed: int) -> np.ndarray:
    """The key data of each purpose, as one array."""
    return np.stack([seed_words(seed, purpose) for purpose in PURPOSES])


def words_for(seeds: Array, purpose: str) -> Array:
    return seeds[PURPOSES.index(purpose)]


def key_for(seeds: Array, purpose: str, iteration: Any = 0, index: Any = 0) -> Array:
    return method_key(words_for(seeds, purpose), iteration, index)


class State(NamedTuple):
    """All that has been learned."""

    policy: PurePolicy
    learner: Any  # the method's own state
    carries: dict[str, Any]  # of each add-on
    replay: Replay | None

    def moved(self, model: Any, learner: Any) -> State:
        return self._replace(policy=replace(self.policy, model=model), learner=learner)


class Choice(NamedTuple):
    action: Action
    memory: Array  # before the step
    extras: dict[str, Array]


class Tally(NamedTuple):
    """Metrics since the last report. They have fixed slots, so one trace of `update` is enough."""

    sums: Any
    updates: Any
    gauges: Any


@dataclass(frozen=True)
class Engine:
    """A method with its add-ons, on one task. An iteration is a rollout, then learning from it."""

    agent: Agent
    addons: tuple[Addon, ...]
    spec: Spec
    lanes: int
    total_steps: Any
    schedule: Schedule
    debug_nans: bool = False
    judge: Judge | None = None
    rank: float | None = None  # of the actor that has these lanes
    names: dict[str, list[str]] = field(default_factory=dict)  # of a tally's slots, once traced

    @classmethod
    def of(
        cls,
        agent: Agent,
        addons: tuple[Addon, ...],
        spec: Spec,
        lanes: int,
        steps: int,
        debug_nans: bool = False,
        find_judge: Callable[[Spec], Judge] | None = None,
    ) -> Engine:
        agent.check(shown_by(addons, spec))
        plan = agent.schedule(lanes)
        for addon in addons:
            addon.check(spec, plan, addons)
            addon.check_agent(agent, plan)
        judge = find_judge(spec) if find_judge and any(a.needs_goals for a in addons) else None
        return cls(agent, addons, spec, lanes, float(steps), plan, debug_nans, judge)

    @property
    def steps_per_iteration(self) -> int:
        return self.schedule.rollout * self.lanes

    @property
    def notes(self) -> Notes:
        """In the order of their places among a trajectory's extras."""
        return tuple(
            sorted(dict(note for addon in self.addons for note in addon.needs_info).items())
        )

    @property
    def ring(self) -> Ring | None:
        plan = self.schedule
        if plan.buffer_size is None:
            return None
        return Ring.sized(self.spec, self.lanes, plan.buffer_size, plan.rollout, plan.window)

    def empty_tally(self, *lead: int) -> Tally:
        slots = np.zeros((*lead, self._most_metrics), np.float32)
        return Tally(slots, np.zeros(lead, np.float32), slots)

    def clock(self, iteration: Any, time: Any = 0) -> Clock:
        rounds = jnp.float32(iteration) * self.schedule.rollout + jnp.float32(time)
        return Clock(rounds * (self.lanes * learners()), self.total_steps)

    def init(self, seeds: Array, weights: Mapping[str, Array]) -> State:
        """A new state, whose policy starts from any named `weights`."""
        policy = filled(
            new_policy(self.agent, self.addons, self.spec, key_for(seeds, "init")), weights
        )
        learner = self.agent.start(policy.model, self.lanes, key_for(seeds, "start"))
        state = State(policy, learner, self.first_carries(seeds), None)
        if self.ring is None:
            return state
        replay = self.ring.init(self.blank_rollout(state), self.schedule.prioritized)
        return state._replace(replay=replay)

    def first_carries(self, seeds: Any) -> dict[str, Any]:
        return {
            name: addon.first_carry(self.spec, self.lanes, key_for(seeds, "carry", place))
            for place, (name, addon) in enumerate(self._by_name.items())
        }

    def actor(self, state: State) -> PurePolicy:
        """The part of the state that acting needs."""
        policy = state.policy
        return PurePolicy(
            self.agent.explorer(policy.model, state.learner), policy.stats, policy.addons
        )

    def acting_places(self, shapes: State) -> tuple[list[int], Any]:
        """Which of a state's leaves are those of its `actor`, and that tree's structure."""
        leaves, structure = jax.tree.flatten(shapes)
        return jax.tree.flatten(self.actor(jax.tree.unflatten(structure, range(len(leaves)))))

    def memory_size(self, state: State) -> int:
        """The columns that each lane carries from step to step."""
        return state.policy.model.memory_size + self.agent.noise_size(self.spec)

    def scores_once(self, state: State) -> bool:
        """Whether the method restarts episodes, so that only each lane's first one is scored."""
        return jax.eval_shape(self.agent.restarts, state.learner) is not None

    def blank_rollout(self, state: State) -> Trajectory:
        """The shapes of a rollout."""

        def one_step(actor: PurePolicy) -> Trajectory:
            obs, flag = self.spec.obs.zeros(self.lanes), jnp.zeros(self.lanes, bool)
            memory, key = jnp.zeros((self.lanes, self.memory_size(state))), jax.random.key(0)
            choice, _ = self.act(actor, obs, memory, flag, key, key, self.clock(0))
            reward = jnp.zeros(self.lanes, jnp.float32)
            return Trajectory(obs, choice.action, reward, obs, flag, flag, flag, *choice[1:])

        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.schedule.rollout, *x.shape), x.dtype),
            jax.eval_shape(one_step, self.actor(state)),
        )

    def act(
        self,
        actor: PurePolicy,
        obs: Observation,
        memory: Array,
        first: Array,
        key: Array,
        round_key: Array,
        clock: Clock,
        group: Any = 0,
    ) -> tuple[Choice, Array]:
        """What to do and record, and the memory after this step. `round_key` lasts a rollout.

        Its extras have room for the `notes`, which runners fill in after the step.
        """
        memory, lanes = jnp.where(first[:, None], 0.0, memory), len(first)
        noise = {NOISE: draw_noise(key, round_key, first.shape)} if takes_noise(actor) else {}
        lane = jnp.arange(lanes) + lanes * group
        rank = lane / max(self.lanes - 1, 1) if self.rank is None else jnp.full(lanes, self.rank)
        seen = actor.see(obs) | noise | {LANE: lane, RANK: rank}
        action, after, extras = self.agent.act(actor.model, seen, memory, key, clock)
        memory = memory[:, : memory.shape[1] - self.agent.noise_size(self.spec)]
        extras = extras | {INFO + key: jnp.zeros((lanes, size)) for key, size in self.notes}
        return Choice(action, memory, extras if self.ring else extras | noise), after

    def learn(
        self,
        state: State,
        tally: Tally,
        rollout: Trajectory,
        seeds: Array,
        iteration: Array,
        once: bool = False,
    ) -> tuple[State, Tally]:
        """Make the updates that are due, or with `once` a single one in any case."""
        (state, rollout), clock = self.stored(state, rollout), self.clock(iteration)
        replay = state.replay

        def update(index: Any, carry: tuple[State, Any, Tally]) -> tuple[State, Any, Tally]:
            state, priorities, tally = carry
            key = partial(key_for, seeds, iteration=iteration, index=index)
            batch, leaves = rollout, None
            if replay:
                batch, leaves = self.sample(replay, priorities, key, index == 0, clock)
            state, metrics = self.updated(state, spread(batch), key, clock)
            if priorities:
                exponent, _ = self.agent.priority_exponents(clock)
                priorities = priorities.update(leaves, metrics[PRIORITY], exponent)
            return state, priorities, self.counted(tally, metrics)

        due = 1 if once else self._updates_due(iteration)
        carry = state._replace(replay=None), replay and replay.priorities, tally
        # A loop of no rounds stays a loop under vmap, where a cond would run both its branches.
        carry = (
            update(0, carry) if isinstance(due, int) else jax.lax.fori_loop(0, due, update, carry)
        )
        state, priorities, tally = carry
        state = state._replace(replay=replay._replace(priorities=priorities) if replay else None)
        # Statistics move last, so that the method learned under the ones that it acted under.
        state = self.noticed(state, rollout)
        return state, self.gauged(state, tally, clock)

    def study(
        self, state: State, tally: Tally, batch: Trajectory, key: Keys, clock: Clock
    ) -> tuple[State, Tally, Array | None]:
        """One update, on a raw batch from a log or another process, and its new priorities."""
        state, metrics = self.updated(state, batch, key, clock)
        return state, self.gauged(state, self.counted(tally, metrics), clock), metrics.get(PRIORITY)

    def updated(
        self, state: State, raw: Trajectory, key: Keys, clock: Clock
    ) -> tuple[State, Metrics]:
        """After the add-ons, and then the method, have learned from one batch."""
        batch, carries = self.as_seen(state.policy, raw, key("sample")), {}
        metrics: Metrics = {}
        for place, (name, addon) in enumerate(self._by_name.items()):
            own = raw._replace(reward=batch.reward), jax.random.fold_in(key("train"), place)
            carries[name], reward, more = addon.learn_from(state.carries[name], *own, clock)
            batch, metrics = batch._replace(reward=reward), metrics | more
        model, learner, more = self.agent.update(
            state.policy.model, state.learner, batch, key("update"), clock
        )
        return state.moved(model, learner)._replace(carries=carries), more | metrics

    def absorb(self, state: State, rollout: Trajectory) -> State:
        """All that `learn` does with experience, but for the method's updates."""
        return self.noticed(*self.stored(state, rollout))

    def stored(self, state: State, rollout: Trajectory) -> tuple[State, Trajectory]:
        """After the add-ons have recorded a rollout, and any replay has taken it."""
        carries, replay, ring = dict(state.carries), state.replay, self.ring
        for name, addon in self._by_name.items():
            carries[name], rollout = addon.record(carries[name], rollout)
        replay = ring.add(replay, rollout, self.schedule.window) if ring and replay else None
        return state._replace(carries=carries, replay=replay), rollout

    def noticed(self, state: State, rollout: Trajectory) -> State:
        """After the add-ons have learned from a rollout."""
        stats, carries = dict(state.policy.stats), dict(state.carries)
        for name, addon in self._by_name.items():
            stats[name], carries[name] = addon.update(
                stats[name], carries[name], rollout, self.agent
            )
        return state._replace(policy=replace(state.policy, stats=stats), carries=carries)

    def gauged(self, state: State, tally: Tally, clock: Clock) -> Tally:
        gauges = self.agent.gauges(clock)
        for name, addon in self._by_name.items():
            gauges = gauges | addon.gauges(state.policy.model, state.carries[name], clock)
        norms = layer_norms("weight", state.policy.model) if self.agent.log_norms else {}
        return tally._replace(gauges=self._slots("gauges", gauges | norms))

    def as_seen(self, policy: PurePolicy, batch: Trajectory, key: Array) -> Trajectory:
        """A rollout is seen under the noise that it was acted under, and a replay under new."""
        obs, next_obs = policy.see(batch.obs), policy.see(batch.next_obs)
        if takes_noise(policy):
            fresh = draw_noise(key, key, (2, *batch.reward.shape))
            noise, next_noise = [batch.extras[NOISE]] * 2 if NOISE in batch.extras else fresh
            obs, next_obs = obs | {NOISE: noise}, next_obs | {NOISE: next_noise}
        batch = batch._replace(obs=obs, next_obs=next_obs)
        for name, addon in self._by_name.items():
            batch = addon.relabel(policy.stats[name], batch)
        return batch

    @property
    def _by_name(self) -> dict[str, Addon]:
        return {type(addon).__name__: addon for addon in self.addons}

    def sample(
        self, replay: Replay, priorities: Any, key: Keys, first: Any, clock: Clock
    ) -> tuple[Trajectory, Array | None]:
        """A raw batch, and the leaves of the priorities that it came from."""
        plan, ring, leaves, extras = self.schedule, self.ring, None, {}
        assert ring is not None
        if priorities:
            uniform = jax.random.uniform(key("sample"), (len(priorities.sums), plan.batch))
            leaves, weight = priorities.draw(uniform, self.agent.priority_exponents(clock)[1])
            (start, lane), extras = ring.place_of(replay, leaves), {WEIGHT: weight[None]}
        else:
            start, lane = ring.uniform(replay, key("sample"), plan.batch, plan.window)
        if plan.fresh:
            start = jnp.where(first, replay.steps_written - plan.window, start)
            lane = jnp.where(first, jnp.arange(plan.batch) % self.lanes, lane)
        windows = Windows(ring, replay, start, lane, self.judge)
        batch = windows.read(plan.window)
        for addon in self.addons:
            batch = addon.resample(batch, windows, key("resample"))
        extras = {name: jnp.broadcast_to(x, batch.reward.shape) for name, x in extras.items()}
        return batch._replace(extras=batch.extras | extras), leaves

    def counted(self, tally: Tally, metrics: Mapping[str, Array]) -> Tally:
        logged = {name: x for name, x in metrics.items() if name not in (PRIORITY, DUE)}
        slots, due = self._slots("sums", logged), metrics.get(DUE, True)
        return Tally(tally.sums + jnp.where(due, slots, 0), tally.updates + due, tally.gauges)

    def read(self, tally: Tally) -> dict[str, float]:
        """A tally's means and gauges, by name."""
        sums, updates, gauges = map(np.asarray, tally)
        means = dict(zip(self.names["sums"], sums / updates, strict=False)) if updates else {}
        values = means | dict(zip(self.names["gauges"], gauges, strict=False))
        return {name: float(str(value)) for name, value in values.items()}  # float32's digits only

    @property
    def first_due(self) -> int:
        """The first iteration that is learned from."""
        plan, steps = self.schedule, self.steps_per_iteration * learners()
        return max(
            math.ceil(plan.warmup / steps) - 1,
            math.ceil(plan.window / plan.rollout) - 1,
            *(math.ceil(addon.warmup / steps) for addon in self.addons),
        )

    def _updates_due(self, iteration: Array) -> Any:
        plan, steps, start = self.schedule, self.steps_per_iteration, self.first_due
        started = iteration >= min(start, 2**31 - 1)
        if plan.buffer_size is None:
            return started.astype(jnp.int32) if start else 1
        whole, part = divmod(round(plan.updates_per_step * steps, 9), 1)
        rate = Fraction(part).limit_denominator(2**15)
        phase = iteration % rate.denominator * rate.numerator % rate.denominator
        return started * (
            int(whole) + (phase + rate.numerator >= rate.denominator).astype(jnp.int32)
        )

    @property
    def _most_metrics(self) -> int:
        return MOST_WITH_NORMS if self.agent.log_norms else MOST_METRICS

    def _slots(self, kind: str, values: Mapping[str, Array]) -> Array:
        if len(values) > (most := self._most_metrics):
            raise SettingError(f"A method can log {most} metrics, not {len(values)}.")
        self.names[kind] = list(values)
        means = jnp.array([jnp.mean(value) for value in values.values()], jnp.float32)
        return jnp.pad(means, (0, most - len(values)))
