"""A replay for people who own their loop."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import CPU_OPTIONS, choose_device, free_bytes
from canter.core.errors import SettingError
from canter.core.parsing import coerce
from canter.core.seeds import seed_words
from canter.core.settings import Count, Natural, Share
from canter.core.trees import named
from canter.replay.columns import Column, ImageColumn, Recent, frames_of, is_image
from canter.replay.priorities import Priorities, mass_of

MOST_PENDING = 4096
LARGEST = 1e20  # of a mass, so that sums stay finite


class Batch(dict[str, Any]):
    """Each field's rows, with their `ids` and importance `weights`."""

    ids: np.ndarray
    weights: np.ndarray


class Replay:
    """Holds the newest `capacity` rows of any named fields. A field may be a dict of arrays.

    If it is `prioritized`, a row is drawn in proportion to its priority to the power of
    `priority_exponent`. A row's id is the number of rows that were added before it.
    """

    def __init__(
        self,
        capacity: int,
        prioritized: bool = False,
        priority_exponent: float = 0.6,
        importance_exponent: float = 0.4,
        seed: int = 0,
    ) -> None:
        self.capacity = coerce("capacity", capacity, Count)
        self.prioritized = coerce("prioritized", prioritized, bool)
        self._exponent = coerce("priority_exponent", priority_exponent, Share)
        self._correction = coerce("importance_exponent", importance_exponent, Share)
        self._random = np.random.default_rng(seed_words(coerce("seed", seed, Natural), "replay"))
        self._device, self.added, self.sampled = choose_device("cpu", bool), 0, 0
        self._columns: list[Column] = []
        self._recent, self._structure = Recent(), jax.tree.structure(None)
        self._pending: list[tuple[np.ndarray, Any]] = []  # places, and their new masses
        self._greatest = 0.0
        if self.prioritized:
            self._require_room(9 * self.capacity)
            with jax.default_device(self._device):
                self._tree = jax.device_put(Priorities.empty(self.capacity), self._device)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def evicted(self) -> int:
        return self.added - len(self)

    def add(self, *, priorities: Any = None, **fields: Any) -> np.ndarray:
        """Copy in a batch, one row of each field for each step, and return the rows' ids.

        Without `priorities`, they get the greatest that any row has had, or 1 before any had one.
        """
        leaves, structure = jax.tree.flatten(fields, is_leaf=lambda x: not isinstance(x, Mapping))
        arrays = self._checked(leaves, structure)
        ids = self.added + np.arange(len(arrays[0]))
        given = None if priorities is None else self._masses(priorities, len(ids))
        if not len(ids):
            return ids
        if not self._columns:
            self._allocate(arrays, structure)
        kept = slice(-self.capacity, None)
        places = ids[kept] % self.capacity
        for column, rows in zip(self._columns, arrays, strict=True):
            column.write(places, rows[kept])
        self._recent.age()
        if self.prioritized:
            self._queue(places, None if given is None else given[kept])
        self.added += len(ids)
        return ids

    def sample(self, batch_size: int, importance_exponent: float | None = None) -> Batch:
        """Rows drawn with replacement. Weights are over the largest of any stored row."""
        size, correction = batch_size, self._correction
        if type(size) is not int or size < 1:  # the full check would take a twentieth of the call
            size = coerce("batch_size", size, Count)
        if importance_exponent is not None:
            correction = coerce("importance_exponent", importance_exponent, Share)
        if not self.added:
            raise SettingError("The replay is empty. Call add before sample.")
        if self.prioritized:
            numbers = self._random.random(len(self._tree.sums) * size + 1, np.float32)
            numbers[-1] = correction
            self._tree, drawn = _drawn(self._tree, self._changes(), numbers)
            drawn = np.asarray(drawn)
            places, weights = drawn[0].astype(np.intp), drawn[1].view(np.float32).copy()
        else:
            places, weights = self._random.integers(len(self), size=size), np.ones(size, np.float32)
        batch = Batch(jax.tree.unflatten(self._structure, [c.read(places) for c in self._columns]))
        head = self.added % self.capacity  # the rows from there on are of the lap before
        lap = np.where(places < head, self.added - head, self.added - head - self.capacity)
        batch.ids, batch.weights = lap + places, weights
        self.sampled += size
        return batch

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Give rows new priorities, or errors of either sign. Evicted rows are passed over."""
        ids = np.asarray(ids).ravel()
        given = self._masses(priorities, len(ids))
        if not len(ids):
            return
        if ids.dtype.kind not in "iu" or (oldest := ids.min()) < 0 or ids.max() >= self.added:
            raise SettingError(
                "Those are not ids of this replay. Pass batch.ids, or what add returned."
            )
        if oldest < self.evicted:
            ids, given = ids[ids >= self.evicted], given[ids >= self.evicted]
        self._queue(ids % self.capacity, given)

    def _checked(self, leaves: list[Any], structure: Any) -> list[np.ndarray]:
        if not leaves or (self._columns and structure != self._structure):
            wanted = ", ".join(_names(self._structure)) or "some"
            raise SettingError(f"add was given the fields {_names(structure)}, but needs {wanted}.")
        arrays: list[np.ndarray] = []
        for index, leaf in enumerate(leaves):
            try:
                arrays.append(np.asarray(leaf))
                problem = _problem(arrays[-1], arrays[0], self._columns[index : index + 1])
            except ValueError:
                problem = "has rows of different shapes"
            if problem:
                raise SettingError(
                    f"The field {_names(structure)[index]} {problem}. Nothing was added."
                )
        return arrays

    def _masses(self, priorities: Any, count: int) -> np.ndarray:
        if not self.prioritized:
            raise SettingError("This replay is uniform. Make it with prioritized=True.")
        given = np.asarray(priorities).ravel()
        if len(given) != count or given.dtype.kind not in "biuf":
            raise SettingError(
                f"{count} rows need as many priorities, not {len(given)} of {given.dtype}."
            )
        mass = mass_of(given.astype(np.float32), self._exponent)
        if np.count_nonzero(mass < LARGEST) < count:
            raise SettingError(
                f"A priority is {abs(given).max()}. They must be finite, and under 1e20."
            )
        return mass

    def _allocate(self, arrays: list[np.ndarray], structure: Any) -> None:
        sizes = [x[0].nbytes for x in arrays if not is_image(x)]
        # However well they are shared, images bring about one new frame a row.
        frame = max((x[0].nbytes // frames_of(x)[1] for x in arrays if is_image(x)), default=0)
        self._require_room(self.capacity * (sum(sizes) + frame))
        self._structure = structure
        self._columns = [
            ImageColumn(self.capacity, x, self._recent) if is_image(x) else Column(self.capacity, x)
            for x in arrays
        ]

    def _require_room(self, needed: int) -> None:
        if needed > (free := free_bytes(self._device)):
            raise SettingError(
                f"A replay of {self.capacity:,} rows needs {needed / 1e9:,.1f} GB, but "
                f"{free / 1e9:,.1f} GB of memory is free. Lower its capacity."
            )

    def _queue(self, places: np.ndarray, mass: Any) -> None:
        """Changes wait, to share one compiled call with the next sample."""
        if mass is None:
            mass = self._greatest or 1.0
        else:
            self._greatest = mass.max(initial=self._greatest)
        self._pending.append((places, mass))
        if len(self._pending) >= MOST_PENDING:
            self._tree = _changed(self._tree, self._changes())

    def _changes(self) -> np.ndarray:
        """What is waiting, in order, padded to a power of two so that few sizes are compiled."""
        count, end = sum(len(places) for places, _ in self._pending), 0
        changes = np.full((2, max(1 << (count - 1).bit_length(), 64)), -1, np.int32)
        for places, mass in self._pending:
            start, end = end, end + len(places)
            changes[0, start:end], changes[1, start:end].view(np.float32)[:] = places, mass
        self._pending.clear()
        return changes


def _put(tree: Priorities, changes: Array) -> Priorities:
    """On the CPU a scatter goes in order, so the last change to a place stands."""
    return tree.put(changes[0], changes[1].view(jnp.float32))


def _put_and_draw(tree: Priorities, changes: Array, numbers: Array) -> tuple[Priorities, Array]:
    tree = _put(tree, changes)
    places, weights = tree.draw(numbers[:-1].reshape(len(tree.sums), -1), numbers[-1])
    return tree, jnp.stack([places, weights.view(jnp.int32)])


_changed, _drawn = (
    jax.jit(function, donate_argnums=0, compiler_options=CPU_OPTIONS)
    for function in (_put, _put_and_draw)
)


def _names(structure: Any) -> list[str]:
    return list(named(structure.unflatten([0] * structure.num_leaves)))


def _problem(rows: np.ndarray, first: np.ndarray, stored: list[Column]) -> str | None:
    if rows.dtype.kind not in "biuf":
        return f"has dtype {rows.dtype}, and not numbers"
    if not rows.ndim or len(rows) != len(first):
        return f"has shape {rows.shape}, but every field needs one row for each step, even for one"
    for column in stored:
        if rows.shape[1:] != column.shape:
            return f"has rows of shape {rows.shape[1:]}, but the stored ones have {column.shape}"
        if isinstance(column, ImageColumn) and rows.dtype != column.dtype:
            return f"has dtype {rows.dtype}, but the stored images are {column.dtype}"
    return None
