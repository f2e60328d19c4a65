"""Wrappers for JAX environments. On the host, Gymnasium's own do the same jobs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector.utils import batch_space
from jax import Array

from canter.core.env import Env, Step
from canter.envs.portable import Portable


class Wrapper(Env):
    """Its state is a dict, with the wrapped environment's under `inner`."""

    def __init__(self, env: Env) -> None:
        self.env, self.costly_reset, self.fps = env, env.costly_reset, env.fps
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def render(self, state: Any) -> np.ndarray | None:
        return self.env.render(state["inner"])

    def keys(self) -> dict[str, Any]:
        return self.env.keys()


def unwrapped(env: Env) -> Env:
    return unwrapped(env.env) if isinstance(env, Wrapper) else env


class TimeLimit(Wrapper):
    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env)
        self.steps = steps

    def reset(self, key: Array) -> tuple[Any, Any]:
        inner, obs = self.env.reset(key)
        return {"inner": inner, "time": jnp.zeros((), jnp.int32)}, obs

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Step]:
        inner, outcome = self.env.step(state["inner"], action, key)
        step, time = Step(*outcome), state["time"] + 1
        truncated = jnp.logical_or(step.truncated, time >= self.steps)
        return {"inner": inner, "time": time}, step._replace(truncated=truncated)


class FrameStack(Wrapper):
    """The last `frames` observations, oldest first. An episode starts with copies of its first."""

    def __init__(self, env: Env, frames: int) -> None:
        super().__init__(env)
        self.frames = frames
        self.observation_space = batch_space(env.observation_space, frames)

    def reset(self, key: Array) -> tuple[Any, Any]:
        inner, obs = self.env.reset(key)
        stack = jax.tree.map(lambda frame: jnp.stack([frame] * self.frames), obs)
        return {"inner": inner, "stack": stack}, stack

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Step]:
        inner, outcome = self.env.step(state["inner"], action, key)
        step = Step(*outcome)
        stack = jax.tree.map(
            lambda old, new: jnp.concatenate([old[1:], jnp.asarray(new)[None]]),
            state["stack"],
            step.obs,
        )
        return {"inner": inner, "stack": stack}, step._replace(obs=stack)


class Ported(Wrapper):
    """A portable wrapper around a JAX environment."""

    def __init__(self, env: Env, rule: Portable) -> None:
        super().__init__(env)
        self.rule, self.action_space = rule, rule.fit(env.action_space)
        self.observation_space = rule.shows(env.observation_space, env.action_space)

    def reset(self, key: Array) -> tuple[Any, Any]:
        inner, obs = self.env.reset(key)
        own = self.rule.begin(self.env.action_space, jnp)
        return {"inner": inner, "own": own}, self.rule.show(own, obs)

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Step]:
        space, (key, own_key) = self.env.action_space, jax.random.split(key)
        chance = jax.random.uniform(own_key, (self.rule.draws(space),))
        own, action = self.rule.act(state["own"], action, chance, space, jnp)
        inner, outcome = self.env.step(state["inner"], action, key)
        step = Step(*outcome)
        own, reward = self.rule.pay(own, jnp.asarray(step.reward, jnp.float32).reshape(()), jnp)
        return {"inner": inner, "own": own}, step._replace(
            obs=self.rule.show(own, step.obs), reward=reward
        )
