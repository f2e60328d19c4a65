"""Raw observations to what methods see: a flat dict of compact arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from canter.core.errors import EnvError, SettingError, unknown
from canter.core.spaces import Path, Simple, choices, dotted, pick, simple_spaces

MASK = "action_mask"
Observation = dict[str, Any]


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    """A raw observation, with a mask that came apart from it."""
    return {**(obs if isinstance(obs, Mapping) else {"obs": obs}), MASK: mask}


class BadValue(EnvError):
    """A value that breaks its space. `row` is its place in the batch, if that is known."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


@dataclass(frozen=True)
class Field:
    """One array of an observation.

    Its kind is `number` (kept as float32), `image` (uint8), `choice` (an int32 index from 0)
    or `mask` (bool).
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()  # for a choice: how many options each element has

    @property
    def dtype(self) -> type:
        return {"number": np.float32, "image": np.uint8, "choice": np.int32}.get(self.kind, bool)


class Observations:
    """Encodes and checks the values of one observation space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._parts = [_Part(path, part) for path, part in simple_spaces(space)]
        self.fields = tuple(part.field for part in self._parts)
        if not self.fields or len({field.name for field in self.fields}) < len(self.fields):
            raise SettingError(f"The observation space {space} needs parts with distinct names.")
        self.masks = tuple(field.name for field in self.fields if field.kind == "mask")
        self.starts = {p.field.name: p.start.tolist() for p in self._parts if p.start is not None}

    def under(self, keys: tuple[str, ...]) -> set[str]:
        """The names of the fields at or below some keys of a Dict observation."""
        names = set()
        for key in keys:
            found = {f.name for f in self.fields if f"{f.name}.".startswith(f"{key}.")}
            if not found:
                raise unknown("observation key", key, [field.name for field in self.fields])
            names |= found
        return names

    def zeros(self, *lead: int) -> Observation:
        return {field.name: np.zeros((*lead, *field.shape), field.dtype) for field in self.fields}

    def encode_traced(self, raw: Any, xp: Any) -> Observation:
        """Encode one observation of a JAX environment. Shapes and dtypes are checked."""
        encoded = {}
        for part in self._parts:
            value = xp.asarray(part.pick(raw))
            part.check_shape(value.shape)
            if part.whole and part.field.kind != "mask" and value.dtype.kind == "f":
                raise BadValue(part.complaint(f"has dtype {value.dtype}"))
            encoded[part.field.name] = part.encode(value)
        return encoded

    def encode_fields(self, raw: Mapping[str, Any]) -> Observation:
        """Encode some fields, by name, with no checks."""
        parts = (part for part in self._parts if part.field.name in raw)
        return {part.field.name: part.encode(raw[part.field.name]) for part in parts}

    def decode_fields(self, obs: Observation) -> Observation:
        """The inverse of `encode_fields`, in the types of the space."""
        parts = ((part, obs[part.field.name].astype(part.space.dtype)) for part in self._parts)
        return {p.field.name: x if p.start is None else x + p.start for p, x in parts}

    def encode(self, raw: Any, rows: int | None, optional: tuple[str, ...] = ()) -> Observation:
        """Check and copy a batch of `rows` observations, or a single one if `rows` is None.

        The result is always a batch. Fields named in `optional` are zeros if `raw` lacks them.
        """
        encoded = {}
        for part in self._parts:
            if optional and part.field.name in optional and not part.is_in(raw):
                encoded[part.field.name] = self.zeros(rows or 1)[part.field.name]
            else:
                value = part.pick(raw)
                encoded[part.field.name] = part.checked([value] if rows is None else value, rows)
        return encoded

    def encode_each(self, raws: list[Any]) -> Observation:
        """Check and copy a list of single observations, as one batch."""
        try:
            return {
                part.field.name: part.checked(
                    [part.pick(raw) for raw in raws] if part.path else raws, len(raws)
                )
                for part in self._parts
            }
        except BadValue:
            for row, raw in enumerate(raws):  # find the culprit
                try:
                    self.encode(raw, None)
                except BadValue as error:
                    raise BadValue(str(error), row) from None
            raise

    def rows(self, raw: Any, optional: tuple[str, ...] = ()) -> int | None:
        """The size of the batch that `raw` is, or None if it is a single observation."""
        part = next(part for part in self._parts if part.field.name not in optional)
        try:
            shape = np.shape(part.pick(raw))
        except BadValue:
            raise
        except ValueError:
            return None
        return shape[0] if len(shape) > len(part.field.shape) else None

    def out_of_bounds(self, obs: Observation) -> str | None:
        """A description of a number that lies outside its Box, if there is one."""
        for part in self._parts:
            if isinstance(part.space, Box) and part.field.kind == "number":
                value = obs[part.field.name]
                outside = (value < part.low) | (value > part.high)
                if outside.any():
                    return part.complaint(f"holds {value[outside][0]:.6g}")
        return None


class _Part:
    """A field, with where it lies in a raw observation and the space that it must keep to."""

    def __init__(self, path: Path, space: Simple) -> None:
        self.path, self.space = path, space
        self.whole = np.dtype(space.dtype).kind != "f"
        name, shape = dotted(path) or "obs", tuple(space.shape or ())
        options = choices(space)
        self.start = None
        if path[:1] == (MASK,):
            self.field = Field(name, "mask", shape)
        elif options is not None:
            counts, self.start = options
            self.low, self.high = self.start, self.start + (counts - 1).astype(self.start.dtype)
            binary = bool((counts == 2).all()) and shape != ()  # bits need no one-hot code
            sizes = () if binary else tuple(counts.ravel().tolist())
            self.field = Field(name, "choice", shape, sizes)
        else:
            assert isinstance(space, Box)
            image = space.dtype == np.uint8 and len(shape) >= 2 and (space.high == 255).all()
            self.field = Field(name, "image" if image else "number", shape)
            with np.errstate(over="ignore"):
                self.low, self.high = space.low.astype(np.float32), space.high.astype(np.float32)
        self.dtype = self.field.dtype

    def is_in(self, raw: Any) -> bool:
        try:
            pick(raw, self.path)
        except LookupError, TypeError:
            return False
        return True

    def pick(self, raw: Any) -> Any:
        if self.path and not self.is_in(raw):
            raise BadValue(f"the observation has no part {self.field.name!r}, but its space does")
        return pick(raw, self.path)

    def complaint(self, found: str) -> str:
        name = f"observation {self.field.name!r}" if self.path else "observation"
        return f"the {name} {found}, but its space is {' '.join(str(self.space).split())}"

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.field.shape:
            raise BadValue(self.complaint(f"has shape {shape}"))

    def encode(self, value: Any) -> Any:
        if self.start is not None and np.count_nonzero(self.start):
            value = value - self.start
        return value.astype(self.dtype, copy=False)

    def checked(self, values: Any, rows: int | None) -> np.ndarray:
        try:
            batch = np.array(values)  # a copy, since environments reuse their arrays
        except ValueError:
            raise BadValue(self.complaint("has rows of different shapes")) from None
        if batch.shape[:1] != (rows or 1,):
            raise BadValue(self.complaint(f"has shape {batch.shape} for a batch of {rows}"))
        self.check_shape(batch.shape[1:])
        if batch.dtype.kind not in "biuf":
            raise BadValue(self.complaint(f"has dtype {batch.dtype}"))
        if self.whole and batch.dtype != self.space.dtype:
            with np.errstate(invalid="ignore"):
                cast = batch.astype(self.space.dtype)
            self._refuse(cast != batch, batch, f" of dtype {batch.dtype} (not {cast.dtype})")
            batch = cast
        if self.start is not None:
            self._refuse((batch < self.low) | (batch > self.high), batch)
        encoded = self.encode(batch)
        if not self.whole and np.count_nonzero(np.isfinite(encoded)) < encoded.size:
            self._refuse(~np.isfinite(encoded), batch)
        return encoded

    def _refuse(self, bad: np.ndarray, batch: np.ndarray, detail: str = "") -> None:
        if np.count_nonzero(bad):
            row = int(np.argwhere(bad)[0, 0])
            raise BadValue(self.complaint(f"holds {batch[bad][0]!s}{detail}"), row)
