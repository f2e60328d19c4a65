"""What methods choose, to what environments take."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from canter.core.errors import SettingError
from canter.core.spaces import Path, Simple, assemble, choices, simple_spaces

HUGE = 1e30  # a bound this large, such as float32's maximum, means no bound


class Action(NamedTuple):
    """Any action, as two flat arrays. Either may have no columns."""

    discrete: Any  # int32 [..., choices], each an index from 0
    continuous: Any  # float32 [..., dimensions]; from -1 to 1 where the space is bounded


class Actions:
    """The layout of one action space. `fallback` is a range for dimensions that have none."""

    def __init__(self, space: Space, fallback: tuple[float, float] | None = None) -> None:
        self.space = space
        self._parts: dict[Path, tuple[Simple, slice, Any]] = {}
        sizes: list[int] = []
        lows, highs, pads = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
        for path, part in simple_spaces(space):
            options, count = choices(part), math.prod(part.shape or ())
            offset = len(sizes) if options else sum(map(len, lows))
            self._parts[path] = part, slice(offset, offset + count), options and options[1]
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
        self.bounded = np.isfinite(low) & np.isfinite(high)
        with np.errstate(invalid="ignore"):
            self._centre = np.where(self.bounded, low / 2 + high / 2, np.clip(0, low, high))
            self._scale = np.where(self.bounded, high / 2 - low / 2 + pad, 1.0)

    def zeros(self, *lead: int) -> Action:
        discrete = np.zeros((*lead, len(self.sizes)), np.int32)
        return Action(discrete, np.zeros((*lead, self.dimensions), np.float32))

    def decode(self, action: Action, xp: Any = np) -> Any:
        """The env-ready form of an action, or of a batch of them. `xp` is NumPy or JAX's."""
        lead = action.discrete.shape[:-1]
        if self.dimensions:
            numbers = self._centre + self._scale * action.continuous
            numbers = xp.minimum(xp.maximum(numbers, self.low), self.high)

        def leaf(path: Path) -> Any:
            space, columns, start = self._parts[path]
            # JAX narrows 64-bit types unless the user has turned them on.
            shape, dtype = (*lead, *(space.shape or ())), xp.asarray(np.zeros((), space.dtype)).dtype
            if start is not None:
                index = action.discrete[..., columns].reshape(shape).astype(dtype)
                return index + start.astype(dtype) if start.any() else index
            values = numbers[..., columns].reshape(shape)
            if dtype.kind != "f":
                limit = np.iinfo(dtype)
                highest = np.nextafter(values.dtype.type(limit.max), 0)  # so the cast cannot wrap
                values = xp.round(xp.clip(values, float(limit.min), highest))
            return values.astype(dtype)

        return assemble(self.space, leaf)
