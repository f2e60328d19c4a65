"""A frozen replay: logged steps in order, read a part at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from canter.core.errors import SettingError
from canter.core.spec import Spec
from canter.core.trees import joined, rows_of
from canter.core.types import Trajectory

GOLDEN = (5**0.5 - 1) / 2
BLOCK_ROWS = 16, 2048  # the least and the most that are read from one place
CHUNK_ROWS = 2**16

# Among a data set's extras. `log_prob` is there too, if the log has probabilities.
EPISODE = "episode"  # its number, in the log's order
TIME = "time"  # since the episode began
LAST = "last"  # whether the log lacks the episode's next step, or there is none
OPEN = "open"  # whether the successor is unknown, so that `next_obs` means nothing

Filter = Callable[[Trajectory], np.ndarray]


@dataclass(frozen=True)
class Dataset:
    """`source(start, stop)` gives steps whose leaves are [row, ...]. `memory` is in bytes.

    `rows` counts those of the source, before any filter.
    """

    spec: Spec
    rows: int
    source: Callable[[int, int], Trajectory]
    memory: float
    filters: tuple[Filter, ...] = ()

    def where(self, keep: Filter) -> Dataset:
        return replace(self, filters=(*self.filters, keep))

    def split(self, share: float) -> tuple[Dataset, Dataset]:
        """Most episodes, and a `share` of them. That is spread evenly, and falls into no cycle."""

        def held(steps: Trajectory) -> np.ndarray:
            return (steps.extras[EPISODE] + 1.0) * GOLDEN % 1 < share

        return self.where(lambda steps: ~held(steps)), self.where(held)

    def transitions(self) -> Dataset:
        """The steps that can be learned from."""
        return self.where(lambda steps: ~steps.extras[OPEN])

    def with_extras(self, extras: Callable[[int, int], dict[str, Any]]) -> Dataset:
        """With further columns, which have every row of the source."""

        def source(start: int, stop: int) -> Trajectory:
            steps = self.source(start, stop)
            return steps._replace(extras=steps.extras | extras(start, stop))

        return replace(self, source=source)

    def read(self, start: int, stop: int) -> Trajectory:
        steps = self.source(start, min(stop, self.rows))
        kept = np.logical_and.reduce([keep(steps) for keep in self.filters])
        return steps if kept.all() else rows_of(steps, np.flatnonzero(kept))

    @cached_property
    def page_rows(self) -> int:
        """How many rows may be held at once. There can be an old page, a new one and its copy."""
        return self._rows_in(self.memory / 4)

    @cached_property
    def chunk_rows(self) -> int:
        return min(self._rows_in(self.memory / 32), CHUNK_ROWS)

    @property
    def block_rows(self) -> int:
        return int(np.clip(self.page_rows // 128, *BLOCK_ROWS))

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)

    def chunks(self, size: int | None = None) -> Iterator[Trajectory]:
        """Every step in order, `size` at a time but for the last."""
        size, waiting = size or self.chunk_rows, list[Trajectory]()
        reach = max(size, self.chunk_rows)
        for start in range(0, self.rows, reach):
            steps = joined([*waiting, self.read(start, start + reach)])
            whole = len(steps.first) // size * size
            yield from (rows_of(steps, slice(at, at + size)) for at in range(0, whole, size))
            waiting = [rows_of(steps, slice(whole, None))] if whole < len(steps.first) else []
        yield from waiting

    def gathered(self, blocks: Iterable[int], capacity: int) -> tuple[Trajectory, int]:
        """Room for `capacity` rows, and how many of them these blocks have filled."""
        page = jax.tree.map(lambda x: np.zeros((capacity, *x.shape[1:]), x.dtype), self.read(0, 1))
        count, before = 0, None
        for block in blocks:
            steps = self.read(block * self.block_rows, (block + 1) * self.block_rows)
            end = min(count + len(steps.first), capacity)
            for room, leaf in zip(jax.tree.leaves(page), jax.tree.leaves(steps), strict=True):
                room[count:end] = leaf[: end - count]
            if end > count and before != block - 1:
                page.first[count] = True  # windows stop at the seam
            count, before = end, block
            if count == capacity:
                break
        return page, count

    def sample(self, most: int) -> Trajectory:
        """Every step if there are few, or else those of some random blocks."""
        most, chosen, count = min(most, self.page_rows), list[int](), 0
        for block in np.random.default_rng(0).permutation(self.blocks).tolist():
            size = len(self.read(block * self.block_rows, (block + 1) * self.block_rows).first)
            chosen, count = chosen + [block] * bool(size), count + size
            if count >= most:
                break
        return self.gathered(sorted(chosen), min(count, most))[0]

    def _rows_in(self, memory: float) -> int:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.source(0, 1)))
        return min(max(int(memory / size), BLOCK_ROWS[0]), self.rows)


class Pages:
    """Deals a data set out in pages, each with the order in which windows start in it.

    A data set that fits in memory is one page. A larger one is dealt in random blocks. Either
    way, every step starts a window once in each pass. Pages follow from the seed and their number.
    """

    LEAST_WINDOWS = 2**18  # in a page that never changes, so that small ones turn seldom

    def __init__(self, data: Dataset, batch: int, words: np.ndarray) -> None:
        self._data, self._batch, self._words = data, batch, words.tolist()
        self.resident = data.page_rows == data.rows
        held = data.blocks if self.resident else data.page_rows // data.block_rows
        self.in_pass = -(-data.blocks // held)
        self.capacity = min(-(-data.blocks // self.in_pass) * data.block_rows, data.rows)
        self.updates = -(-max(self.capacity, self.LEAST_WINDOWS * self.resident) // batch)

    def steps(self, number: int) -> tuple[Trajectory, int]:
        """A page, and how many of its rows are filled. One with none gives way to the next."""
        turn, place = divmod(number, self.in_pass)
        blocks = np.random.default_rng([*self._words, 0, turn]).permutation(self._data.blocks)
        hands = np.array_split(blocks, self.in_pass)
        for hand in hands[place:] + hands[:place]:
            page, count = self._data.gathered(np.sort(hand).tolist(), self.capacity)
            if count:
                return page, count
        raise SettingError(
            "The log has no step to learn from. Give it next_obs or longer episodes, or lower "
            "validation."
        )

    def starts(self, number: int, count: int) -> np.ndarray:
        """The first row of each window, [update, window]."""
        random, size = np.random.default_rng([*self._words, 1, number]), self.updates * self._batch
        rounds = np.tile(np.arange(count, dtype=np.int32), (-(-size // count), 1))
        return random.permuted(rounds, axis=1).ravel()[:size].reshape(self.updates, self._batch)
