"""A batch of simulators in parts, so that one part can step while the policy acts for another."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from canter.core.env import HostEnv, HostStep
from canter.core.errors import EnvError, SettingError, SimulatorError
from canter.core.observations import Observation
from canter.core.seeds import derive_seed
from canter.core.trees import joined, rows_of


class Groups(HostEnv):
    def __init__(self, parts: Sequence[HostEnv]) -> None:
        self._parts, head = parts, parts[0]
        self.observation_space, self.action_space = head.observation_space, head.action_space
        self.num_envs, self.stack, self._size = (
            head.num_envs * len(parts),
            head.stack,
            head.num_envs,
        )

    @property
    def groups(self) -> int:
        return len(self._parts)

    @property
    def restarts(self) -> int:
        return sum(part.restarts for part in self._parts)

    @restarts.setter
    def restarts(self, count: int) -> None:
        self._parts[0].restarts += count - self.restarts

    def reset(self, seed: int) -> Observation:
        starts = []
        for group, part in enumerate(self._parts):
            with self._naming(group):
                starts.append(part.reset(derive_seed(seed, "group", group)))
        return joined(starts)

    def send(self, actions: Any, group: int = 0) -> None:
        self._parts[group].noting = self.noting
        with self._naming(group):
            self._parts[group].send(actions)

    def receive(self, group: int = 0) -> HostStep:
        with self._naming(group):
            return self._parts[group].receive()

    def step(self, actions: Any) -> HostStep:
        for group in range(self.groups):
            self.send(part_of(actions, group, self._size), group)
        return joined_steps([self.receive(group) for group in range(self.groups)])

    def call(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not 0 <= index < self.num_envs:
            raise SettingError(f"There is no environment {index}. Choose 0 to {self.num_envs - 1}.")
        group, lane = divmod(index, self._size)
        with self._naming(group):
            return self._parts[group].call(lane, name, *args, **kwargs)

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._parts[0].judge(achieved, desired)

    def close(self) -> None:
        with ExitStack() as stack:
            for part in self._parts:
                stack.callback(part.close)

    @contextmanager
    def _naming(self, group: int) -> Iterator[None]:
        try:
            yield
        except (EnvError, SimulatorError) as error:
            error.args = (f"In group {group} of {self.groups}: {error}",)
            raise


def part_of(batch: Any, group: int, size: int) -> Any:
    return rows_of(batch, slice(group * size, (group + 1) * size))


def joined_steps(steps: Sequence[HostStep]) -> HostStep:
    """The steps of several groups as one. A field that only some have is filled in for the rest."""
    for name, usual in (("valid", True), ("success", False), ("life_lost", False)):
        if any(getattr(step, name) is not None for step in steps):
            blank: Any = {name: np.full(len(steps[0].reward), usual)}
            steps = [s._replace(**blank) if getattr(s, name) is None else s for s in steps]
    return joined(steps)
