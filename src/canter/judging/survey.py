"""Which of a log's episodes are whole, and how many unfinished ones each stands for."""

from collections.abc import Callable, Iterator

import numpy as np

from canter.core.errors import DataError
from canter.core.trees import joined, rows_of
from canter.judging.fqe import Scale
from canter.replay.dataset import LAST, TIME, Dataset
from canter.replay.store import Columns, Store

ROWS = 2**16


class Survey:
    """The horizon is the longest episode. One that reaches it is whole, with a flag or without.

    Leaving out unfinished episodes would favour short ones. So each passes its share on to those
    that outlast it (Kaplan and Meier 1958).
    """

    def __init__(self, data: Dataset, gamma: float) -> None:
        self._steps, self.horizon, least, most = Store(), 0, 0.0, 0.0
        for steps in data.chunks():
            marks = {name: steps.extras[name] for name in (TIME, LAST)}
            ended = steps.terminated | steps.truncated
            self._steps.append(marks | {"reward": steps.reward, "ended": ended})
            self.horizon = max(self.horizon, int(marks[TIME].max()) + 1)
            least, most = min(least, steps.reward.min()), max(most, steps.reward.max())
        whole, cut, returns, squares = np.zeros((4, self.horizon))
        for rows in self._runs(lambda *_: {}):
            ends, begun = rows[LAST], rows["begun"][rows[LAST]]
            gains = np.add.reduceat(gamma ** rows[TIME] * rows["reward"], _starts(rows))
            finished = begun & rows["whole"][ends]
            for total, x in zip(
                (whole, cut, returns, squares),
                (finished, begun & ~finished, finished * gains, finished * gains**2),
                strict=True,
            ):
                np.add.at(total, rows[TIME][ends], x)
        self.episodes, self.unfinished = int(whole.sum()), int(cut.sum())
        if not self.episodes:
            raise DataError("The log has no whole episode to judge by. Give a longer one.")
        onward = np.cumsum((whole + cut)[::-1])[::-1] - whole  # past each length, if not cut
        kept = np.cumprod(1 - cut / np.maximum(onward, 1))
        self._share = 1 / np.maximum(np.append(1, kept[:-1]), 1e-12)
        size = self._share @ whole
        self.logged_return = float(self._share @ returns / size)
        unit = np.sqrt(self._share @ squares / size) or 1
        self.scale = Scale(*np.array([self.horizon, unit, least, most], np.float32))

    def whole_episodes(self, more: Callable[[int, int], Columns]) -> Iterator[Columns]:
        """Their rows, with further columns, and each one's `share`."""
        for rows in self._runs(more):
            if (rows := rows_of(rows, rows["begun"] & rows["whole"]))[TIME].size:
                yield rows | {"share": self._share[rows["end"]]}

    def _runs(self, more: Callable[[int, int], Columns]) -> Iterator[Columns]:
        """Unbroken runs of steps, a few at a time. Each row says how its run begins and ends."""
        waiting: list[Columns] = []
        for start in range(0, len(self._steps), ROWS):
            rows = self._steps.read(start, start + ROWS) | more(start, start + ROWS)
            if rows[LAST].any():
                stop = np.flatnonzero(rows[LAST])[-1] + 1
                done = joined([*waiting, rows_of(rows, slice(stop))])
                waiting, rows = [], rows_of(rows, slice(stop, None))
                run = np.cumsum(done[LAST]) - done[LAST]
                end = done[TIME][done[LAST]]
                whole = done["ended"][done[LAST]] | (end + 1 == self.horizon)
                begun = done[TIME][_starts(done)] == 0
                yield done | {"begun": begun[run], "whole": whole[run], "end": end[run]}
            waiting.append(rows)


def _starts(rows: Columns) -> np.ndarray:
    return np.append(0, np.flatnonzero(rows[LAST])[:-1] + 1)
