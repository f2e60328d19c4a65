"""The data that passes between methods and runners."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from canter.core.actions import Action
from canter.core.observations import Observation

Metrics = dict[str, Array]
Judge = Callable[[Array, Array], tuple[Array, Array]]
"""From rows of achieved and desired goals, to the rewards and terminations that they stand for."""

# Keys that methods and the engine exchange. No field or metric of a user's starts with $.
LANE = "$lane"  # in the observation given to `act`: which environment each row is
RANK = "$rank"  # beside it: its actor's place among all, or with no actors its own, from 0 to 1
WEIGHT = "$weight"  # in a prioritised batch's extras: the importance weight of each window
PRIORITY = "$priority"  # among an update's metrics: each window's new priority, [lane]
INFO = "$info."  # in extras, before each key of info that an add-on needs: [time, lane, size]
DUE = "$due"  # among them: whether they are to be logged, if not every update's are


class Trajectory(NamedTuple):
    """Experience. Every leaf is [time, lane, ...].

    `first` is what separates episodes. A step may follow with `first` set although the one before
    neither terminated nor was truncated: a simulator was replaced, or a run was resumed.
    """

    obs: Observation
    action: Action
    reward: Any
    next_obs: Observation  # the true successor, never the result of a reset
    terminated: Any
    truncated: Any
    first: Any
    memory: Any  # before the step; zeros where `first`
    extras: dict[str, Any]  # whatever the method's `act` asked to keep


@dataclass(frozen=True)
class Schedule:
    """When a method learns, and from what.

    With no `buffer_size`, `update` is given each rollout once. With one, rollouts go to a replay,
    and `update` is given `batch` windows of `window` steps, `updates_per_step` times a step.
    """

    rollout: int  # steps in each lane between rounds of learning
    buffer_size: int | None = None
    batch: int = 1
    window: int = 1
    updates_per_step: float = 1.0
    warmup: int = 0  # steps before the first update
    prioritized: bool = False  # whether windows are drawn by the PRIORITY that `update` gave them
    fresh: bool = False  # whether a round's first batch is the newest window of each lane
    lag: int = 0  # how old a rollout's policy may be, in rounds of all actors; 0 keeps them in step
    sends_gradients: bool = False  # whether actors do, in place of rollouts
