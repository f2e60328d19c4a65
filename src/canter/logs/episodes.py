"""One source's rows, joined into episodes and kept on disk. Each observation is kept once."""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from canter.core.errors import DataError
from canter.core.trees import joined, rows_of
from canter.logs.columns import MASKS, role_of
from canter.logs.ordering import KNOWN, NEW, ROW, Unordered, in_file_order, in_sorted_order
from canter.logs.source import Source
from canter.replay.dataset import EPISODE, LAST, OPEN, TIME
from canter.replay.store import Columns, Store

APART = "$apart"  # how many successors up to this row's are kept apart from the next row
OWN = "$own"  # whether this row's is


class Extent(NamedTuple):
    """Of a column's values, for each element."""

    low: np.ndarray
    high: np.ndarray
    whole: bool

    def merged(self, other: Extent) -> Extent:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Extent(low, high, self.whole and other.whole)


class Episodes:
    """An episode ends at a flag or with its name. Without names, also where its states jump."""

    def __init__(self, source: Source, chunks: Iterator[Columns]) -> None:
        self.source, self._steps, self._successors = source, Store(), Store()
        self.extents: dict[str, Extent] = {}
        self.counts, self.checksums = Counter[str](), dict[str, int]()
        self.total_reward, self._first, self._time = 0.0, True, 0
        waiting = None
        for chunk in chunks:
            if waiting is None:
                self._learn_numbering(chunk)
            chunk = chunk if waiting is None else joined([waiting, chunk])
            self._add(chunk)
            waiting = rows_of(chunk, slice(-1, None))
        if waiting is None:
            raise DataError(f"{source.label} has no rows. Give a log of one step or more.")
        beyond = {name: np.zeros_like(x) for name, x in waiting.items()} | {NEW: np.ones(1, bool)}
        self._add(joined([waiting, beyond]))

    @classmethod
    def of(cls, source: Source, memory: float) -> Episodes:
        try:
            return cls(source, in_file_order(source, memory))
        except Unordered:
            pass
        return cls(source, in_sorted_order(source, memory))

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def layout(self) -> np.dtype:
        return self._steps.layout

    def read(self, start: int, stop: int) -> Columns:
        """Each role's values, with the successors, and the extras of a data set."""
        rows, count = self._steps.read(start, stop + 1), min(stop, len(self)) - start
        steps = {name: x[:count] for name, x in rows.items()}
        own, end = steps[OWN], steps[APART][-1]
        apart = self._successors.read(end - own.sum(), end)
        for role in self._observed:
            steps[f"next_{role}"] = rows[role].take(np.arange(1, count + 1), axis=0, mode="clip")
            steps[f"next_{role}"][own] = apart[role]
        return steps

    def _learn_numbering(self, chunk: Columns) -> None:
        """Steps that mostly rise by 1 are counts, and show gaps. Others only give the order."""
        self._observed = [role for role in chunk if role_of(role) == "obs"]
        self._named, self._counting, self._origin = bool(chunk[NEW][0]), False, np.inf
        if "step" in chunk:
            rises, starts = np.diff(chunk["step"])[~chunk[NEW][1:]], chunk["step"][chunk[NEW]]
            self._counting = bool(2 * (rises == 1).sum() >= len(rises) > 0)
            usual = [first for first in (0, 1) if 2 * (starts == first).sum() >= len(starts)]
            self._origin = usual[0] if usual and self._counting else np.inf
            self._time = int(max(starts[0] - self._origin, 0))

    def _add(self, chunk: Columns) -> None:
        """Keep all rows but the last, which only shows what follows them."""
        now, after = rows_of(chunk, slice(-1)), rows_of(chunk, slice(1, None))
        count, no = len(now[NEW]), np.zeros(len(now[NEW]), bool)
        if not count:
            return
        terminated, truncated = now.get("terminated", no), now.get("truncated", no)
        ended, known = terminated | truncated, now[KNOWN]
        given = {role: now[f"next_{role}"] for role in self._observed if f"next_{role}" in now}
        jumps = (
            np.logical_or.reduce([no, *(_differ(x, after[r]) for r, x in given.items())]) & known
        )
        breaks = jumps & ~ended & ~after[NEW] & (not self._named)
        begins = ended | after[NEW] | breaks  # of the row after
        rise = self._rises(now, after)
        last = begins | (rise != 1)

        # An episode whose first steps are missing starts at a later time.
        late = np.where(after[NEW], np.maximum(after.get("step", 0) - self._origin, 0), 0)
        passed = self._time + np.cumsum(rise)
        latest = np.maximum.accumulate(np.where(begins, np.arange(count), -1))
        time = passed - np.where(latest >= 0, (passed - late)[latest], 0)

        kept = {role: now[role] for role in now if role_of(role) in ("obs", "action")}
        kept |= {"log_prob": np.log(now["action_prob"])} if "action_prob" in now else {}
        own = last | jumps
        successors = {role: after[role][own] for role in self._observed}
        for role, x in successors.items():  # one that is unknown is a harmless stand-in
            x[last[own]] = True if role in MASKS else now[role][last]
            if role in given:
                x[known[own]] = given[role][own & known]
        self._measure(kept, successors)
        self._successors.append(successors)
        reward = now.get("reward", np.zeros(count, np.float32))
        self._steps.append(
            kept
            | {
                "reward": reward,
                "terminated": terminated,
                "truncated": truncated,
                "first": np.append(self._first, last[:-1]),
                EPISODE: self.counts["episodes"] + np.cumsum(begins) - begins,
                TIME: np.append(self._time, time[:-1]).astype(np.int32),
                LAST: last,
                OPEN: last & ~known & ~terminated,
                OWN: own,
                APART: len(self._successors) - own.sum() + np.cumsum(own),
                ROW: now[ROW],
            }
        )
        self._first, self._time = last[-1], time[-1]
        self.total_reward += reward.sum(dtype=float)
        for role in ["reward", *(role for role in kept if role_of(role) == "action")]:
            data = np.ascontiguousarray(now.get(role, reward), np.float32)
            self.checksums[role] = zlib.crc32(data.data, self.checksums.get(role, 0))
        flags = {
            "episodes": begins,
            "terminated": terminated,
            "truncated": truncated & ~terminated,
            "dropped": last & ~known & ~terminated,
            "gaps": (last & ~begins) | (late > 0),
            "jumps": breaks,
        }
        self.counts.update({name: int(x.sum()) for name, x in flags.items()})

    def _rises(self, now: Columns, after: Columns) -> np.ndarray:
        """The steps from each row to the next of its episode."""
        rise = after["step"] - now["step"] if "step" in now else np.ones(len(now[NEW]))
        rise[after[NEW]] = 1
        for at in np.flatnonzero(rise == 0)[:1]:
            places = (self.source.place(rows[ROW][at]) for rows in (now, after))
            raise DataError(
                f"In {self.source.label}, {' and '.join(places)} are the same step "
                "of one episode. Remove one, or give each episode its own name."
            )
        return np.minimum(np.ceil(rise), 2**20) if self._counting else np.ones_like(rise)

    def _measure(self, *tables: Columns) -> None:
        for role, x in (item for table in tables for item in table.items() if len(item[1])):
            old = self.extents.get(role)
            if old and not old.whole and role_of(role) == "obs":
                continue  # they are amounts, whose range decides nothing
            whole = x.dtype.kind != "f" or (
                (not old or old.whole) and bool((x == np.rint(x)).all())
            )
            new = Extent(x.min(0), x.max(0), whole)
            self.extents[role] = old.merged(new) if old else new


def _differ(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    return (these != those).reshape(len(these), -1).any(1)
