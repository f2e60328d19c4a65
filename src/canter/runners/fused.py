"""The fused runner: a JAX environment and a method in one compiled program."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.curves import Clock
from canter.core.device import Program
from canter.core.env import Env
from canter.core.errors import diverged
from canter.core.interrupts import Interrupts
from canter.core.keys import env_keys
from canter.core.observations import BadValue, Observation
from canter.core.policy import Policy, PurePolicy
from canter.core.trees import filled, named
from canter.core.types import Trajectory
from canter.envs.batched import reset_all, reset_where, step_all
from canter.envs.checks import NO_LEGAL_ACTION, blame
from canter.ops.returns import running_sum
from canter.runners.engine import Engine, State, Tally, key_for, seed_table, words_for
from canter.runners.runner import (
    WINDOW,
    Arrays,
    Runner,
    device_for,
    episode_metrics,
    require_fit,
    require_room,
    size_in_bytes,
)

FAULTS = (
    "",  # the action is NaN, which is not the environment's fault
    "the reward is NaN or infinite",
    "the observation holds NaN, infinity or a choice outside its space",
    NO_LEGAL_ACTION,
)


class Lanes(NamedTuple):
    env: Any
    obs: Observation
    memory: Array
    first: Array
    scored: Array | None = None  # for a method that restarts: whether the next end counts


class Episodes(NamedTuple):
    running: Array  # [lane, 2]: the return and length so far
    recent: Array  # [WINDOW, 2], a ring
    count: Array  # type: ignore[assignment]


class Carry(NamedTuple):
    state: State
    lanes: Lanes
    episodes: Episodes


def begin(engine: Engine, env: Env, seeds: Array, weights: Arrays) -> Carry:
    state, n = engine.init(seeds, weights), engine.lanes
    memory = jnp.zeros((n, engine.memory_size(state)))
    lanes = reset_all(env, engine.spec, env_keys(words_for(seeds, "env"), 0, (n,)))
    episodes = Episodes(jnp.zeros((n, 2)), jnp.zeros((WINDOW, 2)), jnp.zeros((), jnp.uint32))
    first = jnp.ones(n, bool)
    scored = None if engine.agent.restarts(state.learner) is None else first
    return Carry(state, Lanes(*lanes, memory, first, scored), episodes)


def collect(
    engine: Engine, env: Env, policy: PurePolicy, lanes: Lanes, seeds: Array, iteration: Array
) -> tuple[Lanes, Trajectory]:
    """One rollout. Keys and cheap resets are made before the scan, where they vectorise."""
    times, n, reset = (
        jnp.arange(engine.schedule.rollout),
        engine.lanes,
        partial(reset_all, env, engine.spec),
    )
    act_keys, round_key = (
        key_for(seeds, "act", iteration, times),
        key_for(seeds, "round", iteration),
    )
    keys = env_keys(words_for(seeds, "env"), iteration + 1, (2, len(times), n))
    resets = keys[0] if env.costly_reset else jax.vmap(reset)(keys[0])

    def step(lanes: Lanes, inputs: Any) -> tuple[Lanes, Trajectory]:
        steps, act_key, step_keys, ready = inputs
        clock = Clock(steps, engine.total_steps)
        choice, memory = engine.act(policy, *lanes[1:4], act_key, round_key, clock)
        states, out = step_all(env, engine.spec, lanes.env, choice.action, step_keys)
        ended = out.terminated | out.truncated
        flags = out.terminated, out.truncated, lanes.first
        row = Trajectory(lanes.obs, choice.action, out.reward, out.obs, *flags, *choice[1:])
        states, obs = reset_where(
            env,
            ended,
            lambda at: reset(ready[at]) if env.costly_reset else ready,
            (states, out.obs),
        )
        return Lanes(states, obs, memory, ended, lanes.scored), row

    return jax.lax.scan(
        step, lanes, (engine.clock(iteration, times).step, act_keys, keys[1], resets)
    )


def restart(
    engine: Engine, env: Env, lanes: Lanes, wanted: Array, seeds: Array, iteration: Array
) -> Lanes:
    """If that is `wanted`, cut every episode that is under way."""
    assert lanes.scored is not None
    cut = wanted & ~lanes.first
    keys = env_keys(words_for(seeds, "restart"), iteration, cut.shape)
    states, obs = reset_where(env, cut, lambda at: reset_all(env, engine.spec, keys[at]), lanes[:2])
    return Lanes(states, obs, lanes.memory, lanes.first | cut, lanes.scored | wanted)


def count_episodes(episodes: Episodes, lanes: Lanes, rollout: Trajectory) -> tuple[Episodes, Lanes]:
    gains = jnp.stack([rollout.reward, jnp.ones_like(rollout.reward)], axis=-1)
    totals = running_sum(episodes.running, gains, rollout.first[..., None])
    ended = rollout.terminated | rollout.truncated
    if lanes.scored is not None:
        ended &= lanes.scored & (jnp.cumsum(ended, 0) == 1)
        lanes = lanes._replace(scored=lanes.scored & ~ended.any(0))
    ended = ended.ravel()
    rank = jnp.cumsum(ended, dtype=jnp.uint32)
    kept = ended & (rank + WINDOW > rank[-1])
    slot = jnp.where(kept, (episodes.count + rank - 1) % WINDOW, WINDOW)
    recent = episodes.recent.at[slot].set(totals.reshape(-1, 2), mode="drop")
    return Episodes(totals[-1], recent, episodes.count + rank[-1]), lanes


def first_fault(engine: Engine, rollout: Trajectory) -> Array:
    """The flat index into [time, lane, kind] of the first broken value, or -1."""
    spec, shape = engine.spec, rollout.reward.shape

    def broken(obs: Observation) -> Array:
        bad = jnp.zeros(shape, bool)
        for field in spec.obs.fields:
            value = obs[field.name].reshape(*shape, -1)
            if field.kind == "number":
                bad |= ~jnp.isfinite(value).all(-1)
            elif field.kind == "choice":
                bad |= ((value < 0) | (value >= np.array(field.sizes or 2))).any(-1)
        return bad

    bad_start = broken(rollout.obs)
    stuck = spec.stuck(rollout.obs) if spec.obs.masks else jnp.zeros(shape, bool)
    bad_action = ~jnp.isfinite(rollout.action.continuous).all(-1) & ~bad_start
    faults = [
        bad_action,
        ~jnp.isfinite(rollout.reward),
        bad_start | broken(rollout.next_obs),
        stuck,
    ]
    kind = jnp.select(faults, list(range(len(FAULTS))), -1).ravel()
    place = jnp.argmax(kind >= 0)
    return jnp.where(kind[place] < 0, -1, place * len(FAULTS) + kind[place]).astype(jnp.int32)


class FusedRunner(Runner):
    """Several seeds are a `vmap` of one. The number of iterations in a call is not compiled in."""

    name = "fused"
    _leaves: list[Any]

    def __init__(
        self,
        engine: Engine,
        env: Env,
        seeds: Sequence[int],
        device: str,
        interrupts: Interrupts,
        programs: dict[Any, Any] | None = None,
    ) -> None:
        self._programs = {} if programs is None else programs
        self.engine, self._env, self._seed_list, self._interrupts = engine, env, seeds, interrupts
        self.device = device_for(engine, device, engine.lanes * len(seeds))
        self._lead = (len(seeds),) if len(seeds) > 1 else ()
        self._seeds = np.stack([seed_table(seed) for seed in seeds]).reshape(*self._lead, -1, 2)
        self._tally = self.engine.empty_tally(*self._lead)
        # The method's floats are arguments, so that runs which differ in them share a program.
        self._knobs = [np.float32(x) for x in jax.tree.leaves((engine.agent, engine.total_steps))]

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self._leaves).state

    @state.setter
    def state(self, state: State) -> None:
        self._leaves = (leaves := jax.tree.leaves(state)) + self._leaves[len(leaves) :]

    def start(self, weights: Arrays) -> None:
        first = self._trace_begin(weights)
        # Some floats shape the first state, so that program is shared only if it is the same.
        known, make = self._programs.get("begin", (None, None))
        if known != (new := first.fingerprint()):
            make = first.compile(optimise=size_in_bytes(first.shapes) > 2**24)
            self._programs["begin"] = new, make
        self._compile(first.shapes)
        self._leaves = jax.tree.leaves(make.result()(self._seeds, weights))

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        shapes = self._trace_begin({}).shapes
        one = jax.tree.map(lambda x: x.update(shape=x.shape[len(self._lead) :]), shapes)
        for arrays in members:
            require_fit(named(one), arrays)
        self._compile(shapes)
        stacked = (
            {k: np.stack([m[k] for m in members]) for k in members[0]} if self._lead else members[0]
        )
        self._leaves = jax.device_put(jax.tree.leaves(filled(shapes, stacked)), self.device)
        self.iteration = iteration

    def advance(self, iterations: int) -> None:
        span = np.array([self.iteration, self.iteration + iterations], np.int32)
        with self._interrupts:
            self.intact = False
            self._leaves, self._tally, faults = self._run(
                self._leaves, self._tally, self._seeds, self._knobs, span
            )
            for iteration, fault in np.asarray(faults).reshape(-1, 2).tolist():
                if fault >= 0:
                    self._report_fault(iteration, fault)
            self.iteration += iterations
            self.intact = True

    def metrics(self) -> list[dict[str, float]]:
        tally, self._tally = self._tally, self.engine.empty_tally(*self._lead)
        return [
            self._episodes(member) | self.engine.read(self._one(tally, member))
            for member in range(len(self._seed_list))
        ]

    def recent_return(self) -> float | None:
        found = [self._episodes(m).get("return_mean") for m in range(len(self._seed_list))]
        means = [mean for mean in found if mean is not None]
        return float(np.mean(means)) if means else None

    def arrays(self, member: int) -> dict[str, Any]:
        return dict(zip(self._names, self._one(self._leaves, member), strict=True))

    def policy(self, member: int) -> Policy:
        policy = self._one(self.state.policy, member)
        return Policy(policy, self.engine.spec, self._seed_list[member])

    def _one(self, tree: Any, member: int) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[member, ...], tree) if self._lead else tree

    def _episodes(self, member: int) -> dict[str, float]:
        _, recent, count = map(np.array, self._one(self._leaves[-len(Episodes._fields) :], member))
        return episode_metrics(recent[:count], int(count))

    def _report_fault(self, iteration: int, fault: int) -> None:
        rollout, lanes = self.engine.schedule.rollout, self.engine.lanes
        time, lane, kind = np.unravel_index(fault, (rollout, lanes, len(FAULTS)))
        if not kind:
            raise diverged(iteration * rollout * lanes)
        raise blame(BadValue(FAULTS[kind], int(lane)), iteration * rollout + int(time) + 1)

    def _over_seeds(self, function: Any, axes: Any) -> Any:
        return jax.vmap(function, axes) if self._lead else function

    def _trace_begin(self, weights: Arrays) -> Program:
        def first(seeds: Array, weights: Arrays) -> Carry:
            return begin(self.engine, self._env, seeds, weights)

        program = Program(self._over_seeds(first, (0, None)), self.device, self._seeds, weights)
        require_room(self.engine, program.shapes.state, self.device, len(self._seed_list))
        return program

    def _compile(self, shapes: Carry) -> None:
        leaves, self._structure = jax.tree.flatten(shapes)
        self._names = list(named(shapes))
        layout = jax.tree.structure((self.engine.agent, self.engine.total_steps))

        def run(leaves: Any, tally: Tally, seeds: Array, knobs: Any, span: Array) -> Any:
            agent, total_steps = jax.tree.unflatten(layout, knobs)
            engine = replace(self.engine, agent=agent, total_steps=total_steps)

            def iterate(iteration: Array, loop: Any) -> Any:
                (state, lanes, episodes), tally, fault = loop
                actor = engine.actor(state)
                lanes, rollout = collect(engine, self._env, actor, lanes, seeds, iteration)
                found = jnp.stack([iteration, first_fault(engine, rollout)])
                state, tally = engine.learn(state, tally, rollout, seeds, iteration)
                episodes, lanes = count_episodes(episodes, lanes, rollout)
                if (wanted := agent.restarts(state.learner)) is not None:
                    lanes = restart(engine, self._env, lanes, wanted, seeds, iteration)
                carry = Carry(state, lanes, episodes)
                return carry, tally, jnp.where(fault[1] < 0, found, fault)

            loop = jax.tree.unflatten(self._structure, leaves), tally, jnp.array([0, -1], jnp.int32)
            carry, tally, fault = jax.lax.fori_loop(span[0], span[1], iterate, loop)
            return jax.tree.leaves(carry), tally, fault

        args = leaves, self._tally, self._seeds, self._knobs, np.zeros(2, np.int32)
        run_all, engine = self._over_seeds(run, (0, 0, 0, None, None)), self.engine
        if engine.debug_nans:  # an environment's own state may well hold an infinity
            private = [i for i, name in enumerate(self._names) if name.startswith("lanes.env")]
            self._run = Program(run_all, self.device, *args).watched(private)
            return
        kind = id(self._env), layout, engine.schedule, self._structure, tuple(leaves), self.device
        if kind not in self._programs:
            compiled = Program(run_all, self.device, *args, donate=0).compile().result()
            self._programs[kind] = compiled, engine.names, self._env  # which keeps its id taken
        self._run, names, _ = self._programs[kind]
        engine.names.update(names)
