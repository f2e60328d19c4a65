"""A trained policy: weights, observation statistics and action scaling."""

import copy
from collections.abc import Mapping
from functools import cached_property, partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from canter.core.actions import Action
from canter.core.agent import Addon, Agent, Model
from canter.core.device import configure
from canter.core.errors import EnvError, SettingError
from canter.core.keys import method_key
from canter.core.noise import VIEW
from canter.core.observations import MASK, BadValue, Observation, with_mask
from canter.core.seeds import draw_words, seed_words
from canter.core.spaces import unbatch
from canter.core.spec import Spec


class PurePolicy(eqx.Module):
    """A policy as a pytree, for use inside compiled programs. Observations are encoded batches."""

    model: Model
    stats: dict[str, Any]  # of each add-on, by its class's name
    addons: tuple[Addon, ...] = eqx.field(static=True)

    def see(self, obs: Observation) -> Observation:
        for addon in self.addons:
            obs = addon.see(self.stats[type(addon).__name__], obs)
        return obs

    def distribution(self, obs: Observation, memory: Array) -> tuple[Any, Array]:
        """How to act, and the next memory."""
        distribution, memory = self.model(*self._viewed(obs, memory))
        return (distribution.averaged(), memory.mean(0)) if self._views else (distribution, memory)

    def act(self, obs: Observation, memory: Array, key: Array | None) -> tuple[Action, Array]:
        """The greedy action, or with a key a sampled one, and the next memory."""
        distribution, memory = self.distribution(obs, memory)
        return distribution.mode() if key is None else distribution.sample(key), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        value = self.model.value(*self._viewed(obs, memory))
        value = value.mean(0) if self._views else value
        for addon in reversed(self.addons):
            value = addon.raw_value(self.stats[type(addon).__name__], value)
        return value

    @property
    def _views(self) -> int:
        return max((addon.views for addon in self.addons), default=0)

    def _viewed(self, obs: Observation, memory: Array) -> tuple[Observation, Array]:
        """What the model is given: with several views, each along a new first axis."""
        obs, views = self.see(obs), self._views
        if not views:
            return obs, memory
        obs, memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (views, *x.shape)), (obs, memory))
        return obs | {VIEW: jnp.indices(memory.shape[:-1])[0]}, memory


def shown_by(addons: tuple[Addon, ...], spec: Spec) -> Spec:
    return reduce(lambda spec, addon: addon.seen_spec(spec), addons, spec)


def new_policy(agent: Agent, addons: tuple[Addon, ...], spec: Spec, key: Array) -> PurePolicy:
    stats = {type(addon).__name__: addon.init(spec, 1)[0] for addon in addons}
    spec = shown_by(addons, spec)
    model = agent.model(spec, key)
    for addon in addons:
        model = addon.wrap(model, spec)
    return PurePolicy(model, stats, addons)


def policy_shapes(agent: Agent, addons: tuple[Addon, ...], spec: Spec) -> PurePolicy:
    configure()
    return jax.eval_shape(lambda: new_policy(agent, addons, spec, jax.random.key(0)))


def count_weights(policy: PurePolicy) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(policy.model))


class Policy:
    """Raw observations in, env-ready actions out. Takes one observation or a batch."""

    def __init__(self, pure: PurePolicy, spec: Spec, seed: int = 0) -> None:
        configure()
        self.spec = spec
        # A private copy on the CPU: training reuses its own buffers, and one call is too small
        # a job for a GPU.
        self.pure = jax.device_put(jax.tree.map(np.array, pure), jax.devices("cpu")[0])
        self._leaves, structure = jax.tree.flatten(self.pure)
        self._static = _Static(structure)
        self.seed(seed)

    @property
    def observation_space(self) -> Space:
        return self.spec.obs.space

    @property
    def action_space(self) -> Space:
        return self.spec.actions.space

    @cached_property
    def memory_size(self) -> int:
        return self.pure.model.memory_size

    @cached_property
    def _critic_fields(self) -> tuple[str, ...]:
        return self.pure.model.critic_fields

    @property
    def parameters(self) -> int:
        """How many weights its networks have, a critic's included."""
        return count_weights(self.pure)

    def on(self, device: Any) -> Policy:
        """A copy that acts on another device, which pays for large batches of images."""
        moved = copy.copy(self)
        moved._leaves = jax.device_put(self._leaves, device)
        moved._static = _Static(self._static.structure, device.platform)
        return moved

    def seed(self, seed: int) -> None:
        """Restart the random stream of sampled actions."""
        self._random = np.random.default_rng(seed_words(seed, "policy"))

    def __call__(self, obs: Any, deterministic: bool = True, *, action_mask: Any = None) -> Any:
        """The greedy action, or a sampled one."""
        if self.memory_size:
            raise SettingError(
                "This policy has memory. Call action, memory = policy.step(obs, memory), "
                "with memory=None at the start of each episode."
            )
        return self.step(obs, None, deterministic, action_mask=action_mask)[0]

    def step(
        self, obs: Any, memory: Any = None, deterministic: bool = True, *, action_mask: Any = None
    ) -> tuple[Any, np.ndarray]:
        """The action and the next memory. Memory starts as None, or as zeros in a batch."""
        encoded, rows = self._encode(obs, action_mask, self._critic_fields)
        action, memory = self.act(
            encoded, self._memory(memory, rows), None if deterministic else self._random
        )
        if rows is None:
            return unbatch(self.action_space, action)[0], memory[0]
        return action, memory

    def value(self, obs: Any, memory: Any = None, *, action_mask: Any = None) -> Any:
        """The critic's estimate of the discounted return, in the environment's reward units."""
        encoded, rows = self._encode(obs, action_mask, ())
        value = np.array(_value(self._static, self._leaves, encoded, self._memory(memory, rows)))
        return value if rows is not None else float(value[0])

    def act(
        self, obs: Observation, memory: np.ndarray, random: np.random.Generator | None
    ) -> tuple[Any, np.ndarray]:
        """`step` for a batch that is already encoded. With no generator, it is greedy."""
        words = None if random is None else draw_words(random)
        found = _act(self._static, self._leaves, obs, memory if self.memory_size else None, words)
        *action, after = (memory[:, :0] if part is None else np.array(part) for part in found)
        return self.spec.actions.decode(Action(*action)), after

    def _encode(
        self, obs: Any, mask: Any, optional: tuple[str, ...]
    ) -> tuple[Observation, int | None]:
        if mask is not None and not self.spec.obs.masks:
            raise SettingError("This policy was trained with no action mask, so it takes none.")
        if mask is not None:
            if self.spec.stack > 1:
                mask = np.stack([mask] * self.spec.stack, axis=-2)
            obs = with_mask(obs, mask)
        elif self.spec.obs.masks and not (isinstance(obs, Mapping) and MASK in obs):
            raise EnvError(
                f"This policy needs the action mask: give the observation's {MASK!r} key, or "
                "pass action_mask=env.action_masks()."
            )
        try:
            rows = self.spec.obs.rows(obs, optional)
            encoded = self.spec.obs.encode(obs, rows, optional)
        except BadValue as error:
            raise EnvError(f"The policy cannot use this input: {error}.") from None
        if self.spec.obs.masks and self.spec.stuck(encoded).any():
            raise EnvError("The action mask allows no action. Leave at least one legal.")
        return encoded, rows

    def _memory(self, memory: Any, rows: int | None) -> np.ndarray:
        size = self.memory_size
        if memory is None:
            return np.zeros((rows or 1, size), np.float32)
        expected = (size,) if rows is None else (rows, size)
        if np.shape(memory) != expected:
            raise SettingError(
                f"The memory has shape {np.shape(memory)}, not {expected}. Pass what the last "
                "step returned, or None to start again."
            )
        return np.asarray(memory, np.float32).reshape(rows or 1, size)


class _Static:
    """A tree structure that is hashed once, since jit hashes static arguments at every call."""

    def __init__(self, structure: Any, platform: str = "cpu") -> None:
        self.structure, self.platform, self._hash = structure, platform, hash(structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static):
            return False
        return self.platform == other.platform and self.structure == other.structure


@partial(jax.jit, static_argnums=0)
def _act(static: _Static, leaves: Any, obs: Observation, memory: Any, words: Any) -> Any:
    """Each array that crosses costs microseconds, so an empty one is None, in and out."""
    key = None if words is None else method_key(words)
    memory = jnp.zeros((len(next(iter(obs.values()))), 0)) if memory is None else memory
    with jax.default_device(static.platform):
        action, memory = static.structure.unflatten(leaves).act(obs, memory, key)
    return [part if part.shape[-1] else None for part in (*action, memory)]


@partial(jax.jit, static_argnums=0)
def _value(static: _Static, leaves: Any, obs: Observation, memory: Array) -> Array:
    with jax.default_device(static.platform):
        return static.structure.unflatten(leaves).value(obs, memory)
