"""Estimates with 95% intervals."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z = 1.959964
RESAMPLES = 2000


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high


def mean_of(values: ArrayLike) -> Estimate:
    """With Student's interval. One value says nothing of its spread, so its interval is endless."""
    values = np.asarray(values, float)
    mean, reach = float(values.mean()), math.inf
    if len(values) > 1:
        reach = student_reach(len(values) - 1) * float(values.std(ddof=1)) / len(values) ** 0.5
    return Estimate(mean, mean - reach, mean + reach)


def student_reach(freedom: float) -> float:
    """The standard errors from the middle of an interval to its ends."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def share_of(flags: ArrayLike) -> Estimate:
    """With Wilson's interval, which stays honest when nearly all, or nearly none, are true."""
    share, weight = float(np.asarray(flags, bool).mean()), Z**2 / np.size(flags)
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(min(middle - reach, share), 0), min(max(middle + reach, share), 1))


def interquartile_mean(tasks: Sequence[ArrayLike]) -> Estimate:
    """Of every run on every task, with a stratified bootstrap interval (Agarwal et al. 2021)."""

    def statistic(samples: Sequence[np.ndarray]) -> np.ndarray:
        ordered = np.sort(np.concatenate(samples, axis=1), axis=1)
        cut = ordered.shape[1] // 4
        return ordered[:, cut : ordered.shape[1] - cut].mean(1)

    return _bootstrap(statistic, tasks)


def probability_of_beating(these: Sequence[ArrayLike], those: Sequence[ArrayLike]) -> Estimate:
    """That a run of one method scores above a run of another, on a task taken at random.

    A tie counts half (Agarwal et al. 2021).
    """

    def statistic(samples: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(samples[: len(these)], samples[len(these) :], strict=True)
        return np.mean([_share_above(ours, theirs) for ours, theirs in pairs], axis=0)

    return _bootstrap(statistic, [*these, *those])


def _share_above(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row. Rows are moved apart, so that one sorted search serves them all."""
    both = np.concatenate([ours, theirs], axis=1)
    ranks = np.unique(both, return_inverse=True)[1].reshape(both.shape)
    rows, count = np.arange(len(both))[:, None], theirs.shape[1]
    mine, others = np.split(ranks + rows * both.size, [ours.shape[1]], axis=1)
    ordered = np.sort(others, axis=1).ravel()
    below = ordered.searchsorted(mine, "left") + ordered.searchsorted(mine, "right")
    return (below / 2 - rows * count).mean(1) / count


def _bootstrap(
    statistic: Callable[[Sequence[np.ndarray]], np.ndarray], strata: Sequence[ArrayLike]
) -> Estimate:
    """`statistic` takes each stratum as [resample, run]. One run has no spread to resample."""
    arrays, random = [np.asarray(values, float) for values in strata], np.random.default_rng(0)
    found = float(statistic([values[None] for values in arrays])[0])
    if min(map(len, arrays)) < 2:
        return Estimate(found, -math.inf, math.inf)
    resampled = statistic([random.choice(values, (RESAMPLES, len(values))) for values in arrays])
    return Estimate(found, *np.quantile(resampled, [0.025, 0.975]).tolist())


class Sums:
    """Weighted means of a stream of rows, with studentised bootstrap intervals.

    Those suit skewed values better than percentiles do. Beyond `GROUPS` rows, what is resampled
    is the sums of equal random groups of them, so memory stays bounded.
    """

    GROUPS = 1024

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._rows = names, 0
        self._sums, self._random = np.zeros((1 + len(names), self.GROUPS)), np.random.default_rng(0)

    def add(self, weight: np.ndarray, *columns: np.ndarray) -> None:
        group = self._random.permutation(self._rows + np.arange(len(weight))) % self.GROUPS
        self._sums += [np.bincount(group, weight * x, self.GROUPS) for x in (1, *columns)]
        self._rows += len(weight)

    @np.errstate(divide="ignore", over="ignore", invalid="ignore")
    def estimates(self) -> dict[str, Estimate]:
        size = min(self._rows, self.GROUPS)
        weight, sums = self._sums[0, :size], self._sums[1:, :size]
        means = sums.sum(1) / weight.sum()
        residuals = (sums - means[:, None] * weight).T
        spread = np.sqrt((residuals**2).sum(0))
        drawn = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
        shift = drawn @ (residuals := np.nan_to_num(residuals / spread))
        t = shift / np.sqrt(np.maximum(drawn @ residuals**2 - shift**2 / size, 0))
        t = np.sort(np.where(np.abs(shift) > 1e-9, t, 0), axis=0)
        reach = t[[-RESAMPLES // 40, RESAMPLES // 40 - 1]] * spread / weight.sum()
        ends = means - np.where(spread <= 1e-12 * np.abs(sums).sum(1), 0, reach)
        ends = ends if size > 1 else np.array([[-math.inf], [math.inf]]) + 0 * means
        rows = zip(self._names, means.tolist(), *ends.tolist(), strict=True)
        return {name: Estimate(*row) for name, *row in rows}
