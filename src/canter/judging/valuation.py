"""What a log says of a policy, and when it says nothing."""

import math
from dataclasses import dataclass, field
from typing import Any

from canter.analysis.statistics import Estimate
from canter.judging.estimators import FEW, NAMES, Weighed

TITLES = {
    "is": "importance sampling",
    "pdis": "per decision",
    "wis": "weighted",
    "wpdis": "weighted per decision",
    "step_mean": "the same, for each step",
    "dm": "fitted Q evaluation",
    "dr": "doubly robust",
}
UNNORMALISED = "is", "pdis", "dr"
SLACK, ERRORS = 0.1, 4  # a mean that should be 1 is off if it misses by this, and standard errors


@dataclass(frozen=True)
class Valuation:
    """Each estimate has a `mean` and an `interval`, or else is None, and has one of `reasons`."""

    estimates: dict[str, Estimate | None]
    reasons: dict[str, str]
    effective_sample_size: float
    episodes: int
    coverage: float | None  # the share of the policy's episodes that keep to what the log has tried
    horizon: int
    gamma: float
    deterministic: bool
    fitted_probabilities: bool
    logged_return: float
    data: dict[str, Any]  # what was found in the log
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        discount = f"discounted by {self.gamma:g}" if self.gamma < 1 else "undiscounted"
        lines = [
            f"The return of {'greedy' if self.deterministic else 'sampled'} actions, {discount}, "
            f"over at most {self.horizon:,} steps. The log's own is {self.logged_return:.6g}."
        ]
        for name, found in self.estimates.items():
            told = "cannot tell"
            if found:
                told = f"{found.mean:.6g} (95% interval {found.low:.6g} to {found.high:.6g})"
            lines.append(f"  {name:<9}  {TITLES[name]:<23}  {told}")
        size = f"{self.effective_sample_size:,.1f} of {self.episodes:,} episodes"
        lines.append(f"The effective sample size is {size}.")
        return "\n".join([*lines, *self.warnings])

    @property
    def warnings(self) -> list[str]:
        return [*dict.fromkeys(self.reasons.values()), *self.notes]

    def to_json(self) -> dict[str, Any]:
        estimates = {
            name: {"value": found.mean, "interval": found.interval}
            if found
            else {"value": None, "interval": (None, None), "reason": self.reasons[name]}
            for name, found in self.estimates.items()
        }
        plain = {n: x for n, x in vars(self).items() if n not in ("reasons", "notes")}
        return plain | {"estimates": estimates, "warnings": self.warnings}

    def metrics(self) -> dict[str, float]:
        told = {f"ope_{name}": found.mean for name, found in self.estimates.items() if found}
        return told | {"ope_effective_sample_size": self.effective_sample_size}


def doubts_of(weighed: Weighed) -> tuple[dict[str, str], list[str]]:
    """Why these weights cannot support some of their estimates, and any note on the others."""
    size, count, log_mean = weighed.effective_size, weighed.episodes, weighed.log_mean_weight
    if size < min(FEW, count / 4) or not size:
        reason = (
            f"Importance sampling cannot tell: its weights have collapsed onto {size:.1f} of "
            f"{count:,} episodes. It needs more episodes, shorter ones, or a log of a policy that "
            "is nearer to this one."
        )
        return dict.fromkeys(NAMES, reason), []
    error = ERRORS * math.sqrt(max(count / size - 1, 0) / max(count - 1, 1))  # relative to the mean
    if count >= FEW and log_mean + math.log1p(error) < math.log1p(-SLACK):
        reason = (
            "Importance sampling cannot tell: its weights should average 1, but average "
            f"{math.exp(log_mean):.2g}. The log lacks episodes that the policy would play."
        )
        return dict.fromkeys(NAMES, reason), []
    high = error < 1 and log_mean + math.log1p(-error) > math.log1p(SLACK)
    overflows = not all(math.isfinite(found.mean) for found in weighed.estimates.values())
    if not (high or overflows):
        return {}, [f"{size:.1f} effective episodes are too few to rely on."] * (size < FEW)
    note = (
        f"The weights should average 1, but average 10^{log_mean / math.log(10):.2f}. The logging "
        "probabilities are probably too low, so only the weighted estimates may be of use."
    )
    is_sure = count >= FEW or log_mean > math.log(1e6)
    return (dict.fromkeys(UNNORMALISED, note), []) if is_sure else ({}, [note])
