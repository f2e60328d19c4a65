"""JAX environments behind Gymnasium's interfaces, for other libraries and for the host runner."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array
from jax import Array

from canter.core.device import Program, configure
from canter.core.env import Env, Step
from canter.core.errors import SettingError
from canter.core.keys import env_key, env_keys
from canter.core.seeds import draw_words
from canter.core.spaces import assemble, pick, simple_spaces
from canter.envs.batched import reset_where, select
from canter.envs.builtin import BUILTINS
from canter.envs.goals import goal_methods
from canter.envs.wrappers import TimeLimit, unwrapped


class Single(gymnasium.Env):
    def __init__(self, env: Env, render_mode: str | None = None) -> None:
        configure()
        self._env, self.render_mode = env, render_mode
        self.metadata = _metadata(env, render_mode)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(lambda words: env.reset(env_key(words)))
        self._step = jax.jit(lambda state, action, words: env.step(state, action, env_key(words)))
        for name, method in goal_methods(env).items():
            setattr(self, name, _on_host(method, env.observation_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, obs = self._reset(draw_words(self.np_random))
        return _conform(self.observation_space, obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        action = _conform(self.action_space, action)
        self._state, outcome = self._step(self._state, action, draw_words(self.np_random))
        obs, *rest, info = Step(*outcome)
        reward, terminated, truncated = (np.asarray(value).item() for value in rest)
        info = {name: np.array(value)[()] for name, value in (info or {}).items()}
        obs = _conform(self.observation_space, obs)
        return obs, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._env.render(self._state) if self.render_mode else None

    def get_keys_to_action(self) -> dict[str, Any]:
        return self._env.keys()


class Vector(VectorEnv):
    """Every lane steps in one compiled call. Autoreset is next-step, as is Gymnasium's default."""

    def __init__(self, env: Env, num_envs: int, render_mode: str | None = None) -> None:
        configure()
        self._env, self.num_envs, self.render_mode = env, num_envs, render_mode
        self.metadata = _metadata(env, render_mode) | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)

        def reset(words: Array) -> tuple[Any, Any]:
            return jax.vmap(env.reset)(env_keys(words, 0, (num_envs,)))

        def step(states: Any, ended: Array, actions: Any, words: Array) -> tuple[Any, Step]:
            keys = env_keys(words, 0, (2, num_envs))
            states, outcome = jax.vmap(env.step)(states, actions, keys[0])
            obs, *rest, info = Step(*outcome)
            states, obs = reset_where(
                env, ended, lambda lanes: jax.vmap(env.reset)(keys[1, lanes]), (states, obs)
            )
            reward, *flags = select(ended, jax.tree.map(jnp.zeros_like, rest), rest)
            return states, Step(obs, reward, flags[0], flags[1], info)

        device, words = jax.devices()[0], np.zeros(2, np.uint32)
        first = Program(reset, device, words)
        compiled = first.compile()
        actions = _conform(self.action_space, create_empty_array(env.action_space, num_envs))
        args = first.shapes[0], np.zeros(num_envs, bool), actions, words
        stepping = Program(step, device, *args, donate=0)
        self._step = stepping.compile(split_loops=num_envs > 64).result()
        self._reset = compiled.result()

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
        info = {name: np.array(values) for name, values in (step.info or {}).items()}
        info |= {f"_{name}": ~self._ended for name in info}
        terminated, truncated = np.array(step.terminated, bool), np.array(step.truncated, bool)
        self._ended = terminated | truncated
        obs = _conform(self.observation_space, step.obs)
        return obs, np.array(step.reward, float), terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        each = (jax.tree.map(itemgetter(lane), self._states) for lane in range(self.num_envs))
        return tuple(map(self._env.render, each))


def single(name: str, render_mode: str | None = None, **kwargs: Any) -> Single:
    return Single(BUILTINS[name].maker(**kwargs), render_mode)


def vector(
    name: str,
    num_envs: int = 1,
    max_episode_steps: int | None = None,
    render_mode: str | None = None,
    **kwargs: Any,
) -> Vector:
    env = BUILTINS[name].maker(**kwargs)
    env = TimeLimit(env, max_episode_steps) if max_episode_steps else env
    return Vector(env, num_envs, render_mode)


def _metadata(env: Env, render_mode: str | None) -> dict[str, Any]:
    env = unwrapped(env)
    modes = [] if type(env).render is Env.render else ["rgb_array"]
    if render_mode not in (None, *modes):
        choices = " or ".join(map(repr, (*modes, None)))
        raise SettingError(f"This environment has no render_mode {render_mode!r}. Use {choices}.")
    return {"render_modes": modes, "render_fps": env.fps}


def _on_host(method: Callable[..., Array], space: Any) -> Callable[..., Any]:
    """A JAX environment's method of two goals, for one pair or a batch of them."""
    one = jax.jit(lambda achieved, desired: method(achieved, desired, {}))
    many = jax.jit(jax.vmap(one))

    def call(achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        single = np.shape(achieved_goal) == space["achieved_goal"].shape
        return np.asarray((one if single else many)(achieved_goal, desired_goal))[()]

    return call


def _conform(space: gymnasium.Space, value: Any) -> Any:
    """A copy of `value` in NumPy, with the dtypes of its space."""
    parts = dict(simple_spaces(space))

    def leaf(path: Any) -> Any:
        array = np.array(pick(value, path), parts[path].dtype)
        return array[()] if isinstance(parts[path], Discrete) else array

    return assemble(space, leaf)
