"""The settings of a run that are not its method's."""

import os
from dataclasses import field
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

from canter.analysis.measures import label_of
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Natural, Positive, Weight
from canter.envs.options import EnvOptions
from canter.logs.log import USUAL_MEMORY
from canter.runners.cluster.options import ClusterOptions


class Options(ClusterOptions, EnvOptions):
    """They include those that make its environments, and those that place it on Ray."""

    steps: Count = 100_000
    seed: Annotated[Natural, FIXED] = 0
    seeds: Annotated[Count | None, FIXED] = None
    device: str = "auto"
    devices: Count = 1  # from `device` on, that the fused runner spreads over
    log_every: Count | None = None  # by default, a hundredth of the run
    checkpoint_every: Count | None = None  # by default, a tenth of the run
    keep_checkpoints: Count = 3
    eval_every: Natural | None = None  # by default never, or ten times on a game with levels
    eval_episodes: Count | None = None  # by default 20, or 200 on a game with levels
    eval_envs: Count | None = None  # further simulators that evaluation may create
    measures: tuple[str, ...] = ()  # of each evaluated episode, from info, such as sum:cost
    monitor: str = "return"  # or a measure: what is best, and what stopping and tuning look at
    minimize: bool = False
    stop_at: float | None = None
    patience: Count | None = None  # evaluations in a row with no gain of more than `min_gain`
    min_gain: Weight = 0.0
    video_every: Count | None = None
    tensorboard: bool = False
    wandb: bool | str = False  # or a project's name
    debug_nans: bool = False
    init_from: Annotated[str | None, FIXED] = None
    init_parts: Annotated[tuple[str, ...], FIXED] = ()

    data: tuple[Any, ...] = ()  # logs to learn from, or to start a replay with
    columns: dict[str, Any] = field(default_factory=dict)  # their names for a log table's columns
    data_memory: Positive = USUAL_MEMORY  # gigabytes
    online: bool | None = None  # by default, given an environment and a method that plays
    validation: Annotated[float, Range(0, 0.9), FIXED] = 0.1  # the share of episodes held out
    ope_every: Count | None = None

    def __init__(self, **given: Any) -> None:
        data = () if given.get("data") is None else given["data"]
        data = [*map(_to_keep, data if isinstance(data, list | tuple) else [data])]
        EnvOptions.__init__(self, **given | {"data": data})

    @property
    def monitored(self) -> str:
        """The metric that `monitor` names."""
        return f"eval_{label_of(self.monitor)}"

    @property
    def sign(self) -> int:
        return -1 if self.minimize else 1

    @property
    def all_measures(self) -> tuple[str, ...]:
        return self.measures if self.monitor == "return" else (*self.measures, self.monitor)

    @property
    def may_stop(self) -> bool:
        return self.stop_at is not None or self.patience is not None


# These do not change what a run learns from each step.
INCIDENTAL = {"seed", "seeds", "device", "log_every", "checkpoint_every", "keep_checkpoints"}
INCIDENTAL |= {"eval_every", "eval_episodes", "eval_envs", "measures", "video_every", "log_norms"}
INCIDENTAL |= {"tensorboard", "wandb", "debug_nans", "ope_every", "devices", "address", "pin_cores"}
INCIDENTAL |= {"eval_workers", "start_timeout", *(n for n in Options.hints() if n.endswith("pus"))}


def _to_keep(log: Any) -> Any:
    """A path that holds from any folder, or a Minari id. Arrays must not be stored as settings."""
    if not isinstance(log, str | os.PathLike):
        return MappingProxyType(log) if isinstance(log, dict) else log
    path = Path(log).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(log)
