"""Gymnasium environments that live in one process: the trainer's, or a worker's.

Nothing here imports JAX.
"""

import copy
import reprlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.wrappers import FrameStackObservation, TimeLimit

from canter.core.errors import EnvError, SettingError, unknown
from canter.core.infos import Notes, numbers_in, success_in
from canter.core.observations import MASK, with_mask
from canter.core.spaces import choices, simple_spaces

NO_REWARD_FUNCTION = (
    "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info). Add it."
)


def with_mask_space(observation_space: gymnasium.Space, action_space: gymnasium.Space) -> Dict:
    options = filter(None, (choices(part) for _, part in simple_spaces(action_space)))
    mask = MultiBinary(max(sum(int(counts.sum()) for counts, _ in options), 1))
    parts = observation_space if isinstance(observation_space, Dict) else {"obs": observation_space}
    return Dict([*parts.items(), (MASK, mask)])


def has_mask_key(space: gymnasium.Space) -> bool:
    return isinstance(space, Dict) and MASK in space.spaces


def flat_mask(mask: Any) -> np.ndarray:
    """`action_masks()` may give a mask for each choice, or all of them in a row."""
    if isinstance(mask, list | tuple) and len(mask) and np.ndim(mask[0]):
        return np.concatenate([np.ravel(part) for part in mask])
    return np.ravel(mask)


class MaskInObservation(gymnasium.ObservationWrapper):
    """Puts what `action_masks()` returns under the observation's `action_mask` key."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = with_mask_space(env.observation_space, env.action_space)
        self._masks = env.get_wrapper_attr("action_masks")

    def observation(self, observation: Any) -> dict[str, Any]:
        return with_mask(observation, flat_mask(self._masks()))


class Copied(gymnasium.ObservationWrapper):
    """For readers that keep observations, of an environment that may write over them."""

    def observation(self, observation: Any) -> Any:
        return keep(observation)


def keep(obs: Any) -> Any:
    if type(obs) is dict:  # several times as fast as deepcopy
        return {name: keep(part) for name, part in obs.items()}
    return obs.copy() if type(obs) is np.ndarray else copy.deepcopy(obs)


@dataclass(frozen=True)
class Recipe:
    """How to make one simulator. It is sent to workers with cloudpickle."""

    make: Callable[[], Any]
    wrappers: tuple[Callable[..., Any], ...] = ()
    time_limit: int | None = None
    frame_stack: int = 1

    def __call__(self) -> gymnasium.Env:
        return self.wrap(self.make())

    def wrap(self, env: Any) -> gymnasium.Env:
        if not isinstance(env, gymnasium.Env):
            raise SettingError(
                f"Expected a gymnasium.Env, but the environment is a {type(env).__name__}. "
                "Subclass gymnasium.Env, and return an instance of it."
            )
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise SettingError(f"The environment has no {name}. Set it in __init__.")
        for wrapper in self.wrappers:
            env = wrapper(env)
        if self.time_limit:
            env = TimeLimit(env, self.time_limit)
        if env.has_wrapper_attr("action_masks") and not has_mask_key(env.observation_space):
            env = MaskInObservation(env)
        return FrameStackObservation(Copied(env), self.frame_stack) if self.frame_stack > 1 else env


class Simulators:
    """Some simulators, each of which resets itself in the step that ends its episode."""

    def __init__(self, envs: list[gymnasium.Env]) -> None:
        self.envs = envs

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return self.envs[0].observation_space, self.envs[0].action_space

    def reset(self, seeds: list[int]) -> list[Any]:
        return [_reset(env, seed) for env, seed in zip(self.envs, seeds, strict=True)]

    def step(self, actions: Sequence[Any], keys: Notes = ()) -> list[tuple[Any, ...]]:
        """For each: the successor, reward, two flags, at an end a reset and any success, and the
        numbers that its info holds under `keys`.
        """
        rows = []
        for index, env in enumerate(self.envs):
            outcome = env.step(actions[index])
            try:
                obs, reward, terminated, truncated, info = outcome
            except TypeError, ValueError:
                raise EnvError(
                    "The environment's step must return (obs, reward, terminated, truncated, "
                    f"info), but it returned {' '.join(reprlib.repr(outcome).split())}."
                ) from None
            obs, reward = keep(obs), reward if isinstance(reward, float) else keep(reward)
            noted = numbers_in(info, keys, ()) if keys else None
            if terminated or truncated:
                flags, success = (bool(terminated), bool(truncated)), success_in(info, ())
                rows.append((obs, reward, *flags, _reset(env, None), success, noted))
            else:
                rows.append((obs, reward, False, False, None, None, noted))
        return rows

    def call(self, index: int, name: str, args: Any, kwargs: Any) -> Any:
        if not self.envs[index].has_wrapper_attr(name):
            raise unknown("method of the environment", name, dir(self.envs[index].unwrapped))
        found = self.envs[index].get_wrapper_attr(name)
        return found(*args, **kwargs) if callable(found) else found

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        env = self.envs[0]
        if not env.has_wrapper_attr("compute_reward"):
            raise SettingError(NO_REWARD_FUNCTION)
        reward = _on_rows(env.get_wrapper_attr("compute_reward"), achieved, desired)
        ends = np.zeros(len(reward), bool)
        if env.has_wrapper_attr("compute_terminated"):
            ends = _on_rows(env.get_wrapper_attr("compute_terminated"), achieved, desired)
        return reward.astype(np.float32), ends.astype(bool)

    def close(self) -> None:
        with ExitStack() as stack:  # every licence goes back, even if one close raises
            while self.envs:
                stack.callback(self.envs.pop().close)


def _on_rows(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """A goal environment's method may take a whole batch, or only one pair of goals."""
    infos = np.full(len(achieved), {})
    with suppress(Exception):  # a real fault is raised again below
        if np.shape(found := method(achieved, desired, infos)) == infos.shape:
            return np.asarray(found)
    return np.reshape([*map(method, achieved, desired, infos, strict=True)], len(infos))


def _reset(env: gymnasium.Env, seed: int | None) -> Any:
    outcome = env.reset(seed=seed)
    if not (isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)):
        raise EnvError(
            "The environment's reset must return (obs, info), but it returned "
            f"{' '.join(reprlib.repr(outcome).split())}."
        )
    return keep(outcome[0])
