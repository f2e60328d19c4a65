"""Keeping one seed's folder up to date: its settings, metrics, checkpoints and best policy."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from canter.config import Plan, flat_settings
from canter.core.code import CODE, remember
from canter.core.errors import SettingError
from canter.core.parsing import coerce
from canter.core.spec import Spec
from canter.io.checkpoints import Checkpoint
from canter.io.dashboards import Dashboards
from canter.io.folder import Folder


class Keeper:
    """The best checkpoint has the best evaluation, or with none the highest recent return.

    Offline, the fitted Q estimate takes the place of that return.
    """

    def __init__(self, folder: Folder, plan: Plan, spec: Spec, **facts: Any) -> None:
        self.folder, self._options = folder, plan.options
        evaluated = bool(plan.options.eval_every)
        otherwise = "ope_dm" if plan.is_offline else "return_mean"
        self._by = plan.options.monitored if evaluated else otherwise
        self._sign = plan.options.sign if evaluated else 1
        self._settings = plan.to_json() | {"spec": spec.to_json(), **facts}
        self._best: dict[str, Any] = {}
        self._boards = Dashboards(folder.path)
        self.rows: list[dict[str, float]] = []
        self._held: list[tuple[dict[str, float], bool]] = []  # back from the dashboards
        remember([self._settings, *[{CODE: plan.options.address}] * bool(plan.options.address)])
        folder.write_settings(self._settings)

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Make the folder agree with the checkpoint that the run goes on from."""
        self._best = checkpoint.manifest["best"]
        self.rows = self.folder.rewind(checkpoint.manifest["steps"])
        self.folder.write_policy(*checkpoint)

    def open_dashboards(self) -> Dashboards:
        """They get every row, from the run's first."""
        options, settings = self._options, flat_settings(self._settings)
        settings["parameters"] = self._settings["parameters"]
        self._boards = Dashboards(
            self.folder.path, settings, tensorboard=options.tensorboard, wandb=options.wandb
        )
        for row in self.rows:
            self._boards.log(row)
        return self._boards

    def log(self, row: dict[str, float], awaits_score: bool = False) -> None:
        self.rows.append(row)
        self.folder.log(row)
        self._held.append((row, awaits_score))
        self._show()

    def scored(self, row: dict[str, float], score: Mapping[str, float], policy: Any) -> None:
        """Add the score of an earlier row's policy, given as its arrays in a checkpoint."""
        self._add(row, score)
        self._held = [(one, awaits and one is not row) for one, awaits in self._held]
        self._show()
        if self._is_best(row):
            self._best = self._record_of(row, int(row["steps"]))
            self.folder.write_policy(policy, self._settings | self._best, best_only=True)

    def give_up_scores(self) -> None:
        self._held = [(row, False) for row, _ in self._held]
        self._show()

    def _show(self) -> None:
        """Dashboards take rows in order, so those after one that awaits its score wait with it."""
        while self._held and not self._held[0][1]:
            self._boards.log(self._held.pop(0)[0])

    def note(self, row: dict[str, float], values: Mapping[str, Any]) -> None:
        """Add the user's own values to a row that has been logged."""
        for name in values.keys() & row.keys():
            raise SettingError(f"This row has {name!r} already. Log it under another name.")
        self._add(row, {str(name): coerce(name, x, float) for name, x in values.items()})

    def _add(self, row: dict[str, float], numbers: Mapping[str, float]) -> None:
        row |= numbers
        self.folder.log({"steps": row["steps"], **numbers})
        if not any(row is one for one, _ in self._held):
            self._boards.log({"steps": row["steps"], **numbers})

    @property
    def row(self) -> dict[str, float]:
        return self.rows[-1] if self.rows else {}

    @property
    def at_best(self) -> bool:
        return self._is_best(self.row)

    def saving(self, arrays: Mapping[str, Any], steps: int, **place: Any) -> Callable[[], None]:
        """What writes this checkpoint, in any thread."""
        if self.at_best:
            self._best = self._record_of(self.row, steps)
        manifest = self._settings | {"steps": steps, "best": self._best, **place}
        return partial(self.folder.save, arrays, manifest, self._options.keep_checkpoints)

    def _is_best(self, row: Mapping[str, float]) -> bool:
        if self._best.get("by") != self._by:
            return True
        score = self._sign * row[self._by] if self._by in row else -math.inf
        return score >= self._sign * self._best["score"]

    def _record_of(self, row: Mapping[str, float], steps: int) -> dict[str, Any]:
        return {"steps": steps} | (
            {"by": self._by, "score": row[self._by]} if self._by in row else {}
        )
