"""A JAX environment as a batch, in the encodings that methods use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.actions import Action
from canter.core.env import Env, Step
from canter.core.errors import EnvError
from canter.core.keys import env_key
from canter.core.observations import BadValue, Observation
from canter.core.spec import Spec
from canter.ops.sparse import fill_where


def reset_all(env: Env, spec: Spec, keys: Array) -> tuple[Any, Observation]:
    def reset(key: Array) -> tuple[Any, Observation]:
        state, obs = env.reset(key)
        return jax.tree.map(_store, state), _encode(spec, obs, "reset")

    return jax.vmap(reset)(keys)


def step_all(env: Env, spec: Spec, states: Any, actions: Action, keys: Array) -> tuple[Any, Step]:
    def step(state: Any, action: Action, key: Array) -> tuple[Any, Step]:
        state = jax.tree.map(_fetch, state, is_leaf=lambda leaf: isinstance(leaf, _Key))
        state, outcome = env.step(state, spec.actions.decode(action, jnp), key)
        obs, *rest, info = Step(*outcome)
        if any(jnp.size(value) != 1 for value in rest):
            raise EnvError(
                f"The environment's step gave a reward and flags of shapes "
                f"{[jnp.shape(value) for value in rest]}. Return one value for each."
            )
        types: tuple[Any, ...] = jnp.float32, bool, bool
        reward, terminated, truncated = (
            jnp.asarray(x).astype(t).reshape(()) for x, t in zip(rest, types, strict=True)
        )
        step = Step(_encode(spec, obs, "step"), reward, terminated, truncated, info)
        return jax.tree.map(_store, state), step

    return jax.vmap(step)(states, actions, keys)


def reset_where(env: Env, ended: Array, reset: Callable[[Array], Any], lanes: Any) -> Any:
    """`lanes`, with `reset(indices)` in place of those that `ended`."""
    count = len(ended)
    if env.costly_reset:
        return fill_where(ended, reset, lanes, min(count, 1 + count // 32))
    return select(ended, reset(jnp.arange(count)), lanes)


def select(where: Array, these: Any, those: Any) -> Any:
    """For each lane, one of two trees."""

    def choose(this: Array, that: Array) -> Array:
        return jnp.where(jnp.expand_dims(where, range(1, this.ndim)), this, that)

    return jax.tree.map(choose, these, those)


def _encode(spec: Spec, obs: Any, method: str) -> Observation:
    try:
        return spec.obs.encode_traced(obs, jnp)
    except BadValue as error:
        raise EnvError(f"In the environment's {method}, {error}. Make them agree.") from None


class _Key(NamedTuple):
    """A random key in an environment's state, as plain numbers that a checkpoint can hold."""

    words: Array


def _store(leaf: Any) -> Any:
    is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return _Key(jax.random.key_data(leaf)) if is_key else leaf


def _fetch(leaf: Any) -> Any:
    return env_key(leaf.words) if isinstance(leaf, _Key) else leaf
