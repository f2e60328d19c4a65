"""One number for each episode, from the numbers in each step's `info`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from canter.core.errors import SettingError, unknown

REWARD, SUCCESS = "reward", "success"  # keys that need not be in `info`
TAKEN = ("return", "episodes", "normalized")  # what evaluation logs anyway


class Totals(NamedTuple):
    """Of the values that one key has had in an episode so far."""

    steps: Any
    total: Any
    mean: Any
    squares: Any  # of the distances from the mean
    low: Any
    high: Any
    last: Any


def _sharpe(totals: Totals) -> Any:
    deviation = np.sqrt(totals.squares / np.maximum(totals.steps - 1, 1))
    return np.divide(totals.mean, deviation, out=np.zeros_like(deviation), where=deviation > 0)


SUMMARIES: dict[str, Callable[[Totals], Any]] = {
    "last": lambda totals: totals.last,
    "sum": lambda totals: totals.total,
    "mean": lambda totals: totals.mean,
    "min": lambda totals: totals.low,
    "max": lambda totals: totals.high,
    "sharpe": _sharpe,
}


class Measure(NamedTuple):
    label: str
    summary: str
    key: str

    @classmethod
    def of(cls, text: str) -> Self:
        """`distance` is that key's last value, and `sum:cost` a summary of all of them."""
        summary, colon, key = (part.strip() for part in text.rpartition(":"))
        if colon and (summary := summary.lower()) not in SUMMARIES:
            raise unknown("summary", summary, SUMMARIES)
        if not key or (not colon and key in TAKEN):
            raise SettingError(
                f"{text!r} cannot name a measure. Write it as in last:{key or 'KEY'}."
            )
        return cls(f"{summary}_{key}" if colon else key, summary or "last", key)


def label_of(monitor: str) -> str:
    """What follows `eval_` in the metrics, for the return or a measure."""
    return monitor if monitor == "return" else Measure.of(monitor).label


class Measures:
    """Totals are [..., measure, total]. A step whose info lacks a key gives NaN, and is skipped."""

    def __init__(self, texts: Sequence[str]) -> None:
        asked = list(dict.fromkeys(map(Measure.of, texts)))
        self.needs_success = any(measure.label == SUCCESS for measure in asked)
        self._measures = [measure for measure in asked if measure.label != SUCCESS]
        self.keys = tuple(measure.key for measure in self._measures)
        self.notes = tuple((key, 1) for key in self.keys)

    def empty(self, lanes: int) -> np.ndarray:
        return np.zeros((lanes, len(self.keys), len(Totals._fields)))

    def add(self, totals: Any, noted: Any, reward: Any, xp: Any = np) -> Any:
        """One more step, with the value of each key [lane, measure]."""
        x = xp.where(np.array([key == REWARD for key in self.keys], bool), reward[:, None], noted)
        old = Totals(*xp.moveaxis(totals, -1, 0))
        mean = old.mean + (x - old.mean) / (old.steps + 1)
        low, high = (xp.where(old.steps > 0, end, x) for end in (old.low, old.high))
        squares, ends = (
            old.squares + (x - old.mean) * (x - mean),
            (xp.fmin(low, x), xp.fmax(high, x)),
        )
        new = Totals(old.steps + 1, old.total + x, mean, squares, *ends, x)
        return xp.where(xp.isnan(x)[..., None], totals, xp.stack(new, axis=-1))

    def finish(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Each measure of each episode."""
        found = {}
        for place, measure in enumerate(self._measures):
            one = Totals(*np.asarray(totals[:, place], float).T)
            if lacking := int(np.sum((one.steps == 0) | ~np.isfinite(one.total))):
                raise missing(measure.key, lacking, len(totals))
            found[measure.label] = SUMMARIES[measure.summary](one)
        return found


def missing(key: str, lacking: int, episodes: int) -> SettingError:
    return SettingError(
        f"In {lacking} of {episodes} episodes, info held no finite number under {key!r}. "
        "Check the name, and have the environment give it at least once in each episode."
    )
