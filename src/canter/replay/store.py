"""Rows of named arrays in a temporary file, so that their number does not bound memory."""

import tempfile
import weakref
from collections.abc import Mapping

import numpy as np

from canter.core.errors import StorageError

MAPPED_BYTES = 2**25
Columns = dict[str, np.ndarray]


class Store:
    """The first rows appended fix each column's shape and type. The file goes with the object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.layout, self._rows = np.dtype([]), 0

    def __len__(self) -> int:
        return self._rows

    def append(self, columns: Mapping[str, np.ndarray]) -> None:
        if not self.layout.names:
            fields = [(name, x.dtype, x.shape[1:]) for name, x in columns.items()]
            self.layout = np.dtype(fields, align=True)
        records = np.zeros(len(next(iter(columns.values()))), self.layout)
        for name, column in columns.items():
            records[name] = column
        try:
            self._file.seek(0, 2)
            self._file.write(records.view(np.uint8).data)
            self._file.flush()
        except OSError:
            raise StorageError(
                f"There is no room for a working copy of the log in {tempfile.gettempdir()}. "
                "Make some, or set TMPDIR to another folder."
            ) from None
        self._rows += len(records)

    def read(self, start: int, stop: int) -> Columns:
        records = np.empty(max(min(stop, self._rows) - start, 0), self.layout)
        self._file.seek(start * self.layout.itemsize)
        self._file.readinto(records.view(np.uint8).data)
        return self._columns(records)

    def take(self, rows: np.ndarray) -> Columns:
        """Any rows. Only a part of the file is mapped at a time, which bounds memory."""
        size, order = self.layout.itemsize, np.argsort(rows)
        records, reach = np.empty(len(rows), (np.void, size)), max(MAPPED_BYTES // size, 1)
        for places in np.split(order, np.flatnonzero(np.diff(rows[order] // reach)) + 1):
            first, last = rows[places[[0, -1]]].tolist()
            part = np.memmap(self._file, records.dtype, "r", first * size, last + 1 - first)
            records[places] = part.take(rows[places] - first)
        return self._columns(records.view(self.layout))

    def _columns(self, records: np.ndarray) -> Columns:
        return {name: records[name] for name in self.layout.names or ()}
