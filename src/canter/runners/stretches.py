"""Whole rollouts, from groups of simulators that each go at their own pace."""

import math
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np

from canter.core.env import HostStep
from canter.runners.backlog import Backlog, Row, Scores, keep_row
from canter.runners.engine import Engine

LEAST_REPLAYED = 32  # steps in a stretch for a replay, whose windows stop where a stretch does


class Stretch(NamedTuple):
    """Consecutive steps of one group."""

    rows: Row
    group: int
    number: int
    iteration: int  # of the policy that took its first step


class Stretches:
    """A block has a column for each group. A fast group's stretches fill those of slow ones, unless
    something must see each lane's steps unbroken. Then all groups give equally many.
    """

    def __init__(self, engine: Engine, groups: int, has_memory: bool) -> None:
        plan, size = engine.schedule, engine.lanes // groups
        self._replayed = plan.buffer_size is not None
        least = max(LEAST_REPLAYED, 4 * plan.window) if self._replayed and not plan.fresh else 1
        length = plan.rollout * math.ceil(least / plan.rollout)
        records = any(addon.records for addon in engine.addons)
        self._mixes = not (records or (self._replayed and has_memory))
        self._backlogs = [Backlog(size, length, length * self._replayed) for _ in range(groups)]
        self._scores = [Scores(size) for _ in range(groups)]
        self._began, self._made, self._held = [0] * groups, [0] * groups, Counter[int]()
        self._finished: list[Stretch] = []
        self._last: list[tuple[int, int] | None] = [None] * groups  # in each column

    @property
    def ready(self) -> bool:
        return len(self._finished if self._mixes else +self._held) >= len(self._backlogs)

    @property
    def dropped(self) -> int:
        return sum(backlog.dropped for backlog in self._backlogs)

    def wants(self, group: int) -> bool:
        """Whether a group should go on, or wait for the learner or the other groups."""
        return not self.ready if self._mixes else self._held[group] < 2

    def add(self, group: int, row: Row, step: HostStep, iteration: int, scores: Scores) -> None:
        backlog, own = self._backlogs[group], self._scores[group]
        if not len(backlog):
            self._began[group] = iteration
        keep_row(backlog, own, row, step)
        if own.count:
            scores.extend(*own.drain())
        if backlog.ready:
            self._finished.append(
                Stretch(backlog.take(), group, self._made[group], self._began[group])
            )
            self._began[group] = iteration
            self._made[group] += 1
            self._held[group] += 1

    def take(self) -> tuple[Row, list[int]]:
        """The oldest block, [time, lane, ...], and the iteration at which each column began."""
        count, columns = len(self._backlogs), dict[int, Stretch]()
        spare, left = list[Stretch](), list[Stretch]()
        for one in self._finished:
            if len(columns) + len(spare) == count or (one.group in columns and not self._mixes):
                left.append(one)
            elif columns.setdefault(one.group, one) is not one:
                spare.append(one)
        self._finished = left
        block = [columns.get(column) or spare.pop() for column in range(count)]
        for column, one in enumerate(block):
            self._held[one.group] -= 1
            if self._replayed and self._last[column] != (one.group, one.number - 1):
                one.rows.first[0] = True  # a replay takes each row to follow the one before
            self._last[column] = one.group, one.number
        rows = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *(one.rows for one in block))
        return rows, [one.iteration for one in block]
