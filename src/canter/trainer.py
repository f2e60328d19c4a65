"""Training for people who own the loop."""

import math
import uuid
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space

from canter.config import Plan
from canter.core.curves import Curve
from canter.core.env import HostStep
from canter.core.errors import SettingError, StorageError, diverged
from canter.core.infos import numbers_in
from canter.core.interrupts import Interrupts
from canter.core.observations import BadValue, Observation
from canter.core.policy import Policy
from canter.core.spaces import unbatch
from canter.core.spec import Spec
from canter.envs.checks import blame, checked_flags, checked_rewards, require_legal_action
from canter.envs.goals import judge_of
from canter.io.folder import Folder, newest_checkpoints, require_vacant
from canter.keeper import Keeper
from canter.run import is_finite, starting_weights
from canter.runners.engine import Engine
from canter.runners.stepper import Stepper

OPTIONS = {"num_envs", "steps", "seed", "device", "keep_checkpoints", "init_from", "init_parts"}
OPTIONS |= {"debug_nans"}


class Trainer:
    """Call `act`, step your environment, call `observe`, and call `learn` as often as you like.

    With `num_envs`, everything is a batch. `steps` is the planned length of training, which only
    schedules in fractions of the run need. Hindsight needs `goal_env`, an environment whose
    `compute_reward` it may call. Other `settings` are as in `train`.
    """

    _time: int
    _ended: np.ndarray
    _successor: Observation
    _policy: Policy | None

    def __init__(
        self,
        agent: Any,
        observation_space: Space,
        action_space: Space,
        *,
        goal_env: Any = None,
        **settings: Any,
    ) -> None:
        plan = Plan.resolve(agent, None, settings)
        for name, value in vars(plan.options).items():
            if name not in OPTIONS and value != getattr(type(plan.options)(), name):
                raise SettingError(f"{name} is for canter.train. A Trainer leaves it to your loop.")
        for name, value in (x for part in (plan.agent, *plan.addons) for x in vars(part).items()):
            relative = isinstance(value, Curve) and any(0 < point <= 1 for point in value.points)
            if relative and "steps" not in settings:
                raise SettingError(f"{name}={value} needs the run's length. Pass steps=.")
        self._prepare(plan, plan.agent.spec(observation_space, action_space), goal_env)
        self._stepper.start(starting_weights(plan, self._spec))

    @property
    def steps(self) -> int:
        """The steps observed so far, over all environments."""
        return self._time * self._lanes

    @property
    def policy(self) -> Policy:
        """A copy of the policy as it is now."""
        if self._policy is None:
            self._policy = self._stepper.policy()
        return self._policy

    def act(self, obs: Any) -> Any:
        """An exploring action. An observation that is not the last successor starts an episode."""
        try:
            encoded = self._spec.obs.encode(obs, self._rows)
            require_legal_action(self._spec, encoded)
        except BadValue as error:
            raise blame(error, self._time) from None
        first = self._ended
        for name, before in self._successor.items():
            if before.tobytes() != encoded[name].tobytes():
                first = first | (before != encoded[name]).reshape(self._lanes, -1).any(1)
        actions, self._acted = self._stepper.choose(encoded, first), True
        return actions if self._rows else unbatch(self._spec.actions.space, actions)[0]

    def observe(
        self, reward: Any, next_obs: Any, terminated: Any, truncated: Any, info: Any = None
    ) -> None:
        """Record what the last action led to. `next_obs` is from before any reset, as is `info`,
        which only some add-ons need.
        """
        if not self._acted:
            raise SettingError("observe() records the result of an action. Call act(obs) first.")
        try:
            rewards = checked_rewards(reward, self._lanes)
            successor = self._spec.obs.encode(next_obs, self._rows)
            flags = checked_flags(terminated, self._lanes), checked_flags(truncated, self._lanes)
        except BadValue as error:
            raise blame(error, self._time + 1) from None
        notes, lead = self._stepper.engine.notes, (self._lanes,) if self._rows else ()
        noted = numbers_in(info, notes, lead) if notes else None
        self._stepper.record(HostStep(successor, rewards, *flags, {}, self._ended, noted=noted))
        self._successor, self._ended = successor, flags[0] | flags[1]
        self._acted, self._time = False, self._time + 1

    def learn(self) -> dict[str, float]:
        """Run the updates that are due. Returns their metrics, or an empty dict if none were."""
        if not self._stepper.backlog.ready:
            return {}
        self._policy = None
        while self._stepper.learn():
            pass
        if not self._stepper.has_updated:
            return {}
        metrics = {"steps": self.steps, **self._stepper.metrics()}
        if not all(map(math.isfinite, metrics.values())):
            raise diverged(self.steps)
        return metrics

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint and the policy into a new folder, or one that this trainer wrote."""
        if not is_finite(self.policy):
            raise diverged(self.steps)
        folder = Folder(Path(path))
        with folder.locked():
            ours = folder.is_run() and folder.read_settings().get("id") == self._id
            if not ours or max(folder.checkpoints.steps(), default=0) > self.steps:
                require_vacant(folder.path)
            keeper = Keeper(folder, self._plan, self._spec, runner="trainer", id=self._id)
            keeper.saving(self._stepper.arrays(), self.steps, iteration=self._stepper.iteration)()

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, trust: bool = False, goal_env: Any = None, **changes: Any
    ) -> Self:
        """Go on from `save`, or from a run's last checkpoint. The next `act` starts an episode."""
        folder = Folder(Path(path))
        saved = newest_checkpoints([folder]) if folder.is_run() else []
        if not saved:
            raise StorageError(f"{path} holds no checkpoint. Give a folder that save() wrote.")
        arrays, manifest = saved[0]
        options = {name: x for name, x in manifest["options"].items() if name in OPTIONS}
        plan = Plan.from_json({**manifest, "env": None, "options": options}, changes, trust)
        self = cls.__new__(cls)
        self._prepare(plan, Spec.from_json(manifest["spec"]), goal_env)
        self._stepper.restore(arrays, manifest["iteration"])
        self._id, self._time = manifest.get("id", self._id), manifest["steps"] // self._lanes
        return self

    def _prepare(self, plan: Plan, spec: Spec, goal_env: Any) -> None:
        options = plan.options
        self._plan, self._spec, self._id = plan, spec, uuid.uuid4().hex
        self._rows, self._lanes = options.num_envs, options.num_envs or 1
        how = options.steps, options.debug_nans, partial(judge_of, goal_env)
        engine = Engine.of(plan.agent, plan.addons, spec, self._lanes, *how)
        self._stepper = Stepper(engine, options.seed, options.device, Interrupts())
        self._ended, self._acted, self._time = np.ones(self._lanes, bool), False, 0
        self._successor, self._policy = {}, None
