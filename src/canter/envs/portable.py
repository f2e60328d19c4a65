"""Wrappers that are written once, and fit both JAX and Gymnasium environments.

Each is pure functions over `xp`, which is NumPy or JAX's. Workers load this module, so it imports
no JAX.
"""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, flatdim

from canter.core.actions import Action, Actions
from canter.core.env import Env
from canter.core.errors import SettingError
from canter.core.seeds import seed_words
from canter.core.spaces import assemble, choices, pick, simple_spaces
from canter.envs.simulators import has_mask_key


class Portable:
    """Call one on an environment to wrap it. Its state starts anew in each episode."""

    def fit(self, action_space: Space) -> Space:
        """The wrapped environment's action space. Raises SettingError if this does not apply."""
        return action_space

    def draws(self, action_space: Space) -> int:
        """How many uniform random numbers `act` needs."""
        return 0

    def begin(self, action_space: Space, xp: Any) -> Any:
        return ()

    def act(self, state: Any, action: Any, chance: Any, space: Space, xp: Any) -> tuple[Any, Any]:
        """The next state, and the action for the inner environment, whose space is `space`."""
        return state, action

    def pay(self, state: Any, reward: Any, xp: Any) -> tuple[Any, Any]:
        """The next state, and the reward to pass on."""
        return state, reward

    def shows(self, observation_space: Space, action_space: Space) -> Space:
        """The wrapped environment's observation space."""
        return observation_space

    def show(self, state: Any, obs: Any) -> Any:
        return obs

    def __call__(self, env: Any) -> Any:
        if not isinstance(env, Env):
            return OnHost(env, self)
        from canter.envs.wrappers import Ported

        return Ported(env, self)


class OnHost(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, rule: Portable) -> None:
        super().__init__(env)
        self.action_space, self._rule = rule.fit(env.action_space), rule
        self.observation_space = rule.shows(env.observation_space, env.action_space)
        self._draws, self._random = rule.draws(env.action_space), np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # a stream of its own, so that the simulator's stays as it was
            self._random = np.random.default_rng(seed_words(seed, type(self._rule).__name__))
        self._state = self._rule.begin(self.env.action_space, np)
        obs, info = self.env.reset(seed=seed, options=options)
        return self._rule.show(self._state, obs), info

    def step(self, action: Any) -> tuple[Any, ...]:
        chance = self._random.random(self._draws)
        state, action = self._rule.act(self._state, action, chance, self.env.action_space, np)
        obs, reward, *rest = self.env.step(action)
        self._state, reward = self._rule.pay(state, reward, np)
        return self._rule.show(self._state, obs), float(reward), *rest


@dataclass(frozen=True)
class Named(Portable):
    """A run stores one as its text, such as `sticky_actions(probability=0.25)`."""

    def __str__(self) -> str:
        names = [name for name, kind in WRAPPERS.items() if kind is type(self)]
        settings = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in fields(self))
        return f"{[*names, type(self).__name__][0]}({settings})"


@dataclass(frozen=True)
class ShowLast(Named):
    """Adds the last action and reward to the observation. They are zeros at an episode's start."""

    def shows(self, observation_space: Space, action_space: Space) -> Space:
        space, width = observation_space, flatdim(action_space)
        parts = dict(space.spaces) if isinstance(space, Dict) else {"obs": space}
        for taken in parts.keys() & {"last_action", "last_reward"}:
            raise SettingError(f"The observation has {taken!r} already. Leave out {self}.")
        last = {"last_action": Box(-np.inf, np.inf, (width,)), "last_reward": Box(-np.inf, np.inf)}
        return Dict([*(parts | last).items()])

    def begin(self, action_space: Space, xp: Any) -> Any:
        return xp.zeros(flatdim(action_space), np.float32), xp.zeros(1, np.float32)

    def act(self, state: Any, action: Any, chance: Any, space: Space, xp: Any) -> tuple[Any, Any]:
        codes = []
        for path, part in simple_spaces(space):
            value = xp.ravel(xp.asarray(pick(action, path)))
            if isinstance(part, Discrete | MultiDiscrete) and (options := choices(part)):
                ranges = zip(value, *map(np.ravel, options), strict=True)
                value = xp.concatenate([x == start + np.arange(n) for x, n, start in ranges])
            codes.append(value.astype(np.float32))
        return (xp.concatenate(codes), state[1]), action

    def pay(self, state: Any, reward: Any, xp: Any) -> tuple[Any, Any]:
        return (state[0], xp.asarray(reward, np.float32).reshape(1)), reward

    def show(self, state: Any, obs: Any) -> Any:
        parts = obs if isinstance(obs, Mapping) else {"obs": obs}
        return {**parts, "last_action": state[0], "last_reward": state[1]}


@dataclass(frozen=True)
class ActionWrapper(Named):
    def __call__(self, env: Any) -> Any:
        from_method = isinstance(env, gymnasium.Env) and env.has_wrapper_attr("action_masks")
        if from_method or has_mask_key(env.observation_space):
            raise SettingError(f"{self} could take an action that the mask forbids. Leave it out.")
        return super().__call__(env)

    def _require(self, name: str, kind: type, low: float, high: float) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
            noun = "a whole number" if kind is numbers.Integral else "a number"
            raise SettingError(f"In {self}, {name} must be {noun} from {low} to {high}.")


@dataclass(frozen=True)
class StickyActions(ActionWrapper):
    """Sometimes repeats the action that was last taken (Machado et al. 2018)."""

    probability: float = 0.25

    def __post_init__(self) -> None:
        self._require("probability", numbers.Real, 0, 1)

    def draws(self, action_space: Space) -> int:
        return 1

    def begin(self, action_space: Space, xp: Any) -> Any:
        layout = Actions(action_space)
        return xp.asarray(False), layout.decode(Action(*map(xp.asarray, layout.zeros())), xp)

    def act(self, state: Any, action: Any, chance: Any, space: Space, xp: Any) -> tuple[Any, Any]:
        has_acted, last = state
        action = _either(space, has_acted & (chance[0] < self.probability), last, action, xp)
        return (xp.asarray(True), action), action


@dataclass(frozen=True)
class RandomActions(ActionWrapper):
    """The epsilon-greedy override: sometimes takes a uniformly random action instead."""

    epsilon: float = 0.05

    def __post_init__(self) -> None:
        self._require("epsilon", numbers.Real, 0, 1)

    def fit(self, action_space: Space) -> Space:
        if not Actions(action_space).bounded.all():
            raise SettingError(f"{self} needs bounded actions, not {action_space}. Bound the Box.")
        return action_space

    def draws(self, action_space: Space) -> int:
        layout = Actions(action_space)
        return 1 + len(layout.sizes) + layout.dimensions

    def act(self, state: Any, action: Any, chance: Any, space: Space, xp: Any) -> tuple[Any, Any]:
        if xp is np and chance[0] >= self.epsilon:
            return state, action
        layout = Actions(space)
        sizes, split = np.array(layout.sizes, np.int32), 1 + len(layout.sizes)
        discrete = xp.minimum((chance[1:split] * sizes).astype(np.int32), sizes - 1)
        random = layout.decode(Action(discrete, 2 * chance[split:] - 1), xp)
        return state, _either(space, chance[0] < self.epsilon, random, action, xp)


@dataclass(frozen=True)
class PadActions(ActionWrapper):
    """Adds `extra` choices that act as number `like` (from 0), or dimensions with no effect."""

    extra: int = 1
    like: int = 0

    def __post_init__(self) -> None:
        self._require("extra", numbers.Integral, 0, 2**20)

    def fit(self, action_space: Space) -> Space:
        space = action_space
        if isinstance(space, Discrete):
            self._require("like", numbers.Integral, 0, int(space.n) - 1)
            return Discrete(space.n + self.extra, start=space.start, dtype=space.dtype.type)
        if not (isinstance(space, Box) and len(space.shape) == 1):
            raise SettingError(f"{self} needs a Discrete or a flat Box of actions, not {space}.")
        low, high = (np.pad(bound, (0, self.extra), "edge") for bound in (space.low, space.high))
        return Box(low, high, dtype=space.dtype.type)

    def act(self, state: Any, action: Any, chance: Any, space: Any, xp: Any) -> tuple[Any, Any]:
        if isinstance(space, Box):
            return state, action[: space.shape[0]]
        start, end = int(space.start), int(space.start + space.n)
        return state, xp.where(action < end, action, start + self.like)[()]


WRAPPERS: dict[str, type[Named]] = {
    "sticky_actions": StickyActions,
    "random_actions": RandomActions,
    "pad_actions": PadActions,
    "show_last": ShowLast,
}


def _either(space: Space, first: Any, this: Any, that: Any, xp: Any) -> Any:
    """One of two actions, as a copy with the first one's dtypes."""

    def leaf(path: Any) -> Any:
        one = pick(this, path)
        return xp.where(first, one, xp.asarray(pick(that, path), one.dtype))[()]

    return assemble(space, leaf)
