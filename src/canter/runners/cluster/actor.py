"""The role that plays."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from canter.core.env import Env
from canter.core.types import Trajectory
from canter.runners.cluster.process import Bulky, Role
from canter.runners.cluster.sources import FusedSource, HostSource
from canter.runners.cluster.task import Task, own_device, shapes_of


class Parcel(NamedTuple):
    """What an actor makes of one rollout."""

    actor: int
    stream: int  # which differs in each of its lives
    number: int  # in that stream
    content: Any


class Played(NamedTuple):
    """What the driver is told of it."""

    rollouts: int
    episodes: tuple[int, np.ndarray]
    restarts: int  # of its simulators


class Actor(Role):
    """It sends rollouts as they are. `wanted` is where the weights that it needs lie in a state."""

    def __init__(self, task: Task, index: int, seed: int) -> None:
        super().__init__()
        self.task, self.index, self.seed = task, index, seed
        self.engine, self.device = task.engine_of(index), own_device()
        env: Any = self.enter_context(task.opened(seed))
        kind: Any = FusedSource if isinstance(env, Env) else HostSource
        self.source: FusedSource | HostSource = kind(self.engine, env, seed, self.device)
        self._sent, self._iteration, self._restarts = 0, -1, 0

    def prepare(self) -> list[int]:
        self.shapes = shapes_of(self.engine)
        self.acting = self.engine.acting_places(self.shapes)[0]
        self.source.compile(self.shapes)
        self.wanted = sorted({*self.acting, *self.compile_digest()})
        return self.wanted

    def compile_digest(self) -> list[int]:
        """Make ready to `digest`, and say which leaves of a state that needs."""
        return []

    def digest(self, weights: dict[int, Any], rollout: Trajectory, iteration: int) -> Any:
        return rollout

    def collect(self, leaves: list[Any], iteration: int) -> Generator[None, None, Bulky]:
        """`iteration` is how many rollouts the run has had, from all actors."""
        weights = dict(zip(self.wanted, leaves, strict=True))
        rollout = yield from self.play(weights, iteration)
        content = self.digest(weights, rollout, iteration)
        self._sent += 1
        return Bulky(Parcel(self.index, self.seed, self._sent, content), self.report(1))

    def play(self, weights: Any, iteration: int) -> Generator[None, None, Trajectory]:
        self._iteration = max(self._iteration + 1, iteration)  # keys follow from it
        return self.source.collect([weights[place] for place in self.acting], self._iteration)

    def report(self, rollouts: int) -> Played:
        before, self._restarts = self._restarts, self.source.restarts
        return Played(rollouts, self.source.drain(), self._restarts - before)


class Streams:
    """A replay takes each row to follow the one before, so it must be told where one does not."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}

    def cut(self, parcel: Parcel, rollout: Trajectory) -> Trajectory:
        follows = self._last.get(parcel.actor) == (parcel.stream, parcel.number - 1)
        self._last[parcel.actor] = parcel.stream, parcel.number
        if follows:
            return rollout
        return rollout._replace(first=np.vstack([rollout.first[:1] | True, rollout.first[1:]]))
