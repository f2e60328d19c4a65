"""Steps that have been taken on the host and not yet learned from."""

from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.core.env import HostStep
from canter.core.observations import Observation
from canter.runners.runner import WINDOW, Arrays, episode_metrics


class Row(NamedTuple):
    """One step of every lane, or with a leading axis several."""

    obs: Observation
    choice: np.ndarray  # the method's action, memory and extras, packed side by side
    reward: np.ndarray
    next_obs: Observation
    terminated: np.ndarray
    truncated: np.ndarray
    first: np.ndarray


def stack(rows: list[Row]) -> Row:
    def column(items: Any) -> Any:
        if isinstance(items[0], dict):
            return {name: np.array([item[name] for item in items]) for name in items[0]}
        return np.array(items)

    return Row(*map(column, zip(*rows, strict=True)))


class Backlog:
    """Hands out rollouts in which every row is a real step.

    A lane takes no step while it resets under next-step autoreset, or is replaced, so lanes can
    drift apart. One may get `lead` steps ahead of the slowest; steps beyond that are dropped.
    """

    def __init__(self, lanes: int, rollout: int, lead: int) -> None:
        self.dropped = 0
        self._rollout, self._lead, self._everywhere = rollout, lead, np.ones(lanes, bool)
        self.hold(None, np.zeros((0, lanes), bool))

    def __len__(self) -> int:
        return len(self._held_valid) + len(self._rows)

    @property
    def ready(self) -> bool:
        return self.lacking <= 0

    @property
    def lacking(self) -> int:
        """The fewest steps that can complete a rollout."""
        return self._rollout - len(self) + self._most_missed

    def add(self, row: Row, valid: np.ndarray | None) -> None:
        self._rows.append(row)
        self._valid.append(self._everywhere if valid is None else valid)
        if valid is not None:
            self._missed += ~valid
            self._most_missed = int(self._missed.max())

    def hold(self, rows: Row | None, valid: np.ndarray) -> None:
        """Replace all that is waiting by a block of rows, [time, lane, ...]."""
        self._held, self._held_valid = rows if len(valid) else None, valid
        self._rows: list[Row] = []
        self._valid: list[np.ndarray] = []
        self._missed = (~valid).sum(0)
        self._most_missed = int(self._missed.max())

    def waiting(self) -> tuple[Row, np.ndarray]:
        """All that is waiting as one block, and which of its rows are real."""
        blocks = [self._held] if self._held else []
        blocks += [stack(self._rows)] if self._rows else []
        valid = np.vstack([self._held_valid, *self._valid])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks), valid

    def take(self) -> Row:
        """The oldest rollout, [time, lane, ...]."""
        length = self._rollout
        if not self._most_missed and not self._held:
            taken = stack(self._rows[:length])
            del self._rows[:length], self._valid[:length]
            return taken
        rows, valid = self.waiting()
        counts, lanes = valid.sum(0), np.arange(valid.shape[1])
        order = np.argsort(~valid, axis=0, kind="stable")  # each lane's real steps, then its gaps
        surplus = counts - length
        kept = np.minimum(surplus, surplus.min() + self._lead)
        times = np.arange(kept.max())[:, None]
        rest = order[np.minimum(counts - kept + times, len(order) - 1), lanes]
        left = jax.tree.map(lambda x: x[rest, lanes], rows)
        left.first[:1] |= kept < surplus  # what follows a hole is not the next step
        self.dropped += int((surplus - kept).sum())
        self.hold(left, times < kept)
        return jax.tree.map(lambda x: x[order[:length], lanes], rows)


class Scores:
    """Raw returns and lengths of the last episodes. One that was cut off is not counted."""

    def __init__(self, lanes: int) -> None:
        self.recent: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self.count, self.once = 0, False
        self.scored = np.ones(lanes, bool)  # if `once`, a lane is scored only until its next end
        self._returns, self._started, self._time = np.zeros(lanes), np.zeros(lanes, int), 0

    def add(self, row: Row, valid: np.ndarray | None) -> None:
        if np.count_nonzero(row.first):
            self._returns[row.first], self._started[row.first] = 0.0, self._time
        self._time += 1
        self._returns += row.reward
        ended = row.terminated | row.truncated
        if self.once:
            ended, self.scored = ended & self.scored, self.scored & ~ended
        for lane in (ended if valid is None else ended & valid).nonzero()[0]:
            self.recent.append((self._returns[lane], self._time - self._started[lane]))
            self.count += 1

    def metrics(self) -> dict[str, float]:
        return episode_metrics(np.array(self.recent), self.count)

    def drain(self) -> tuple[int, np.ndarray]:
        """How many episodes have ended since the last call, and the last of them."""
        found, self.count = (self.count, self.arrays()["episodes.recent"]), 0
        self.recent.clear()
        return found

    def extend(self, count: int, recent: np.ndarray) -> None:
        self.count += count
        self.recent.extend(map(tuple, recent))

    def arrays(self) -> dict[str, np.ndarray]:
        recent = np.array(self.recent, float).reshape(-1, 2)
        return {"episodes.recent": recent, "episodes.count": np.array(self.count)}

    def restore(self, arrays: Arrays) -> None:
        count = int(arrays["episodes.count"])
        self.extend(count, arrays["episodes.recent"][:count])


def keep_row(backlog: Backlog, scores: Scores, row: Row, step: HostStep) -> None:
    scores.add(row, step.valid)
    if step.life_lost is not None:
        row = row._replace(terminated=row.terminated | step.life_lost)
    backlog.add(row, step.valid)
