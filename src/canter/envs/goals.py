"""A goal environment's rewards and terminations, as a function that compiled programs can call."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from canter.core.device import tracing_for_cpu
from canter.core.env import Env, HostEnv
from canter.core.errors import SettingError
from canter.core.spec import Spec
from canter.core.types import Judge
from canter.envs.simulators import NO_REWARD_FUNCTION, Simulators
from canter.envs.wrappers import unwrapped


def goal_methods(env: Env) -> dict[str, Callable[..., Array]]:
    """Those that a JAX environment has. Each takes one pair of goals, and an empty info."""
    env, names = unwrapped(env), ("compute_reward", "compute_terminated")
    return {name: getattr(env, name) for name in names if hasattr(env, name)}


def judge_of(env: Any, spec: Spec) -> Judge:
    """A JAX environment's methods are traced. A simulator's are called back on the host."""
    space: Any = spec.obs.space
    goal, start = space["desired_goal"], spec.obs.starts.get("desired_goal", 0)

    def raw(goals: Any, xp: Any) -> Any:
        return (goals + xp.asarray(start)).astype(goal.dtype if xp is np else goals.dtype)

    if isinstance(env, Env):
        if "compute_reward" not in (methods := goal_methods(env)):
            raise SettingError(NO_REWARD_FUNCTION)

        def one(achieved: Array, desired: Array) -> tuple[Array, Array]:
            found = {n: f(raw(achieved, jnp), raw(desired, jnp), {}) for n, f in methods.items()}
            ends = found.get("compute_terminated", False)
            return jnp.float32(found["compute_reward"]).reshape(()), jnp.bool(ends).reshape(())

        return jax.vmap(one)
    if not isinstance(env, HostEnv | gymnasium.Env):
        raise SettingError("Hindsight needs the environment's compute_reward. Pass goal_env=env.")
    host = env if isinstance(env, HostEnv) else Simulators([env])

    def ask(achieved: Any, desired: Any) -> tuple[np.ndarray, np.ndarray]:
        return host.judge(raw(np.asarray(achieved), np), raw(np.asarray(desired), np))

    def answer(_: Any, outputs: Any, achieved: Any, desired: Any) -> None:
        for output, found in zip(outputs, ask(achieved, desired), strict=True):
            np.asarray(output)[:] = found

    def called_back(achieved: Array, desired: Array) -> tuple[Array, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(achieved.shape[:1], t) for t in (np.float32, bool))
        if tracing_for_cpu():  # this spares 200 microseconds of copying
            return buffer_callback(answer, shapes)(achieved, desired)
        return jax.pure_callback(ask, shapes, achieved, desired)

    ask(*[spec.obs.zeros(2)["desired_goal"]] * 2)  # a fault shows here, outside compiled code
    return called_back
