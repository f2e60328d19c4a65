"""Keeping one seed's folder up to date: its settings, metrics, checkpoints and best policy."""

import math
from collections.abc import Mapping
from typing import Any

from canter.config import Plan
from canter.core.code import remember
from canter.core.spec import Spec
from canter.io.checkpoints import Checkpoint
from canter.io.folder import Folder


class Keeper:
    """The best checkpoint has the highest evaluation, or with none the highest recent return."""

    def __init__(self, folder: Folder, plan: Plan, spec: Spec, **facts: Any) -> None:
        self.folder, self._keep = folder, plan.options.keep_checkpoints
        self._by = "eval_return" if plan.options.eval_every else "return_mean"
        self._settings = plan.to_json() | {"spec": spec.to_json(), **facts}
        self._best: dict[str, Any] = {}
        self.row: dict[str, float] = {}
        remember(self._settings)
        folder.write_settings(self._settings)

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Make the folder agree with the checkpoint that the run goes on from."""
        self._best = checkpoint.manifest["best"]
        self.folder.rewind_metrics(checkpoint.manifest["steps"])
        self.folder.write_policy(*checkpoint)

    def log(self, row: dict[str, float]) -> None:
        self.row = row
        self.folder.log(row)

    @property
    def at_best(self) -> bool:
        unscored = self._best.get("by") != self._by
        return unscored or self.row.get(self._by, -math.inf) >= self._best["score"]

    def save(self, arrays: Mapping[str, Any], steps: int, **place: float) -> None:
        if self.at_best:
            score = {"by": self._by, "score": self.row[self._by]} if self._by in self.row else {}
            self._best = {"steps": steps, **score}
        manifest = self._settings | {"steps": steps, "best": self._best, **place}
        self.folder.save(arrays, manifest, self._keep)
