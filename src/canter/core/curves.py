"""Values that change as training goes on: learning rates, clip ranges, epsilon.

A point in training is a fraction of the run if it is at most 1, and otherwise a count of steps.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.errors import SettingError


class Clock(NamedTuple):
    """Where training stands, in environment steps, as floats."""

    step: Array | float
    total: Array | float

    def steps_at(self, point: float) -> Array | float:
        return point * self.total if point <= 1 else point

    def read(self, setting: float | Curve) -> Array:
        """The value that a constant or a curve has now."""
        return setting(self) if isinstance(setting, Curve) else jnp.asarray(setting)


class Curve(ABC):
    """A schedule for one setting. Its values are pytree leaves and its points are static."""

    @abstractmethod
    def __call__(self, clock: Clock) -> Array: ...

    @property
    @abstractmethod
    def points(self) -> tuple[float, ...]: ...

    @property
    @abstractmethod
    def extremes(self) -> tuple[float, ...]:
        """Values between which the curve stays."""


@dataclass(frozen=True)
class Linear(Curve):
    """A straight line from `start` to `end`, which it reaches at `until` and then keeps."""

    start: float
    end: float = 0.0
    until: float = 1.0

    def __post_init__(self) -> None:
        if not self.until > 0:
            raise SettingError(f"linear(...) needs until above 0, not {self.until}.")

    def __call__(self, clock: Clock) -> Array:
        done = jnp.minimum(clock.step / clock.steps_at(self.until), 1.0)
        return (1 - done) * self.start + done * self.end

    def __str__(self) -> str:
        return f"linear({self.start}, {self.end}, until={self.until})"

    @property
    def points(self) -> tuple[float, ...]:
        return (self.until,)

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.start, self.end


@dataclass(frozen=True)
class Staircase(Curve):
    """`start`, multiplied by `factor` each time that `every` has passed."""

    start: float
    factor: float
    every: float

    def __post_init__(self) -> None:
        if not self.every > 0:
            raise SettingError(f"staircase(...) needs every above 0, not {self.every}.")

    def __call__(self, clock: Clock) -> Array:
        return self.start * self.factor ** jnp.floor(clock.step / clock.steps_at(self.every))

    def __str__(self) -> str:
        return f"staircase({self.start}, {self.factor}, every={self.every})"

    @property
    def points(self) -> tuple[float, ...]:
        return (self.every,)

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.start, self.start * self.factor


@dataclass(frozen=True)
class Piecewise(Curve):
    """Straight lines through `values` at the points `at`, and level beyond the ends."""

    at: tuple[float, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        at = tuple(self.at)
        object.__setattr__(self, "at", at)
        object.__setattr__(self, "values", tuple(self.values))
        mixed = any(0 < point <= 1 for point in at) and any(point > 1 for point in at)
        if not at or len(at) != len(self.values) or at != tuple(sorted(at)) or mixed:
            raise SettingError(
                f"piecewise(...) needs one rising point for each value, all fractions or all "
                f"steps, as in piecewise([0, 0.5, 1], [1.0, 0.1, 0.0]). Found the points {at}."
            )

    def __call__(self, clock: Clock) -> Array:
        steps = jnp.array([clock.steps_at(point) for point in self.at], float)
        return jnp.interp(clock.step, steps, jnp.array(self.values, float))

    def __str__(self) -> str:
        return f"piecewise({list(self.at)}, [{', '.join(map(str, self.values))}])"

    @property
    def points(self) -> tuple[float, ...]:
        return self.at

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.values


jax.tree_util.register_dataclass(Linear, ["start", "end"], ["until"])
jax.tree_util.register_dataclass(Staircase, ["start", "factor"], ["every"])
jax.tree_util.register_dataclass(Piecewise, ["values"], ["at"])

CURVES: dict[str, type[Curve]] = {"linear": Linear, "staircase": Staircase, "piecewise": Piecewise}
