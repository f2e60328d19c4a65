"""Logs as named arrays: in memory, in `.npz` files, and in D4RL's HDF5."""

import math
import statistics
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from canter.core.errors import DataError
from canter.logs.columns import SINGLE, ignored, roles_of
from canter.logs.source import MANIFEST, Chunk, Source, library, reading, spec_in
from canter.replay.store import Columns, Store

Opener = Callable[[], AbstractContextManager[Mapping[str, Any]]]


class Arrays(Source):
    """Each array is [row, ...] or [time, environment, ...], and is sliced once, in order."""

    def __init__(self, label: str, kind: str, opener: Opener, mapping: Mapping[str, Any]) -> None:
        self.label, self._kind, self._opener = label, kind, opener
        with reading(label, kind), opener() as arrays:
            if MANIFEST in arrays:
                self.spec = spec_in(arrays[MANIFEST][0:1][0], label)
            self._names = [name for name in arrays if name != MANIFEST]
            self._roles = roles_of(self._names, mapping, label)
            used = {self._names[p]: role for role, g in self._roles.items() for p in g.places}
            self._shapes = {name: arrays[name].shape for name in used}
            kinds = {name: arrays[name].dtype.kind for name in used}
        self.notes = ignored(self._names, self._roles)
        single: Any = next((self._shapes[n] for n, role in used.items() if role in SINGLE), ())
        usual = statistics.mode(shape[:1] for shape in self._shapes.values())
        self._lead: tuple[int, ...] = single if len(single) == 2 and single[-1] > 1 else usual
        for name, role in used.items():
            shape = self._shapes[name]
            if kinds[name] not in "biuf" + "USO" * (role == "episode"):
                raise DataError(f"{label}: {name!r} does not hold numbers. Save it as numbers.")
            wide = role in SINGLE and math.prod(shape) != math.prod(self._lead)
            if shape[: len(self._lead)] != self._lead or wide or not all(self._lead or [0]):
                raise DataError(
                    f"{label}: {name!r} has the shape {shape}, beside {self._lead} of "
                    "other arrays. Give each array one row for each step."
                )
        self.notes += ["Its arrays are read as [time, environment]."] * (len(self._lead) > 1)

    def chunks(self, size: float) -> Iterator[Chunk]:
        width = sum(math.prod(shape[1:]) for shape in self._shapes.values())
        rows = max(int(size / 8 / width), 1)
        with reading(self.label, self._kind), self._opener() as arrays:
            parts = (self._read(arrays, at, at + rows) for at in range(0, self._lead[0], rows))
            if len(self._lead) == 1:
                yield from parts
                return
            for lane, chunk in by_lane(map(self._time_major, parts), rows * self._lead[1]):
                yield {"episode": np.full(len(next(iter(chunk.values()))), lane)} | chunk

    def place(self, row: int) -> str:
        lane, time = divmod(row, self._lead[0])
        return f"row {time:,} (from 0)" + f" of environment {lane}" * (len(self._lead) > 1)

    def cell(self, row: int, role: str, element: int, value: Any) -> tuple[str, str]:
        names = [self._names[place] for place in self._roles[role].places]
        if names[1:]:
            return repr(names[min(element, len(names) - 1)]), str(value)
        inner = len(self._shapes[names[0]]) > len(self._lead)
        return repr(names[0]) + f", element {element}" * inner, str(value)

    def _read(self, arrays: Mapping[str, Any], start: int, stop: int) -> Chunk:
        chunk, axes = {}, len(self._lead)
        for role, (places, vector) in self._roles.items():
            parts = [arrays[self._names[place]][start:stop] for place in places]
            flat = [x.reshape(*x.shape[:axes], -1) for x in parts]
            whole = flat[0][..., 0] if role in SINGLE else parts[0]
            chunk[role] = np.concatenate(flat, axis=-1) if vector else whole
        return {role: x.astype(x.dtype.newbyteorder("="), copy=False) for role, x in chunk.items()}

    def _time_major(self, chunk: Chunk) -> Chunk:
        ends = sum(chunk[flag] != 0 for flag in ("terminated", "truncated") if flag in chunk)
        if np.ndim(ends) and len(ends) > 3 and ends[:, -1].all() and not ends[:, :-1].any():  # type: ignore[index, arg-type]
            raise DataError(
                f"{self.label} has an episode in each row of its arrays. Flatten their first two "
                "axes, to one row for each step."
            )
        return chunk


def by_lane(rollouts: Iterable[Columns], rows: int) -> Iterator[tuple[int, Columns]]:
    """From arrays [time, lane, ...] to all of each lane's in turn, with its number."""
    stores: list[Store] = []
    for rollout in rollouts:
        stores = stores or [Store() for _ in next(iter(rollout.values()))[0]]
        for lane, store in enumerate(stores):
            store.append({name: x[:, lane] for name, x in rollout.items()})
    for lane, store in enumerate(stores):
        for start in range(0, len(store), rows):
            yield lane, store.read(start, start + rows)


def in_memory(arrays: Mapping[str, Any], mapping: Mapping[str, Any]) -> Arrays:
    with reading("the log", "arrays"):
        flat = {name: np.asarray(x) for name, x in _flat(arrays)}
    return Arrays("the log", "arrays", lambda: nullcontext(flat), mapping)


def npz(label: str, path: Path, mapping: Mapping[str, Any]) -> Arrays:
    @contextmanager
    def opened() -> Iterator[dict[str, Any]]:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            names = (name for name in archive.namelist() if name.endswith(".npy"))
            yield {n[:-4]: _Member(stack.enter_context(archive.open(n))) for n in names}

    return Arrays(label, "an .npz file", opened, mapping)


def hdf5(label: str, path: Path, mapping: Mapping[str, Any]) -> Arrays:
    h5py = library("h5py")

    @contextmanager
    def opened() -> Iterator[dict[str, Any]]:
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)  # which follows no link to another file
            found = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
            yield {name: x for name, x in found.items() if not (x.external or x.is_virtual)}

    return Arrays(label, "HDF5", opened, mapping)


class _Member:
    """An array in an archive, read a slice at a time. NumPy would read all of it."""

    def __init__(self, file: IO[bytes]) -> None:
        first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(file)
        self._file, self._whole = file, np.zeros(0)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._by_column:  # its rows are not in one piece
            if not rows.start:
                self._whole = self._next(math.prod(self.shape)).reshape(self.shape, order="F")
            return self._whole[rows]
        shape = min(rows.stop, self.shape[0]) - rows.start, *self.shape[1:]
        return self._next(math.prod(shape)).reshape(shape)

    def _next(self, count: int) -> np.ndarray:
        """This refuses an array of objects, so nothing is unpickled."""
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype)


def _flat(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in arrays.items():
        name = f"{prefix}{key}"
        yield from _flat(value, f"{name}/") if isinstance(value, Mapping) else [(name, value)]
