"""Importance sampling and its doubly robust form, in log space and a few episodes at a time.

Each estimate is written as the mean of one number for each episode, and its interval resamples
those. For a self-normalised estimate, the number is the episode's first-order influence on it.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from canter.analysis.statistics import Estimate, Sums, Z, student_reach

NAMES = "is", "pdis", "wis", "wpdis", "step_mean", "dr"
NEVER = -1e4  # a log below this stands for 0, and would cost the running sums their digits
FEW = 20  # episodes: fewer effective ones are too few, and fewer real ones prove nothing


class Steps(NamedTuple):
    """Those of whole episodes, in order."""

    time: np.ndarray
    reward: np.ndarray
    log_ratio: np.ndarray  # of the policy's probability to the logging policy's
    share: np.ndarray  # how many logged episodes this step's episode stands for
    q: np.ndarray  # any guess at the value of the action, and of the state under the policy
    v: np.ndarray


class Weighed(NamedTuple):
    estimates: dict[str, Estimate]
    episodes: int
    effective_size: float
    log_mean_weight: float


class Batch:
    """Steps with their cumulative weights."""

    def __init__(self, steps: Steps, gamma: float) -> None:
        self.time, self.steps, self.discount = steps.time, steps, gamma ** steps.time.astype(float)
        self.starts = np.flatnonzero(steps.time == 0)
        self.ends = np.append(self.starts[1:], len(steps.time)) - 1
        self.length = self.ends - self.starts + 1
        never = steps.log_ratio < NEVER
        finite = self._running(np.where(never, 0, steps.log_ratio))
        self.log_weight = np.where(self._running(never) > 0, -np.inf, finite)
        self.share, self.gain = steps.share[self.starts], self.total(steps.reward)
        self.portion = steps.reward / np.repeat(self.length, self.length)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each episode's discounted sum."""
        return np.add.reduceat(self.discount * values, self.starts)

    def _running(self, values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values, dtype=float)
        return sums - np.repeat((sums - values)[self.starts], self.length)


class ByTime:
    """For each time, the log of a sum of weights, and the means of some values under them."""

    def __init__(self, horizon: int, values: int) -> None:
        self._shift, self._sums = np.full(horizon, -1e300), np.zeros((1 + values, horizon))

    def add(self, time: np.ndarray, log_weight: np.ndarray, *values: np.ndarray) -> None:
        reach = time.max() + 1
        shift = self._shift[:reach].copy()
        np.maximum.at(shift, time, log_weight)
        weight = np.exp(log_weight - shift[time])
        new = np.stack([np.bincount(time, weight * x) for x in (1, *values)])
        self._sums[:, :reach] = self._sums[:, :reach] * np.exp(self._shift[:reach] - shift) + new
        self._shift[:reach] = shift

    @property
    def log_total(self) -> np.ndarray:
        return np.log(self._sums[0]) + self._shift

    @property
    def means(self) -> np.ndarray:
        return self._sums[1:] / np.maximum(self._sums[0], 1e-300)


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def weigh(chunks: Callable[[], Iterator[Steps]], horizon: int, gamma: float) -> Weighed:
    """Every estimate. One that overflows, or has no weight to normalise by, is not finite."""
    going, ended, whole, squares = (
        ByTime(*x) for x in [(horizon, 2), (horizon, 0), (1, 1), (1, 0)]
    )
    reaching, count = np.zeros(horizon), 0
    for batch in (Batch(steps, gamma) for steps in chunks()):
        weight, once = batch.log_weight + np.log(batch.steps.share), np.zeros_like(batch.ends)
        going.add(batch.time, weight, batch.steps.reward, batch.portion)
        ended.add(batch.length - 1, weight[batch.ends])
        whole.add(once, weight[batch.ends], batch.gain)
        squares.add(once, 2 * weight[batch.ends])
        np.add.at(reaching, batch.time, batch.steps.share)
        count += len(batch.ends)

    # Episodes that are over stay in the normaliser of `wpdis`, with no reward (Thomas 2015).
    # The per-step mean leaves them out.
    over = np.append(-np.inf, np.logaddexp.accumulate(ended.log_total)[:-1])
    log_all, log_size = np.logaddexp(going.log_total, over), np.log(reaching[0])
    mean_reward, mean_portion = going.means
    mean_reward = mean_reward * _ratio(going.log_total, log_all)
    discounts = gamma ** np.arange(horizon, dtype=float)
    gain, per_decision = whole.means[0, 0], (discounts * mean_reward).sum()
    later = [  # what the steps from each time on weigh on an episode that is over, by sign
        np.append(np.logaddexp.accumulate(np.fmax(x, -np.inf)[::-1])[::-1], -np.inf)
        for x in (np.log(sign * discounts * mean_reward) - log_all + log_size for sign in (1, -1))
    ]

    sums = Sums(NAMES)
    for batch in (Batch(steps, gamma) for steps in chunks()):
        (time, reward, _, _, q, v), log_weight = batch.steps, batch.log_weight
        weight, last = np.exp(log_weight), log_weight[batch.ends]
        before = np.where(time == 0, 1, np.roll(weight, 1))
        among_all = _ratio(log_weight, log_all[time] - log_size)
        among_going = _ratio(log_weight, (going.log_total - np.log(reaching))[time])
        after_end = np.exp(last + later[0][batch.length]) - np.exp(last + later[1][batch.length])
        usual = mean_portion[time]
        sums.add(
            batch.share,
            np.exp(last) * batch.gain,
            batch.total(weight * reward),
            gain + np.exp(last - whole.log_total + log_size) * (batch.gain - gain),
            per_decision + batch.total(among_all * (reward - mean_reward[time])) - after_end,
            batch.total(usual + among_going * (batch.portion - usual)),
            batch.total(weight * (reward - q) + before * v),  # Jiang and Li 2016, eq. 10
        )
    size = float(np.exp(2 * whole.log_total - squares.log_total)[0])
    size = size if math.isfinite(size) else 0.0
    estimates = {name: _for_few(found, size) for name, found in sums.estimates().items()}
    return Weighed(estimates, count, size, float(whole.log_total[0] - log_size))


def _for_few(found: Estimate, size: float) -> Estimate:
    """Resampling cannot see how little a few effective episodes say of their own spread."""
    mean, low, high = found
    if size < 2 or (size < FEW and low == high):
        return Estimate(mean, -math.inf, math.inf)
    stretch = student_reach(size - 1) / Z
    return Estimate(mean, mean + stretch * (low - mean), mean + stretch * (high - mean))


def _ratio(log_part: np.ndarray, log_whole: np.ndarray) -> np.ndarray:
    """With nothing out of nothing as 0."""
    return np.where(np.isneginf(log_part), 0, np.exp(log_part - log_whole))
