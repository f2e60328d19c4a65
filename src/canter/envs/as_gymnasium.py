"""JAX environments behind Gymnasium's interfaces, for other libraries and for the host runner."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jax import Array

from canter.core.device import configure
from canter.core.env import Env, Step
from canter.core.errors import SettingError
from canter.core.keys import env_key
from canter.core.seeds import draw_words
from canter.core.spaces import assemble, pick, simple_spaces
from canter.envs.batched import select
from canter.envs.builtin import BUILTINS
from canter.envs.wrappers import TimeLimit


class Single(gymnasium.Env):
    def __init__(self, env: Env) -> None:
        configure()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(lambda words: env.reset(env_key(words)))
        self._step = jax.jit(lambda state, action, words: env.step(state, action, env_key(words)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, obs = self._reset(draw_words(self.np_random))
        return _conform(self.observation_space, obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        action = _conform(self.action_space, action)
        self._state, outcome = self._step(self._state, action, draw_words(self.np_random))
        obs, *rest = Step(*outcome)
        reward, terminated, truncated = (np.asarray(value).item() for value in rest)
        obs = _conform(self.observation_space, obs)
        return obs, float(reward), bool(terminated), bool(truncated), {}


class Vector(VectorEnv):
    """Every lane steps in one compiled call. Autoreset is next-step, as is Gymnasium's default."""

    def __init__(self, env: Env, num_envs: int) -> None:
        configure()
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)

        def reset(words: Array) -> tuple[Any, Any]:
            return jax.vmap(env.reset)(jax.random.split(env_key(words), num_envs))

        def step(states: Any, ended: Array, actions: Any, words: Array) -> tuple[Any, Step]:
            keys = jax.random.split(env_key(words), (2, num_envs))
            states, outcome = jax.vmap(env.step)(states, actions, keys[0])
            fresh, obs = jax.vmap(env.reset)(keys[1])
            outcome = Step(*outcome)
            idle = Step(obs, *map(jnp.zeros_like, outcome[1:]))
            return select(ended, (fresh, idle), (states, outcome))

        self._reset, self._step = jax.jit(reset), jax.jit(step)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if options and "reset_mask" in options:
            raise SettingError("canter's vector environments reset whole. Leave out reset_mask.")
        super().reset(seed=seed)
        self._states, obs = self._reset(draw_words(self.np_random))
        self._ended = np.zeros(self.num_envs, bool)
        return _conform(self.observation_space, obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        actions = _conform(self.action_space, actions)
        self._states, step = self._step(
            self._states, self._ended, actions, draw_words(self.np_random)
        )
        terminated, truncated = np.array(step.terminated, bool), np.array(step.truncated, bool)
        self._ended = terminated | truncated
        obs = _conform(self.observation_space, step.obs)
        return obs, np.array(step.reward, float), terminated, truncated, {}


def single(name: str, render_mode: None = None, **kwargs: Any) -> Single:
    return Single(BUILTINS[name].maker(**kwargs))


def vector(
    name: str,
    num_envs: int = 1,
    max_episode_steps: int | None = None,
    render_mode: None = None,
    **kwargs: Any,
) -> Vector:
    env = BUILTINS[name].maker(**kwargs)
    return Vector(TimeLimit(env, max_episode_steps) if max_episode_steps else env, num_envs)


def _conform(space: gymnasium.Space, value: Any) -> Any:
    """A copy of `value` in NumPy, with the dtypes of its space."""
    parts = dict(simple_spaces(space))

    def leaf(path: Any) -> Any:
        array = np.array(pick(value, path), parts[path].dtype)
        return array[()] if isinstance(parts[path], Discrete) else array

    return assemble(space, leaf)
