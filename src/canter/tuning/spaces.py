"""What a search may try for each setting."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from canter.config import Plan
from canter.core.curves import Curve, Linear, Piecewise, Staircase
from canter.core.errors import SettingError, unknown
from canter.core.extras import require
from canter.core.parsing import coerce, literal, parse_call, split_items

RANGES = ("uniform", "log", "near_one", "int")
NOT_SEARCHED = ("seed", "seeds", "monitor", "minimize", "measures", "eval_every", "eval_episodes")


@dataclass(frozen=True)
class Dimension:
    kind: str
    values: tuple[Any, ...]  # a range's two ends, or the choices

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        if name in NOT_SEARCHED:
            raise SettingError(
                f"{name} must be the same in every trial. Leave it out of the space."
            )
        if isinstance(given, str) and given.strip().lower().startswith(("choice(", "[")):
            inner = given[min(at for at in map(given.find, "([") if at >= 0) + 1 :].strip()
            given = (
                [literal(item) for item in split_items(inner[:-1])] if inner[-1:] in ")]" else []
            )
        if isinstance(given, list) and given:
            return cls("choice", tuple(given))
        if not (isinstance(given, str) and "(" in given):
            raise SettingError(
                f"Cannot search {name} over {reprlib.repr(given)}. Give a list of choices, or a "
                "range such as log(1e-4, 1e-2), uniform(0, 1), near_one(0.9, 0.999) or int(1, 8)."
            )
        kind, args, _ = parse_call(given)
        if (kind := kind.lower()) not in RANGES:
            raise unknown("kind of range", kind, [*RANGES, "choice"])
        hint = tuple[int, int] if kind == "int" else tuple[float, float]
        low, high = coerce(f"The range of {name}", args, hint)
        if low >= high or (kind == "log" and low <= 0) or (kind == "near_one" and high >= 1):
            raise SettingError(
                f"The range of {name} must rise, from above 0 for log, and to below 1 for "
                f"near_one. It is {given}."
            )
        return cls(kind, (low, high))

    def distribution(self) -> Any:
        kinds = require("optuna", "tune").distributions
        if self.kind == "choice":
            return kinds.CategoricalDistribution(range(len(self.values)))
        low, high = (1 - x for x in self.values[::-1]) if self.kind == "near_one" else self.values
        if self.kind == "int":
            return kinds.IntDistribution(low, high)
        return kinds.FloatDistribution(low, high, log=self.kind != "uniform")

    def value(self, drawn: Any) -> Any:
        """What a draw stands for. Floats are cut to four digits, for people to read."""
        if self.kind in ("choice", "int"):
            return self.values[drawn] if self.kind == "choice" else drawn
        low, high = self.values
        if self.kind == "uniform":
            short = low + float(f"{drawn - low:.4g}")
        else:
            short = float(f"{drawn:.4g}") if self.kind == "log" else 1 - float(f"{drawn:.4g}")
        return min(max(float(f"{short:.12g}"), low), high)


def dimensions_of(space: Mapping[str, Any], plan: Plan) -> dict[str, Dimension]:
    """Each end and each choice is tried as a setting now, so that a bad one fails at once."""
    if not space:
        raise SettingError("There is nothing to search. Give a space, as in gamma=uniform(0.9,1).")
    dimensions = {name: Dimension.of(name, given) for name, given in sorted(space.items())}
    for name, dimension in dimensions.items():
        if dimension.kind not in ("choice", "int") and type(_now(plan, name)) is int:
            raise SettingError(f"{name} is a whole number. Search it with int(...) or choice(...).")
        for value in dimension.values:
            plan.changed(in_shape(plan, {name: value}))
    return dimensions


def in_shape(plan: Plan, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A number for a setting that follows a schedule scales that schedule, and is its peak."""
    return {name: _scaled(_now(plan, name), value) for name, value in settings.items()}


def _now(plan: Plan, name: str) -> Any:
    return getattr(plan.agent, name, getattr(plan.options, name, None))


def _scaled(curve: Any, peak: Any) -> Any:
    if not (isinstance(curve, Curve) and isinstance(peak, int | float) and max(curve.extremes)):
        return peak

    def scaled(value: float) -> float:
        return float(f"{value / max(curve.extremes) * peak:.12g}")

    if isinstance(curve, Linear):
        return str(replace(curve, start=scaled(curve.start), end=scaled(curve.end)))
    if isinstance(curve, Staircase):
        return str(replace(curve, start=scaled(curve.start)))
    assert isinstance(curve, Piecewise)
    return str(replace(curve, values=tuple(map(scaled, curve.values))))
