"""The two kinds of environment that runners drive."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space

from canter.core.errors import SettingError
from canter.core.infos import Notes
from canter.core.observations import Observation


class Step(NamedTuple):
    """What one step of a JAX environment gives."""

    obs: Any
    reward: Any
    terminated: Any = False
    truncated: Any = False
    info: Any = None  # a dict of arrays; `success` at an episode's end is scored


class Env(ABC):
    """One pure JAX environment. Runners batch it, and reset it when an episode ends."""

    observation_space: Space
    action_space: Space
    costly_reset = False  # if so, a reset is computed only when it is needed
    fps: float = 15  # steps a second, for people who watch

    @abstractmethod
    def reset(self, key: Any) -> tuple[Any, Any]:
        """The first state (any pytree of arrays) and observation."""

    @abstractmethod
    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Step]:
        """The next state, and what the agent gets to know of it."""

    def render(self, state: Any) -> np.ndarray | None:
        """A picture of one state for people, as RGB bytes, if there is one. It is not traced."""
        return None

    def keys(self) -> dict[str, Any]:
        """The action of each key, or of several such as `right+up`, and of `none`, for people."""
        return {}


class HostStep(NamedTuple):
    """One step of a batch of simulators. Its arrays are checked, and will not change."""

    next_obs: Observation  # the true successor
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    obs: Observation  # what to act on next
    first: np.ndarray  # where `obs` starts an episode
    valid: np.ndarray | None = None  # where a real step was taken, if not everywhere
    success: np.ndarray | None = None  # of the episodes that ended, if simulators report it
    life_lost: np.ndarray | None = None  # where the learner is to see an end, but the game goes on
    noted: np.ndarray | None = None  # [lane, number]: what info held under `noting`, or else NaN


class HostEnv(ABC):
    """A batch of simulators that reset themselves, under one convention."""

    observation_space: Space  # of one simulator
    action_space: Space
    num_envs: int
    stack: int = 1  # frames that canter stacks into each observation
    restarts: int = 0  # simulators that failed and were replaced
    noting: Notes = ()  # what to report from info, which its reader sets

    @abstractmethod
    def reset(self, seed: int) -> Observation:
        """Start an episode in every simulator, each with its own seed derived from `seed`."""

    @abstractmethod
    def step(self, actions: Any) -> HostStep:
        """Step with a batch of env-ready actions."""

    @property
    def groups(self) -> int:
        """How many equal parts of the batch can step apart."""
        return 1

    def send(self, actions: Any, group: int = 0) -> None:
        """Begin a step of one group. Simulators outside this thread work until `receive`."""
        self._sent = actions

    def receive(self, group: int = 0) -> HostStep:
        return self.step(self._sent)

    def keys(self) -> dict[str, Any]:
        """As a JAX environment's."""
        return {}

    @abstractmethod
    def call(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of one simulator, or read one of its attributes."""

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations of rows of goals, from a goal environment's methods."""
        raise SettingError(
            "Goals cannot be scored in a ready-made batch of environments. Pass an id, or a "
            "function that makes one."
        )

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
