"""The result of an evaluation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from canter.analysis.statistics import mean_of, share_of
from canter.envs.protocols import Protocol


@dataclass(frozen=True)
class Score:
    """On a game with levels, this describes unseen ones, and `train` those of training."""

    returns: np.ndarray
    lengths: np.ndarray
    deterministic: bool  # whether actions were greedy
    successes: np.ndarray | None = None  # if the environment reports them
    protocol: Protocol = field(default_factory=Protocol)
    train: Score | None = None
    measures: dict[str, np.ndarray] = field(default_factory=dict)  # of each episode, by label

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean."""
        return mean_of(self.returns).interval

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    @property
    def success_interval(self) -> tuple[float, float] | None:
        return None if self.successes is None else share_of(self.successes).interval

    @property
    def normalized(self) -> float | None:
        """The mean on the benchmark's own scale of 0 to 1, if it has one."""
        ends = self.protocol.score_range
        return None if ends is None else (self.mean - ends[0]) / (ends[1] - ends[0])

    def to_json(self) -> dict[str, Any]:
        names = "mean interval episodes success_rate success_interval normalized"
        data = {name: getattr(self, name) for name in names.split()} | {
            "measures": {n: _estimate(x) for n, x in self.measures.items()} or None,
            "actions": self._actions,
            "protocol": self.protocol.facts or None,
            "train": self.train and self.train.to_json(),
        }
        return {name: value for name, value in data.items() if value is not None}

    def metrics(self, prefix: str = "eval") -> dict[str, float]:
        """As a run logs it."""
        values = {"return": self.mean, "success": self.success_rate, "normalized": self.normalized}
        values |= {name: float(each.mean()) for name, each in self.measures.items()}
        row = {f"{prefix}_{name}": value for name, value in values.items() if value is not None}
        of_training = self.train.metrics("eval_train") if self.train else {}
        return row | of_training | {"eval_episodes": self.episodes}

    def __str__(self) -> str:
        how = f"over {self.episodes} episodes, with {self._actions} actions"
        if self.train is None:
            return f"{self._figures} {how}"
        return f"{self._figures} on unseen levels, {how}; {self.train._figures} on training levels"

    @property
    def brief(self) -> str:
        """The success rate, or else the mean, on each kind of level."""
        if self.train:
            return (
                f"{replace(self, train=None).brief} unseen, {self.train.brief} on training levels"
            )
        if self.successes is None or self.protocol.score_range:
            return "return {:.3g} ({:.3g} to {:.3g})".format(*mean_of(self.returns))
        return "success {:.0%} ({:.0%} to {:.0%})".format(*share_of(self.successes))

    @property
    def _figures(self) -> str:
        text = "{:.6g} (95% interval {:.6g} to {:.6g})".format(*mean_of(self.returns))
        if self.normalized is not None:
            text += f", normalised {self.normalized:.3f}"
        if self.successes is not None:
            text += ", success {:.1%} ({:.1%} to {:.1%})".format(*share_of(self.successes))
        for name, each in self.measures.items():
            text += ", {} {:.4g} ({:.4g} to {:.4g})".format(name, *mean_of(each))
        return text

    @property
    def _actions(self) -> str:
        return "greedy" if self.deterministic else "sampled"


def _estimate(values: np.ndarray) -> dict[str, Any]:
    found = mean_of(values)
    return {"mean": found.mean, "interval": found.interval}
