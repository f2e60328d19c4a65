"""What methods choose, to what environments take."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from canter.core.errors import SettingError
from canter.core.spaces import Path, assemble, choices, pick, simple_spaces

HUGE = 1e30  # a bound this large, such as float32's maximum, means no bound


class Action(NamedTuple):
    """Any action, as two flat arrays. Either may have no columns."""

    discrete: Any  # int32 [..., choices], each an index from 0
    continuous: Any  # float32 [..., dimensions]; from -1 to 1 where the space is bounded


class Actions:
    """The layout of one action space. `fallback` is a range for dimensions that have none."""

    def __init__(self, space: Space, fallback: tuple[float, float] | None = None) -> None:
        self.space = space
        self._parts: dict[Path, tuple[tuple[int, ...], Any, slice, Any]] = {}
        sizes: list[int] = []
        lows, highs, pads = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
        for path, part in simple_spaces(space):
            options, count = choices(part), math.prod(part.shape or ())
            offset = len(sizes) if options else sum(map(len, lows))
            columns, start = slice(offset, offset + count), options[1] if options else None
            self._parts[path] = part.shape or (), part.dtype, columns, start
            if options:
                sizes += options[0].ravel().tolist()
            elif isinstance(part, Box):
                lows.append(np.where(part.bounded_below, part.low, -np.inf).ravel())
                highs.append(np.where(part.bounded_above, part.high, np.inf).ravel())
                # Half a unit each side gives the outermost whole numbers their fair share.
                pads.append(np.full(count, 0.0 if part.dtype.kind == "f" else 0.5))
        low, high, pad = map(np.concatenate, (lows, highs, pads))
        low, high = np.where(low <= -HUGE, -np.inf, low), np.where(high >= HUGE, np.inf, high)
        if fallback is not None:
            low = np.where(np.isinf(low), fallback[0], low)
            high = np.where(np.isinf(high), fallback[1], high)
            if (low > high).any():
                raise SettingError(f"action_range={fallback} leaves no action in {space}.")
        if not sizes and not len(low):
            raise SettingError(f"The action space {space} has nothing to choose.")
        self.sizes = tuple(sizes)  # the number of options of each discrete choice
        self.dimensions = len(low)
        self.low, self.high = low, high
        self.bounded, self.whole = np.isfinite(low) & np.isfinite(high), pad > 0
        with np.errstate(invalid="ignore"):
            self._centre = np.where(self.bounded, low / 2 + high / 2, np.clip(0, low, high))
            self.scale = np.where(self.bounded, high / 2 - low / 2 + pad, 1.0)

    def zeros(self, *lead: int) -> Action:
        discrete = np.zeros((*lead, len(self.sizes)), np.int32)
        return Action(discrete, np.zeros((*lead, self.dimensions), np.float32))

    def scaled(self, numbers: Any) -> Any:
        """Numbers in the environment's units, as methods see them."""
        return (numbers - self._centre) / np.where(self.scale > 0, self.scale, 1)

    def encode(self, raw: Any, xp: Any = np) -> Action:
        """The inverse of `decode`, for a batch. What lies outside the space stays outside it."""
        rows = len(pick(raw, next(iter(self._parts))))
        discrete, numbers = ([np.zeros((rows, 0), np.int8)] for _ in range(2))
        for path, (shape, dtype, _, start) in self._parts.items():
            values = pick(raw, path).reshape(rows, math.prod(shape))
            if start is None:
                numbers.append(values.astype(dtype) if xp is np else values)
            else:
                discrete.append(values - start.ravel())
        choices, scaled = xp.concatenate(discrete, 1), self.scaled(xp.concatenate(numbers, 1))
        return Action(choices.astype(np.int32), scaled.astype(np.float32))

    def decode(self, action: Action, xp: Any = np) -> Any:
        """The env-ready form of an action, or of a batch of them. `xp` is NumPy or JAX's."""
        lead = action.discrete.shape[:-1]
        if self.dimensions:
            numbers = self._centre + self.scale * action.continuous
            numbers = xp.minimum(xp.maximum(numbers, self.low), self.high)

        decoded = {}
        for path, (shape, dtype, columns, start) in self._parts.items():
            if xp is not np:  # JAX narrows 64-bit types, unless the user has turned them on
                dtype = xp.asarray(np.zeros((), dtype)).dtype
            if start is None:
                values = numbers[..., columns].reshape(lead + shape)
                decoded[path] = (values if dtype.kind == "f" else _whole(values, dtype, xp)).astype(
                    dtype
                )
            else:
                index = action.discrete[..., columns].reshape(lead + shape).astype(dtype)
                decoded[path] = index + start.astype(dtype) if np.count_nonzero(start) else index
        return decoded[()] if () in decoded else assemble(self.space, decoded.__getitem__)


def _whole(values: Any, dtype: np.dtype, xp: Any) -> Any:
    """Rounded, and short of where a cast to `dtype` would wrap."""
    limit = np.iinfo(dtype)
    return xp.round(
        xp.clip(values, float(limit.min), np.nextafter(values.dtype.type(limit.max), 0))
    )
