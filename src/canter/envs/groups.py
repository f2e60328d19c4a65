"""A batch of simulators in parts, so that one part can step while the policy acts for another."""

import select
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from canter.core.env import HostEnv, HostStep
from canter.core.errors import EnvError, SettingError, SimulatorError
from canter.core.observations import Observation
from canter.core.seeds import derive_seed
from canter.core.trees import joined, rows_of
from canter.envs.pool import Pool


class Groups(HostEnv):
    def __init__(self, parts: Sequence[HostEnv]) -> None:
        self.parts, head = parts, parts[0]
        self.observation_space, self.action_space = head.observation_space, head.action_space
        self.num_envs, self.stack, self._size = (
            head.num_envs * len(parts),
            head.stack,
            head.num_envs,
        )

    @property
    def groups(self) -> int:
        return len(self.parts)

    @property
    def restarts(self) -> int:
        return sum(part.restarts for part in self.parts)

    @restarts.setter
    def restarts(self, count: int) -> None:
        self.parts[0].restarts += count - self.restarts

    def reset(self, seed: int) -> Observation:
        starts = []
        for group, part in enumerate(self.parts):
            with self._naming(group):
                starts.append(part.reset(derive_seed(seed, "group", group)))
        return joined(starts)

    def send(self, actions: Any, group: int = 0) -> None:
        self.parts[group].noting = self.noting
        with self._naming(group):
            self.parts[group].send(actions)

    def receive(self, group: int = 0) -> HostStep:
        with self._naming(group):
            return self.parts[group].receive()

    def step(self, actions: Any) -> HostStep:
        for group in range(self.groups):
            self.send(part_of(actions, group, self._size), group)
        return joined_steps([self.receive(group) for group in range(self.groups)])

    def call(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not 0 <= index < self.num_envs:
            raise SettingError(f"There is no environment {index}. Choose 0 to {self.num_envs - 1}.")
        group, lane = divmod(index, self._size)
        with self._naming(group):
            return self.parts[group].call(lane, name, *args, **kwargs)

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.parts[0].judge(achieved, desired)

    def close(self) -> None:
        with ExitStack() as stack:
            for part in self.parts:
                stack.callback(part.close)

    @contextmanager
    def _naming(self, group: int) -> Iterator[None]:
        try:
            yield
        except (EnvError, SimulatorError) as error:
            error.args = (f"In group {group} of {self.groups}: {error}",)
            raise


class Loose(Groups):
    """Each group is one worker, and none waits for another."""

    parts: Sequence[Pool]

    def ready(self, stepping: Collection[int], seconds: float, *others: int) -> list[int]:
        """Those of the groups that can be received, once any or one of the `others` files can."""
        workers = {group: self.parts[group].processes[0] for group in stepping}
        poll = select.poll()
        for file in [*(worker.fileno() for worker in workers.values()), *others]:
            poll.register(file, select.POLLIN)
        readable = dict(poll.poll(1000 * seconds))
        return [
            g for g, worker in workers.items() if worker.fileno() in readable or worker.has_failed
        ]


def part_of(batch: Any, group: int, size: int) -> Any:
    return rows_of(batch, slice(group * size, (group + 1) * size))


def joined_steps(steps: Sequence[HostStep]) -> HostStep:
    """The steps of several groups as one. A field that only some have is filled in for the rest."""
    for name, usual in (("valid", True), ("success", False), ("life_lost", False)):
        if any(getattr(step, name) is not None for step in steps):
            blank: Any = {name: np.full(len(steps[0].reward), usual)}
            steps = [s._replace(**blank) if getattr(s, name) is None else s for s in steps]
    return joined(steps)
