"""A ready-made Gymnasium vector environment, in any autoreset mode, under canter's convention."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.core.env import HostEnv, HostStep
from canter.core.errors import SettingError
from canter.core.infos import numbers_in, success_in
from canter.core.observations import BadValue, Observation, with_mask
from canter.core.spec import Spec
from canter.envs.checks import (
    blame,
    checked_flags,
    checked_rewards,
    checked_start,
    require_legal_action,
)
from canter.envs.simulators import (
    Copied,
    Simulators,
    flat_mask,
    has_mask_key,
    with_mask_space,
)


class Vector(HostEnv):
    """`owned` ones are closed with this."""

    _life_lost: Callable[[dict[str, Any], np.ndarray], np.ndarray | None] | None = None

    def __init__(self, envs: VectorEnv, owned: bool = False) -> None:
        self._envs: Any = envs
        self._owned = owned
        self._base = base = getattr(envs, "unwrapped", envs)
        self.num_envs = envs.num_envs
        self.observation_space = self._single_space()
        self.action_space = envs.single_action_space
        # The instance knows best: metadata can be shared between environments of one class.
        mode = getattr(base, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if isinstance(base, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            # Gymnasium does not copy a final observation before the reset that may overwrite it.
            base.envs = [env if isinstance(env, Copied) else Copied(env) for env in base.envs]
        self._masks = None if has_mask_key(self.observation_space) else self._find_masks()
        if self._masks:
            self.observation_space = with_mask_space(self.observation_space, self.action_space)
        self._spec = Spec(self.observation_space, self.action_space, self.stack)

    def reset(self, seed: int) -> Observation:
        self._steps, self._ended = 0, np.zeros(self.num_envs, bool)
        self._first = np.ones(self.num_envs, bool)
        return checked_start(self._spec, self._encode, self._start(seed)[0])

    def step(self, actions: Any) -> HostStep:
        return self._checked(self._envs.step(actions))

    def call(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._base, SyncVectorEnv):
            raise SettingError(
                f"{type(self._base).__name__} cannot call one of its environments alone. "
                "Pass canter a function that makes one environment."
            )
        return Simulators(self._base.envs).call(index, name, args, kwargs)

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self._base, SyncVectorEnv):
            return super().judge(achieved, desired)
        return Simulators(self._base.envs).judge(achieved, desired)

    def close(self) -> None:
        if self._owned:
            self._envs.close()

    def _single_space(self) -> Any:
        return self._envs.single_observation_space

    def _start(self, seed: int) -> tuple[Any, dict[str, Any]]:
        return self._envs.reset(seed=seed)

    def _restarted(self, obs: Observation, ended: np.ndarray) -> Observation:
        return self._encode(self._envs.reset(options={"reset_mask": ended.copy()})[0])

    def _success(self, info: dict[str, Any]) -> np.ndarray | None:
        return success_in(info.get("final_info", info), (self.num_envs,))

    def _checked(self, outcome: tuple[Any, ...]) -> HostStep:
        self._steps += 1
        try:
            return self._convert(*outcome)
        except BadValue as error:
            raise blame(error, self._steps) from None

    def _convert(
        self, raw: Any, rewards: Any, terminations: Any, truncations: Any, info: dict[str, Any]
    ) -> HostStep:
        reward = checked_rewards(rewards, self.num_envs)
        terminated = checked_flags(terminations, self.num_envs)
        truncated = checked_flags(truncations, self.num_envs)
        obs = next_obs = self._encode(raw)
        first = ended = terminated | truncated
        valid, live = None, np.ones_like(ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            first, self._ended, live = self._ended, ended, ~ended
            valid = ~first if first.any() else None
        elif ended.any() and self._mode is AutoresetMode.DISABLED:
            obs = self._restarted(obs, ended)
        elif ended.any():
            next_obs = self._with_finals(obs, info, ended)
        require_legal_action(self._spec, obs, live)
        success = self._success(info) if ended.any() else None
        lost = self._life_lost(info, self._first | ended) if self._life_lost else None
        self._first = first
        step = HostStep(next_obs, reward, terminated, truncated, obs, first, valid, success, lost)
        return step._replace(noted=self._noted(info, ended)) if self.noting else step

    def _noted(self, info: dict[str, Any], ended: np.ndarray) -> np.ndarray:
        """Where a lane was reset in the same step, the info beside the final one is the reset's."""
        infos = info.get("final_info", info), info
        return np.where(ended[:, None], *(numbers_in(x, self.noting, ended.shape) for x in infos))

    def _with_finals(self, obs: Observation, info: dict[str, Any], ended: Any) -> Observation:
        if "final_obs" not in info:
            raise BadValue("it resets in the same step, but its info has no 'final_obs'")
        next_obs = {name: batch.copy() for name, batch in obs.items()}
        for lane in np.flatnonzero(ended):
            final = info["final_obs"][lane]
            if self._masks:  # the simulator has been reset, so its last mask is gone
                final = with_mask(final, np.ones(sum(self._spec.actions.sizes), bool))
            for name, row in self._spec.obs.encode(final, None).items():
                next_obs[name][lane] = row[0]
        return next_obs

    def _encode(self, raw: Any, rows: int | None = None) -> Observation:
        if self._masks:
            raw = with_mask(raw, [flat_mask(mask) for mask in self._masks()])
        return self._spec.obs.encode(raw, rows or self.num_envs)

    def _find_masks(self) -> Any:
        if hasattr(self._envs, "action_masks"):
            return self._envs.action_masks
        base = self._base
        if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
            base.call("has_wrapper_attr", "action_masks")
        ):
            return lambda: base.call("action_masks")
        return None


class Threaded(Vector):
    """One whose simulators run in threads of their own, between its `send` and its `recv`."""

    def send(self, actions: Any, group: int = 0) -> None:
        self._envs.send(actions)

    def receive(self, group: int = 0) -> HostStep:
        return self._checked(self._envs.recv())
