"""Estimates with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z = 1.959964


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


def mean_of(values: ArrayLike) -> Estimate:
    """With Student's interval. One value says nothing of its spread, so its interval is endless."""
    from scipy.special import stdtrit

    values = np.asarray(values, float)
    mean, reach = float(values.mean()), math.inf
    if len(values) > 1:
        reach = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1)) / len(values) ** 0.5
    return Estimate(mean, mean - reach, mean + reach)


def share_of(flags: ArrayLike) -> Estimate:
    """With Wilson's interval, which stays honest when nearly all, or nearly none, are true."""
    share, weight = float(np.asarray(flags, bool).mean()), Z**2 / np.size(flags)
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(min(middle - reach, share), 0), min(max(middle + reach, share), 1))
