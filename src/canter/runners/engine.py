"""Choosing an action and learning from a rollout: the steps that every runner shares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action
from canter.core.agent import Addon, Agent
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.keys import method_key
from canter.core.noise import NOISE, draw_noise, takes_noise
from canter.core.observations import Observation
from canter.core.policy import PurePolicy, new_policy
from canter.core.seeds import seed_words
from canter.core.spec import Spec
from canter.core.trees import filled
from canter.core.types import Schedule, Trajectory
from canter.ops.gradient import layer_norms
from canter.replay.ring import Replay, Ring

MOST_METRICS, MOST_WITH_NORMS = 32, 512
PURPOSES = ("init", "act", "sample", "update", "env", "round")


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
    ) -> "Engine":
        agent.check(spec)
        return cls(agent, addons, spec, lanes, float(steps), agent.schedule(lanes), debug_nans)

    @property
    def steps_per_iteration(self) -> int:
        return self.schedule.rollout * self.lanes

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
        return Clock(rounds * self.lanes, self.total_steps)

    def init(self, seeds: Array, weights: Mapping[str, Array]) -> State:
        """A new state, whose policy starts from any named `weights`."""
        policy = filled(
            new_policy(self.agent, self.addons, self.spec, key_for(seeds, "init")), weights
        )
        carries = {type(a).__name__: a.init(self.spec, self.lanes)[1] for a in self.addons}
        replay = self.ring.init(self.blank_rollout(policy)) if self.ring else None
        return State(policy, self.agent.init(policy.model), carries, replay)

    def blank_rollout(self, policy: PurePolicy) -> Trajectory:
        """The shapes of a rollout."""

        def one_step(policy: PurePolicy) -> Trajectory:
            obs, flag = self.spec.obs.zeros(self.lanes), jnp.zeros(self.lanes, bool)
            memory = jnp.zeros((self.lanes, policy.model.memory_size))
            key = jax.random.key(0)
            choice, _ = self.act(policy, obs, memory, flag, key, key, self.clock(0))
            reward = jnp.zeros(self.lanes, jnp.float32)
            return Trajectory(obs, choice.action, reward, obs, flag, flag, flag, *choice[1:])

        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.schedule.rollout, *x.shape), x.dtype),
            jax.eval_shape(one_step, policy),
        )

    def act(
        self,
        policy: PurePolicy,
        obs: Observation,
        memory: Array,
        first: Array,
        key: Array,
        round_key: Array,
        clock: Clock,
    ) -> tuple[Choice, Array]:
        """What to do and record, and the memory after this step. `round_key` lasts a rollout."""
        memory, seen = jnp.where(first[:, None], 0.0, memory), policy.see(obs)
        noise = {NOISE: draw_noise(key, round_key, first.shape)} if takes_noise(policy) else {}
        action, after, extras = self.agent.act(policy.model, seen | noise, memory, key, clock)
        return Choice(action, memory, extras if self.ring else extras | noise), after

    def learn(
        self, state: State, tally: Tally, rollout: Trajectory, seeds: Array, iteration: Array
    ) -> tuple[State, Tally]:
        policy, plan, ring = state.policy, self.schedule, self.ring
        clock = self.clock(iteration)
        replay = ring.add(state.replay, rollout) if ring and state.replay else None

        def update(index: Any, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
            model, learner, sums = carry
            batch, update_key = rollout, key_for(seeds, "update", iteration, index)
            sample_key = key_for(seeds, "sample", iteration, index)
            if ring and replay:
                batch = ring.sample(replay, sample_key, plan.batch, plan.window)
            batch = _as_seen(policy, batch, sample_key)
            for addon in self.addons:
                batch = addon.relabel(policy.stats[type(addon).__name__], batch)
            model, learner, metrics = self.agent.update(model, learner, batch, update_key, clock)
            return model, learner, sums + self._slots("sums", metrics)

        due = self._updates_due(iteration)
        carry = policy.model, state.learner, tally.sums
        # A loop of no rounds stays a loop under vmap, where a cond would run both its branches.
        carry = (
            update(0, carry) if isinstance(due, int) else jax.lax.fori_loop(0, due, update, carry)
        )
        model, learner, sums = carry

        # Statistics move last, so that the method learned under the ones that it acted under.
        stats, carries = dict(policy.stats), dict(state.carries)
        for addon in self.addons:
            name = type(addon).__name__
            stats[name], carries[name] = addon.update(
                stats[name], carries[name], rollout, self.agent
            )
        norms = layer_norms("weight", model) if self.agent.log_norms else {}
        gauges = self._slots("gauges", self.agent.gauges(clock) | norms)
        tally = Tally(sums, tally.updates + due, gauges)
        return State(PurePolicy(model, stats, policy.addons), learner, carries, replay), tally

    def read(self, tally: Tally) -> dict[str, float]:
        """A tally's means and gauges, by name."""
        sums, updates, gauges = map(np.asarray, tally)
        means = dict(zip(self.names["sums"], sums / updates, strict=False)) if updates else {}
        values = means | dict(zip(self.names["gauges"], gauges, strict=False))
        return {name: float(str(value)) for name, value in values.items()}  # float32's digits only

    def _updates_due(self, iteration: Array) -> Any:
        plan, steps = self.schedule, self.steps_per_iteration
        start = max(
            math.ceil(plan.warmup / steps) - 1,
            math.ceil(plan.window / plan.rollout) - 1,
            *(math.ceil(addon.warmup / steps) for addon in self.addons),
        )
        started = iteration >= min(start, 2**31 - 1)
        if plan.buffer_size is None:
            return started.astype(jnp.int32) if start else 1
        whole, part = divmod(plan.updates_per_step * steps, 1)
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


def _as_seen(policy: PurePolicy, batch: Trajectory, key: Array) -> Trajectory:
    """A rollout is seen under the noise that it was acted under, and a replay under new noise."""
    obs, next_obs = policy.see(batch.obs), policy.see(batch.next_obs)
    if takes_noise(policy):
        fresh = draw_noise(key, key, (2, *batch.reward.shape))
        noise, next_noise = [batch.extras[NOISE]] * 2 if NOISE in batch.extras else fresh
        obs, next_obs = obs | {NOISE: noise}, next_obs | {NOISE: next_noise}
    return batch._replace(obs=obs, next_obs=next_obs)
