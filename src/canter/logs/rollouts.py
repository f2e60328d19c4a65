"""Endless rollouts of a behaviour, each with where it holds real steps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program, choose_device
from canter.core.env import Env, HostEnv
from canter.core.keys import env_keys, method_key
from canter.core.observations import Observation
from canter.core.policy import PurePolicy
from canter.core.seeds import derive_seed, seed_words
from canter.core.types import Trajectory
from canter.envs.batched import reset_all, reset_where, step_all
from canter.logs.behaviour import Behaviour


def fused(
    policy: PurePolicy | None, behaviour: Behaviour, env: Env, lanes: int, length: int, seed: int
) -> Iterator[tuple[Trajectory, np.ndarray]]:
    spec, words = behaviour.spec, np.stack([seed_words(seed, "recording", i) for i in range(2)])
    reset, device = partial(reset_all, env, spec), choose_device("auto", lambda: bool(spec.images))

    def begin(words: Array) -> Any:
        return *reset(env_keys(words[0], 0, (lanes,))), _blank(policy, lanes), np.ones(lanes, bool)

    def step(policy: Any, words: Array, going: Any, time: Array) -> tuple[Any, Trajectory]:
        (states, obs, memory, first), keys = going, env_keys(words[0], time + 1, (2, lanes))
        memory = jnp.where(first[:, None], 0.0, memory)
        action, extras, memory = behaviour(policy, obs, memory, method_key(words[1], time))
        states, out = step_all(env, spec, states, action, keys[0])
        row = Trajectory(obs, action, out.reward, out.obs, *out[2:4], first, None, extras)
        ended = out.terminated | out.truncated
        fresh = reset_where(env, ended, lambda at: reset(keys[1][at]), (states, out.obs))
        return (*fresh, memory, ended), row

    def rollout(policy: Any, words: Array, going: Any, start: Array) -> tuple[Any, Trajectory]:
        return jax.lax.scan(partial(step, policy, words), going, start + jnp.arange(length))

    first, policy = Program(begin, device, words), jax.tree.map(np.asarray, policy)
    starting = first.compile(optimise=False)
    run = Program(rollout, device, policy, words, first.shapes, np.int32(0)).compile().result()
    going = starting.result()(words)
    for start in range(0, 2**31, length):
        going, steps = run(policy, words, going, np.int32(start))
        yield jax.tree.map(np.asarray, steps), np.ones((length, lanes), bool)


def on_host(
    policy: PurePolicy | None,
    behaviour: Behaviour,
    envs: HostEnv,
    lanes: int,
    length: int,
    seed: int,
) -> Iterator[tuple[Trajectory, np.ndarray]]:
    """Rollouts start short, so that simulators play little that is not kept."""
    (leaves, structure), words = jax.tree.flatten(policy), seed_words(seed, "recording", 1)
    obs, first = envs.reset(derive_seed(seed, "recording")), np.ones(lanes, bool)

    def act(leaves: Any, obs: Observation, memory: Array, time: Array) -> Any:
        return behaviour(
            jax.tree.unflatten(structure, leaves), obs, memory, method_key(words, time)
        )

    memory, rows = _blank(policy, lanes), []
    program = Program(act, choose_device("cpu", bool), leaves, obs, memory, np.int32(0))
    choose = program.compile().result()
    for time in range(2**31):
        chosen = choose(leaves, obs, np.where(first[:, None], 0, memory), np.int32(time))
        action, extras, memory = jax.tree.map(np.array, chosen)
        step = envs.step(behaviour.spec.actions.decode(action))
        flags = step.terminated, step.truncated, first
        row = Trajectory(obs, action, step.reward, step.next_obs, *flags, None, extras)
        rows.append((row, np.ones(lanes, bool) if step.valid is None else step.valid))
        obs, first = step.obs, step.first
        if len(rows) == min(length, 1 + time // 8):
            yield jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
            rows = []


def _blank(policy: PurePolicy | None, lanes: int) -> np.ndarray:
    return np.zeros((lanes, policy.model.memory_size if policy else 0), np.float32)
