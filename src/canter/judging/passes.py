"""Running a policy and fitted models over every step of a log."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.actions import Action, Actions
from canter.core.observations import Observation
from canter.core.policy import PurePolicy
from canter.core.spaces import bounds, pick, simple_spaces
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Trajectory
from canter.judging.fqe import Intent, learns_from
from canter.ops.distributions import joint_index
from canter.ops.likelihood import log_likelihood, require_probabilities
from canter.ops.returns import along_episodes
from canter.replay.dataset import EPISODE, TIME, Dataset

ROWS, IMAGE_ROWS = 4096, 128  # of one call


def rows_at_once(data: Dataset) -> int:
    return min(IMAGE_ROWS if data.spec.images else ROWS, 2 ** data.page_rows.bit_length())


def each_batch(data: Dataset) -> Iterator[tuple[Trajectory, Callable[[Any], Any]]]:
    """Steps that are padded to one size, each with what takes the padding off a result."""
    size = rows_at_once(data)
    for steps in data.chunks(size):
        count = len(steps.first)
        padded = steps if count == size else rows_of(steps, np.arange(size) % count)
        yield padded, partial(jax.tree.map, lambda x, count=count: np.asarray(x)[:count])


def intents(
    policy: PurePolicy, spec: Spec, data: Dataset, greedy: bool, tabulated: bool
) -> Iterator[tuple[np.ndarray, Intent, Intent]]:
    """Of each logged action, its log-likelihood; and what the policy would do before and after.

    The data's actions may be wider than those of the policy's `spec`. Without `tabulated`, the
    chances of joint choices are left out.
    """
    own, wide = spec.actions, data.spec.actions
    memory, same = np.zeros(policy.model.memory_size, np.float32), own.space == wide.space
    for number, (steps, unpadded) in enumerate(each_batch(data)):
        action, outside = (steps.action, False) if same else _narrowed(own, wide, steps.action)
        found, memory = _intend(
            policy, steps._replace(action=action), memory, number, spec, greedy, tabulated
        )
        log_prob, *both = found
        both = both if same else [_widened(own, wide, intent) for intent in both]
        yield unpadded((np.where(outside, -np.inf, log_prob), *both))


@partial(jax.jit, static_argnums=(4, 5, 6))
def _intend(
    policy: PurePolicy,
    steps: Trajectory,
    memory: Array,
    number: int,
    spec: Spec,
    greedy: bool,
    tabulated: bool,
) -> Any:
    actions, count = spec.actions, int(np.prod(spec.actions.sizes)) if tabulated else 0

    def intent(obs: Observation, memory: Array, noise: Array) -> tuple[Any, Intent]:
        distribution, memory = policy.distribution(obs, memory)
        if greedy:
            action = distribution.mode()
            chances = (
                jax.nn.one_hot(joint_index(actions, action), count) if count else memory[:, :0]
            )
            return distribution, Intent(chances, action.continuous, memory)
        require_probabilities(distribution)
        chances = distribution.joint() if count > 1 else jnp.ones((len(memory), count))
        return distribution, Intent(chances, distribution.with_noise(noise).continuous, memory)

    def step(row: Trajectory, memory: Array) -> tuple[Any, Array]:
        distribution, now = intent(row.obs, memory, row.extras["noise"][:, 0])
        if greedy:
            same = (distribution.mode().discrete == row.action.discrete).all(-1)
            log_prob = jnp.log(1.0 * same * (not actions.dimensions))
        else:
            log_prob = log_likelihood(distribution, row.action)
        after = intent(row.next_obs, now.memory, row.extras["noise"][:, 1])[1]
        return (log_prob, now, after), now.memory

    draws = len(steps.first), 2, len(actions.sizes) + actions.dimensions
    noise = jax.random.normal(jax.random.key(number), draws)
    return along_episodes(step, steps._replace(extras={"noise": noise}), memory)


@jax.jit
def by_logger(logger: Any, steps: Trajectory) -> Array:
    """The log-likelihood of each logged action."""
    return logger.model.log_likelihood(logger.see(steps.obs), steps.action)


@jax.jit
def untried(logger: Any, steps: Trajectory, number: int) -> tuple[Array, Array]:
    """Whether a draw of the policy's is new to the log, in each state and in its successor."""
    sizes = logger.model.spec.actions.sizes

    def is_new(obs: Observation, intent: Intent, key: Array) -> Array:
        chosen = jax.random.categorical(key, jnp.log(intent.chances))
        discrete = jnp.stack(jnp.unravel_index(chosen, sizes), -1) if sizes else steps.action[0]
        return ~logger.model.has_tried(logger.see(obs), Action(discrete, intent.numbers))

    keys, extras = jax.random.split(jax.random.key(number)), steps.extras
    return is_new(steps.obs, extras["now"], keys[0]), is_new(
        steps.next_obs, extras["next"], keys[1]
    )


@jax.jit
def by_values(values: Any, steps: Trajectory) -> tuple[Array, Array, Array]:
    """The values of each action and state, by the functions that never saw its episode.

    And that of the state by each function, or NaN if it never saw the episode.
    """
    steps, extras = steps._replace(obs=values.see(steps.obs)), steps.extras
    scale, seen = extras["scale"], learns_from(extras[EPISODE])
    q = scale.unit[:, None] * values.model.of_action(steps, scale)
    v = scale.unit[:, None] * values.model.of_state(steps.obs, extras[TIME], extras["now"], scale)
    return q.mean(-1, where=~seen), v.mean(-1, where=~seen), jnp.where(seen, v, jnp.nan)


def _narrowed(own: Actions, wide: Actions, action: Action) -> tuple[Action, np.ndarray]:
    """An action of a wider space in a policy's own, and whether it lies outside that."""
    raw, outside = wide.decode(action), np.zeros(len(action.discrete), bool)
    for path, part in simple_spaces(own.space):
        (low, high), values = bounds(part), pick(raw, path)
        outside |= ((values < low) | (values > high)).reshape(len(outside), -1).any(1)
    return own.encode(raw), outside


def _widened(own: Actions, wide: Actions, intent: Intent) -> Intent:
    rows, count = intent.chances.shape
    given = own.zeros(rows)._replace(continuous=np.asarray(intent.numbers))
    intent = intent._replace(numbers=wide.encode(own.decode(given)).continuous)
    if not (count and own.sizes):
        return intent
    every = own.zeros(count)._replace(discrete=np.indices(own.sizes).reshape(-1, count).T)
    chances = np.zeros((rows, int(np.prod(wide.sizes))), np.float32)
    places = np.ravel_multi_index(wide.encode(own.decode(every)).discrete.T, wide.sizes)
    chances[:, places] = intent.chances
    return intent._replace(chances=chances)
