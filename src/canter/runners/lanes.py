"""Playing a JAX environment inside a compiled program: rollouts, episodes and faults."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.curves import Clock
from canter.core.env import Env
from canter.core.errors import CanterError, diverged
from canter.core.infos import lacking, numbers_in
from canter.core.keys import env_keys
from canter.core.observations import BadValue, Observation
from canter.core.policy import PurePolicy
from canter.core.types import INFO, Trajectory
from canter.envs.batched import reset_all, reset_where, step_all
from canter.envs.checks import NO_LEGAL_ACTION, blame
from canter.ops.returns import running_sum
from canter.runners.engine import Engine, State, key_for, words_for
from canter.runners.runner import (
    WINDOW,
)

FAULTS = (
    "",  # the action is NaN, which is not the environment's fault
    "the reward is NaN or infinite",
    "the observation holds NaN, infinity or a choice outside its space",
    NO_LEGAL_ACTION,
    "",  # info lacks what an add-on needs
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


def first_lanes(engine: Engine, env: Env, seeds: Array, state: State) -> tuple[Lanes, Episodes]:
    """Only the shapes of `state` count."""
    n = engine.lanes
    memory = jnp.zeros((n, engine.memory_size(state)))
    lanes = reset_all(env, engine.spec, env_keys(words_for(seeds, "env"), 0, (n,)))
    episodes = Episodes(jnp.zeros((n, 2)), jnp.zeros((WINDOW, 2)), jnp.zeros((), jnp.uint32))
    first = jnp.ones(n, bool)
    return Lanes(*lanes, memory, first, first if engine.scores_once(state) else None), episodes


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
        extras = choice.extras | {
            INFO + note[0]: numbers_in(out.info, (note,), (n,), jnp) for note in engine.notes
        }
        row = Trajectory(
            lanes.obs, choice.action, out.reward, out.obs, *flags, choice.memory, extras
        )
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
    noted = [rollout.extras[INFO + key] for key, _ in engine.notes]
    faults = [
        bad_action,
        ~jnp.isfinite(rollout.reward),
        bad_start | broken(rollout.next_obs),
        stuck,
        *([~jnp.isfinite(jnp.concatenate(noted, -1)).all(-1)] if noted else []),
    ]
    kind = jnp.select(faults, list(range(len(faults))), -1).ravel()
    place = jnp.argmax(kind >= 0)
    return jnp.where(kind[place] < 0, -1, place * len(FAULTS) + kind[place]).astype(jnp.int32)


def fault_error(engine: Engine, iteration: int, fault: int) -> CanterError:
    """The error for what `first_fault` found."""
    rollout, lanes = engine.schedule.rollout, engine.lanes
    time, lane, kind = np.unravel_index(fault, (rollout, lanes, len(FAULTS)))
    if not kind:
        return diverged(iteration * rollout * lanes)
    if not FAULTS[kind]:
        return lacking(engine.notes)
    return blame(BadValue(FAULTS[kind], int(lane)), iteration * rollout + int(time) + 1)
