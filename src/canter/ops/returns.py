"""Returns and advantages. Time is the leading axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.types import Trajectory
from canter.ops.sparse import fill_where


def continues(batch: Trajectory) -> Array:
    """Where the batch holds the next step of the same episode, bool [time, ...]."""
    follows = jnp.concatenate([~batch.first[1:], jnp.zeros_like(batch.first[:1])])
    return follows & ~batch.terminated & ~batch.truncated


def next_values(batch: Trajectory, value: Array, ahead: Callable[[Trajectory], Array]) -> Array:
    """The value of each step's successor. Mostly that is the next step's own `value`.

    Where it is not, and the episode has not terminated, it is `ahead` of a flat batch of steps.
    """
    steps = jax.tree.map(lambda leaf: leaf.reshape(value.size, *leaf.shape[2:]), batch)
    return fill_where(
        (~continues(batch) & ~batch.terminated).ravel(),
        lambda index: ahead(jax.tree.map(lambda leaf: leaf[index], steps)),
        jnp.roll(value, -1, axis=0).ravel(),
        chunk=min(value.size, max(value.shape[1], 32)),
    ).reshape(value.shape)


def gae(batch: Trajectory, value: Array, next_value: Array, gamma: float, lam: float) -> Array:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16).

    `next_value` is that of the true next observation, so a time limit is not taken for an end.
    """
    return _traced(batch, _one_step(batch, next_value, gamma) - value, gamma * lam)


def v_trace(
    batch: Trajectory, value: Array, next_value: Array, gamma: float, rho: Array, trace: Array
) -> tuple[Array, Array]:
    """The critic's targets and the actor's advantages (Espeholt et al. 2018, eq. 1 and sec. 4.2).

    `rho` and `trace` are each step's two clipped importance ratios.
    """
    error = _one_step(batch, next_value, gamma) - value
    correction = _traced(batch, rho * error, gamma * trace)
    ahead = continues(batch) * jnp.roll(correction, -1, axis=0)
    return value + correction, rho * (error + gamma * ahead)


def retrace(batch: Trajectory, q: Array, next_value: Array, gamma: float, trace: Array) -> Array:
    """Targets for the values `q` of the actions taken (Munos et al. 2016, eq. 3)."""
    error = _one_step(batch, next_value, gamma) - q
    return q + _traced(batch, error, gamma * jnp.roll(trace, -1, axis=0))


def _one_step(batch: Trajectory, next_value: Array, gamma: float) -> Array:
    return batch.reward + gamma * jnp.where(batch.terminated, 0.0, next_value)


def _traced(batch: Trajectory, error: Array, decay: Array | float) -> Array:
    """Each step's error, plus `decay` times the next step's sum, within an episode."""

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = step[0] + step[1] * later
        return total, total

    steps = error, decay * continues(batch)
    return jax.lax.scan(accumulate, jnp.zeros_like(error[0]), steps, reverse=True)[1]


def n_step(batch: Trajectory, gamma: float, n: int) -> tuple[Array, Array, Array]:
    """The parts of an n-step target, `reward + discount * V(next_obs[last])`.

    Returns `reward`, `discount` and `last`, each [time - n + 1, lane]. A sum stops early where its
    episode does, and is discounted by its real length.
    """
    starts = len(batch.reward) - n + 1
    ahead = jnp.arange(n)[:, None] + jnp.arange(starts)  # [n, starts]
    onward = continues(batch)[ahead]
    counted = jnp.cumprod(jnp.concatenate([jnp.ones_like(onward[:1]), onward[:-1]]), 0, dtype=int)
    reward = (counted * gamma ** jnp.arange(n)[:, None, None] * batch.reward[ahead]).sum(0)
    length = counted.sum(0)
    last = jnp.arange(starts)[:, None] + length - 1
    return reward, jnp.where(at_times(batch.terminated, last), 0.0, gamma**length), last


def at_times(tree: Any, times: Array) -> Any:
    """Each lane's rows at its own `times`: leaves [time, lane, ...] to [*times.shape, ...]."""
    return jax.tree.map(lambda leaf: leaf[times, jnp.arange(times.shape[1])], tree)


def along_episodes(
    step: Callable[[Any, Array], tuple[Any, Array]], steps: Any, memory: Array
) -> tuple[Any, Array]:
    """`step(rows, memory)` over a flat run of steps, and the memory after the last of them."""
    if not len(memory):
        return step(steps, jnp.zeros((len(steps.first), 0)))[0], memory

    def one(memory: Array, row: Any) -> tuple[Array, Any]:
        batch = jax.tree.map(lambda leaf: leaf[None], (row, jnp.where(row.first, 0.0, memory)))
        found, memory = jax.tree.map(lambda leaf: leaf[0], step(*batch))
        return memory, found

    return jax.lax.scan(one, memory, steps)[::-1]


def running_sum(carried: Array, reward: Array, first: Array, gamma: float = 1.0) -> Array:
    """The discounted sum of each episode's rewards so far, going on from `carried`."""

    def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = jnp.where(step[1], 0, gamma * total) + step[0]
        return total, total

    return jax.lax.scan(add, carried, (reward, first))[1]
