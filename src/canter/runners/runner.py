"""What the training loop needs of a runner, and the parts that runners have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from canter.core.device import choose_device, free_bytes, gpu_helps
from canter.core.errors import SettingError
from canter.core.policy import Policy, policy_shapes
from canter.core.trees import mismatch
from canter.core.types import Trajectory
from canter.replay.ring import rows_in_use
from canter.runners.engine import Engine, State

CHUNK_SECONDS = 0.2  # how long Ctrl-C and the display may have to wait
WINDOW = 100  # the episodes that recent statistics cover
Arrays = Mapping[str, Any]


class Runner(ABC):
    """Trains one or more seeds in step. `member` is the place of a seed among them."""

    name: str
    engine: Engine
    device: Any
    state: State  # of a runner with one seed, once it has started
    iteration = 0
    intact = True  # whether the state is still fit to save
    _chunk = 1

    @property
    def stride(self) -> int:
        """The steps of an iteration."""
        return self.engine.steps_per_iteration

    @property
    def steps(self) -> int:
        return self.iteration * self.stride

    @property
    def platform(self) -> str:
        """The kind of device that learns."""
        return self.device.platform

    def __str__(self) -> str:
        return f"{self.name} runner"

    def launch(self) -> None:  # noqa: B027
        """Before `start` or `restore`: whatever may take long, and may be interrupted."""

    def close(self) -> None:  # noqa: B027
        """Stop what `launch` started."""

    def absorb(self, rollout: Trajectory) -> None:
        """Take steps from a log into the replay and the add-ons' statistics."""
        with jax.default_device(self.device):
            self.state = self._absorbing(self.state, rollout)

    @cached_property
    def _absorbing(self) -> Callable[[State, Trajectory], State]:
        engine = self.engine
        return jax.jit(lambda state, rollout: engine.absorb(state, rollout), donate_argnums=0)

    def chunks_until(self, steps: int) -> Iterator[float]:
        """Train until there are this many steps, pausing often to give the seconds just spent."""
        while (left := -(-steps // self.stride) - self.iteration) > 0:
            count, began = min(self._chunk, left), time.perf_counter()
            self.advance(count)
            spent = time.perf_counter() - began
            self._chunk = max(int(count * CHUNK_SECONDS / spent), 1)
            yield spent

    def times(self) -> dict[str, float]:
        """The seconds that it has spent on each part of training, where it can tell them apart."""
        return {}

    @abstractmethod
    def start(self, weights: Arrays) -> None:
        """Begin a new run, from any named weights of a policy."""

    @abstractmethod
    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        """Go on from each seed's `arrays`. Raises SettingError if they do not fit."""

    @abstractmethod
    def advance(self, iterations: int) -> None: ...

    @abstractmethod
    def metrics(self) -> list[dict[str, float]]:
        """Each seed's recent episodes, and the means of its metrics since the last call."""

    def recent_return(self) -> float | None:
        """The mean return of recent episodes, if any have finished."""
        return None

    def standing(self) -> str:
        """How training is going, in a few words."""
        mean = self.recent_return()
        return "no episode yet" if mean is None else f"return {mean:.5g}"

    @abstractmethod
    def arrays(self, member: int) -> dict[str, Any]:
        """A seed's whole state. The arrays are valid until the next `advance`."""

    @abstractmethod
    def policy(self, member: int) -> Policy: ...


def trimmed(arrays: Arrays) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """A state without the blank end of its replay, and the whole length of each array so cut."""
    prefix, whole = "state.replay.", {name: np.asarray(x) for name, x in arrays.items()}
    used = rows_in_use(
        {n.removeprefix(prefix): x for n, x in whole.items() if n.startswith(prefix)}
    )
    cut = {prefix + name: whole[prefix + name][:rows] for name, rows in used.items()}
    return whole | cut, {name: len(whole[name]) for name in cut}


def episode_metrics(recent: np.ndarray, count: int) -> dict[str, float]:
    """Statistics of rows of (return, length). There are none, not NaNs, until one has finished."""
    returns, lengths = recent.reshape(-1, 2).T.tolist()  # so few are quicker in plain Python
    if not returns:
        return {"episodes": 0}
    return {
        "episodes": int(count),
        "return_mean": sum(returns) / len(returns),
        "return_min": min(returns),
        "return_max": max(returns),
        "length_mean": sum(lengths) / len(lengths),
    }


def device_for(engine: Engine, name: str, fused_lanes: int = 0) -> Any:
    def helps() -> bool:
        shapes = policy_shapes(engine.agent, engine.addons, engine.spec)
        return gpu_helps(sum(leaf.size for leaf in jax.tree.leaves(shapes)), fused_lanes)

    return choose_device(name, helps)


def size_in_bytes(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def require_room(engine: Engine, state: Any, device: Any, rollouts: int = 1) -> None:
    """Refuse, before anything is allocated, a run that cannot fit in memory."""
    free, replay = free_bytes(device), size_in_bytes(state.replay)
    frames = 2 * size_in_bytes(engine.spec.obs.zeros()) * engine.steps_per_iteration * rollouts
    needed = size_in_bytes(state) + frames
    if needed <= free:
        return
    capacity, room = engine.schedule.buffer_size, 0.9 * free - (needed - replay)
    if capacity and room > 0:
        raise SettingError(
            f"A replay of {capacity:,} steps needs {replay / 1e9:,.1f} GB, but "
            f"{free / 1e9:,.1f} GB of memory is free. "
            f"Set buffer_size to {int(capacity * room / replay):,} or less."
        )
    raise SettingError(
        f"This run needs at least {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is "
        "free. Use smaller networks, fewer environments or a shorter rollout."
    )


def require_fit(expected: Arrays, found: Arrays) -> None:
    if problem := mismatch(expected, found):
        raise SettingError(f"The checkpoint does not fit these settings: {problem}.")
