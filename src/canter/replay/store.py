"""Rows of named arrays in a temporary file, so that their number does not bound memory."""

import tempfile
import weakref
from collections.abc import Mapping

import numpy as np

from canter.core.errors import StorageError

Columns = dict[str, np.ndarray]


class Store:
    """The first rows appended fix each column's shape and type. The file goes with the object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.layout, self._rows = np.dtype([]), 0

    def __len__(self) -> int:
        return self._rows

    def append(self, columns: Mapping[str, np.ndarray]) -> None:
        if not self.layout.names:
            self.layout = layout_of(columns)
        records = packed(columns, self.layout)
        try:
            self._file.seek(0, 2)
            records.tofile(self._file)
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
        return unpacked(records)


def layout_of(columns: Mapping[str, np.ndarray]) -> np.dtype:
    return np.dtype([(name, x.dtype, x.shape[1:]) for name, x in columns.items()], align=True)


def packed(columns: Mapping[str, np.ndarray], layout: np.dtype) -> np.ndarray:
    """One record for each row."""
    records = np.zeros(len(next(iter(columns.values()))), layout)
    for name, column in columns.items():
        records[name] = column
    return records


def unpacked(records: np.ndarray) -> Columns:
    return {name: records[name] for name in records.dtype.names or ()}
