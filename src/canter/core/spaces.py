"""Walking Gymnasium's nested spaces, and writing them as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from canter.core.errors import SettingError

Path = tuple[str | int, ...]
Simple = Box | Discrete | MultiDiscrete | MultiBinary


def simple_spaces(space: Space, path: Path = ()) -> Iterator[tuple[Path, Simple]]:
    """The array-valued spaces inside `space`, in its own order, each with its path."""
    if isinstance(space, Simple):
        yield path, space
    elif isinstance(space, Dict) and all(isinstance(key, str) for key in space.spaces):
        for key, part in space.spaces.items():
            yield from simple_spaces(part, (*path, key))
    elif isinstance(space, Tuple):
        for index, part in enumerate(space.spaces):
            yield from simple_spaces(part, (*path, index))
    else:
        raise SettingError(
            f"canter cannot use the space {space}. Build it from Gymnasium's Box, Discrete, "
            "MultiDiscrete, MultiBinary, Tuple, and Dict with text keys."
        )


def assemble(space: Space, leaf: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value nested like `space`, with `leaf(path)` in the place of each simple space."""
    if isinstance(space, Dict):
        return {key: assemble(part, leaf, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(part, leaf, (*path, i)) for i, part in enumerate(space.spaces))
    return leaf(path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def unbatch(space: Space, batch: Any) -> list[Any]:
    """A batch of values of `space`, as a list of single ones."""
    if isinstance(space, Discrete):
        return list(batch)  # NumPy scalars, as `sample` gives
    if isinstance(space, Dict):
        columns = [unbatch(part, batch[key]) for key, part in space.spaces.items()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*map(unbatch, space.spaces, batch, strict=True), strict=True))
    return [batch[row, ...] for row in range(len(batch))]


def choices(space: Simple) -> tuple[np.ndarray, np.ndarray] | None:
    """For a space of choices: how many each element has, and its first. None for numbers."""
    if isinstance(space, Discrete):
        return np.asarray(space.n, np.int64), np.asarray(space.start)
    if isinstance(space, MultiDiscrete):
        return space.nvec.astype(np.int64), space.start
    if isinstance(space, MultiBinary) or space.dtype == bool:
        return np.full(space.shape, 2), np.zeros(space.shape, np.int8)
    return None


def bounds(space: Simple) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each element."""
    if options := choices(space):
        return options[1], options[1] + options[0] - 1
    assert isinstance(space, Box)
    return space.low, space.high


def lies_within(inner: Space, outer: Space) -> bool:
    """Whether `outer` has the same parts, and takes each value of `inner`."""

    def fits(mine: Simple, its: Simple) -> bool:
        if mine.shape != its.shape or (choices(mine) is None) != (choices(its) is None):
            return False
        (low, high), (floor, ceiling) = bounds(mine), bounds(its)
        return bool((low >= floor).all() and (high <= ceiling).all())

    mine, its = dict(simple_spaces(inner)), dict(simple_spaces(outer))
    return mine.keys() == its.keys() and all(fits(mine[path], its[path]) for path in mine)


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[k, space_to_json(s)] for k, s in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    data: dict[str, Any] = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, Box):
        return {"type": "Box", **data, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, Discrete):
        return {"type": "Discrete", **data, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        sizes = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **data, **sizes}
    return {"type": "MultiBinary", **data}


def space_from_json(data: dict[str, Any]) -> Space:
    if data["type"] == "Dict":
        return Dict([(key, space_from_json(part)) for key, part in data["spaces"]])
    if data["type"] == "Tuple":
        return Tuple([space_from_json(part) for part in data["spaces"]])
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type
    if data["type"] == "Box":
        low, high = (np.array(data[end], dtype) for end in ("low", "high"))
        low, high = (np.resize(bound, shape) for bound in (low, high))
        return Box(low, high, shape, dtype)
    if data["type"] == "Discrete":
        return Discrete(data["n"], start=data["start"], dtype=dtype)
    if data["type"] == "MultiDiscrete":
        return MultiDiscrete(data["n"], dtype, start=data["start"])
    return MultiBinary(shape[0] if len(shape) == 1 else shape)


def _bound(bound: np.ndarray) -> list[Any]:
    """A flat list, of one item if all are equal. JSON has no infinity, so that is text."""
    values = bound.ravel()[:1] if len(np.unique(bound)) == 1 else bound.ravel()
    return [str(value) if np.isinf(value) else value.item() for value in values]
