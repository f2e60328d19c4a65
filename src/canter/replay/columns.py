"""Rows of one field in NumPy, for the public `Replay`."""

import numpy as np

MOST_FRAMES = 16  # an axis this short, first or last, may be a stack
RECENT_FRAMES = 4096


class Column:
    """Memory is taken only as rows are written."""

    def __init__(self, capacity: int, like: np.ndarray) -> None:
        self.shape, self.dtype = like.shape[1:], like.dtype
        self._rows = np.zeros((capacity, *self.shape), self.dtype)

    def write(self, places: np.ndarray, rows: np.ndarray) -> None:
        """Whole numbers widen to take what comes later, as rewards of 0 do for one of 0.5."""
        if rows.dtype != self.dtype and self.dtype.kind != "f":
            self.dtype = np.result_type(self.dtype, rows.dtype)
            self._rows = self._rows.astype(self.dtype, copy=False)
        self._rows[places] = rows

    def read(self, places: np.ndarray) -> np.ndarray:
        return self._rows.take(places, axis=0)


class Recent:
    """Gives equal frames that come close together as one object."""

    def __init__(self) -> None:
        self._new: dict[bytes, bytes] = {}
        self._old: dict[bytes, bytes] = {}

    def shared(self, frame: bytes) -> bytes:
        return self._new.setdefault(frame, self._old.get(frame, frame))

    def age(self) -> None:
        """Between adds, forget the oldest frames."""
        if len(self._new) > RECENT_FRAMES:
            self._old, self._new = self._new, {}


class ImageColumn(Column):
    """Rows point at their frames, so a frame in several stacks or successors is stored once."""

    def __init__(self, capacity: int, like: np.ndarray, recent: Recent) -> None:
        self.shape, self.dtype, self._recent = like.shape[1:], like.dtype, recent
        self._axis, frames = frames_of(like)
        self._layout = np.moveaxis(like, self._axis, 1).shape[1:]
        self._rows = np.empty((capacity, frames), object)

    def write(self, places: np.ndarray, rows: np.ndarray) -> None:
        frames = np.moveaxis(rows, self._axis, 1).reshape(len(rows) * self._rows.shape[1], -1)
        shared = np.array([self._recent.shared(frame.tobytes()) for frame in frames], object)
        self._rows[places] = shared.reshape(len(rows), -1)

    def read(self, places: np.ndarray) -> np.ndarray:
        frames = np.frombuffer(bytearray().join(self._rows[places].flat), self.dtype)
        return np.moveaxis(frames.reshape(len(places), *self._layout), 1, self._axis)


def is_image(rows: np.ndarray) -> bool:
    return rows.dtype == np.uint8 and rows.ndim >= 3 and rows.size > 0


def frames_of(images: np.ndarray) -> tuple[int, int]:
    """The axis that a batch of images is stacked along, and how many frames each has."""
    ends = [axis for axis in (1, -1) if images.ndim > 3 and images.shape[axis] <= MOST_FRAMES]
    return (ends[0], images.shape[ends[0]]) if ends else (1, 1)
