"""A log's raw columns and a task's spaces: finding the spaces, and encoding by them."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from canter.core.errors import DataError
from canter.core.observations import MASK
from canter.core.spaces import Path, Simple, assemble, bounds, choices, dotted, simple_spaces
from canter.core.spec import Spec
from canter.core.types import Trajectory
from canter.logs.columns import role_for, role_of
from canter.logs.episodes import Episodes, Extent
from canter.logs.ordering import ROW
from canter.replay.dataset import EPISODE, LAST, OPEN, TIME
from canter.replay.store import Columns

MOST_OPTIONS = 4096  # whole numbers over a wider range are taken for amounts
ROUNDING = 1e-3  # of a range: how far outside it a logged action may lie
SCANNED_BYTES = 2**23


def observation_space_of(extents: Mapping[str, Extent]) -> Space:
    """A lone whole number from 0 is a state's name. Bytes in two or more axes are an image."""
    parts: dict[str, Space] = {}
    roles = {role: extent for role, extent in extents.items() if role_of(role) == "obs"}
    for role, (low, high, whole) in roles.items():
        key = role.partition(".")[2] or "obs"
        if key == MASK:
            parts[key] = MultiBinary(low.size)
        elif role == "obs" and whole and not low.shape and 0 <= low <= high < MOST_OPTIONS:
            parts[key] = Discrete(int(high) + 1)
        elif low.dtype == np.uint8 and low.ndim >= 2:
            parts[key] = Box(0, 255, low.shape, np.uint8)
        else:
            parts[key] = Box(-np.inf, np.inf, low.shape or (1,))
    return parts["obs"] if list(parts) == ["obs"] else _nested(parts)


def action_space_of(extents: Mapping[str, Extent], span: tuple[float, float] | None) -> Space:
    """Whole numbers are choices, and others lie in the range that the log has.

    With a `span`, that is the range, and whole numbers in a lone action are amounts too.
    """
    parts: dict[str, Space] = {}
    roles = {role: extent for role, extent in extents.items() if role_of(role) == "action"}
    chosen = [
        role
        for role, (low, high, whole) in roles.items()
        if whole and not (span and len(roles) == 1) and (1.0 * high - low).max() < MOST_OPTIONS
    ]
    for role, (low, high, _) in roles.items():
        low, high = low.astype(float), high.astype(float)
        if role in chosen:
            if (mask := extents.get(f"obs.{MASK}")) and len(chosen) == 1 == low.size:
                low = np.minimum(np.maximum(high + 1 - mask.low.size, 0), low)
                high = np.maximum(low + mask.low.size - 1, high)
            parts[role.partition(".")[2]] = _choices(low, high, low.shape if low.size > 1 else ())
        else:
            low, high = (np.atleast_1d(end).astype(np.float32) for end in (low, high))
            parts[role.partition(".")[2]] = Box(*span, low.shape) if span else Box(low, high)
    return parts[""] if list(parts) == [""] else _nested(parts)


def widened(space: Space, extents: Mapping[str, Extent]) -> Space:
    """An action space of the same form, that also holds the logged actions."""
    parts = dict(simple_spaces(space))

    def wider(path: Path) -> Space:
        part, extent = (
            parts[path],
            extents.get(_matching(role_for("action", dotted(path)), extents)),
        )
        if extent is None or extent.low.size != math.prod(part.shape or ()):
            return part
        low, high = (end.reshape(part.shape) for end in extent[:2])
        low, high = np.minimum(bounds(part)[0], low), np.maximum(bounds(part)[1], high)
        if choices(part):
            return _choices(low, high, part.shape) if (high - low).max() < MOST_OPTIONS else part
        return Box(low.astype(part.dtype), high.astype(part.dtype), dtype=part.dtype)

    return _rebuilt(space, wider)


def encoder(episodes: Episodes, spec: Spec) -> Callable[[int, int], Trajectory]:
    """What reads these episodes as steps of a task, once they are found to fit it."""
    observed = dict(_roles(episodes, "obs", spec.obs.space).values())
    fields = dict(zip((field.name for field in spec.obs.fields), observed.items(), strict=True))
    acted = _roles(episodes, "action", spec.actions.space)

    def encode(rows: Columns) -> Trajectory:
        def part(role: str, space: Simple) -> np.ndarray:
            return rows[role].reshape(len(rows[ROW]), *space.shape or ())

        obs, next_obs = (
            spec.obs.encode_fields({n: part(at + role, s) for n, (role, s) in fields.items()})
            for at in ("", "next_")
        )
        action = spec.actions.encode(assemble(spec.actions.space, lambda p: part(*acted[p])))
        extras = {name: rows[name] for name in (EPISODE, TIME, LAST, OPEN)}
        if "log_prob" in rows:
            extras["log_prob"] = rows["log_prob"].astype(np.float32)
        rest = rows["reward"], next_obs, rows["terminated"], rows["truncated"], rows["first"]
        return Trajectory(obs, action, *rest, np.zeros((len(rows[ROW]), 0), np.float32), extras)

    for role, space in [*observed.items(), *acted.values()]:
        _require_inside(episodes, role, space)
    if spec.obs.masks:
        starts = np.cumsum(spec.actions.sizes) - spec.actions.sizes
        for rows in _scan(episodes):
            steps = encode(rows)
            legal = np.take_along_axis(spec.mask(steps.obs), steps.action.discrete + starts, 1)
            role = next(role for role, space in acted.values() if choices(space))
            _refuse(episodes, rows, role, ~legal.all(1), "an action that the mask allows")
    if "log_prob" in episodes.extents and not spec.actions.dimensions:
        for rows in _scan(episodes) if episodes.extents["log_prob"].high > 1e-6 else ():
            rows["action_prob"] = np.exp(rows["log_prob"]).round(9)
            _refuse(episodes, rows, "action_prob", rows["log_prob"] > 1e-6, "at most 1")
    return lambda start, stop: encode(episodes.read(start, stop))


def _roles(episodes: Episodes, base: str, space: Space) -> dict[Path, tuple[str, Simple]]:
    """For each simple space, its column."""
    found = {}
    for path, part in simple_spaces(space):
        role = _matching(role_for(base, dotted(path)), episodes.extents)
        if role not in episodes.extents:
            there = ", ".join(name for name in episodes.extents if role_of(name) == base)
            raise DataError(
                f"The task needs {role}, but {episodes.source.label} has {there}. Name its "
                f"columns with --column {role}=NAME."
            )
        shape, needed = episodes.extents[role].low.shape, part.shape or ()
        if math.prod(shape) != math.prod(needed) or (
            len(shape) > 1 < len(needed) and shape != needed
        ):
            raise DataError(
                f"In {episodes.source.label}, {role} has the shape {shape}, but the task needs "
                f"{needed}. Use a log of this task, with the same wrappers and frame_stack."
            )
        found[path] = role, part
    return found


def _matching(role: str, roles: Mapping[str, Any]) -> str:
    return role if role in roles else next((r for r in roles if r.lower() == role.lower()), role)


def _require_inside(episodes: Episodes, role: str, space: Simple) -> None:
    """Observed amounts may leave their bounds, as they may in a simulator."""
    whole, extent = np.dtype(space.dtype).kind != "f", episodes.extents[role]
    if role_of(role) == "obs" and not whole:
        return
    low, high = (np.ravel(end).astype(float) for end in bounds(space))
    slack = 0 if whole else ROUNDING * np.nan_to_num(high - low, posinf=1)

    def outside(x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), -1).astype(float if whole else space.dtype)
        return (x < low - slack) | (x > high + slack) | (whole & (x != np.rint(x)))

    if outside(np.stack(extent[:2])).any() or (whole and not extent.whole):
        needed = f"a value in {' '.join(str(space).split())}"
        for rows in _scan(episodes):
            _refuse(episodes, rows, role, outside(rows[role]), needed)
        for rows in _scan(episodes):
            _refuse(episodes, rows, f"next_{role}", outside(rows[f"next_{role}"]), needed)


def _scan(episodes: Episodes) -> Iterator[Columns]:
    size = max(SCANNED_BYTES // episodes.layout.itemsize, 1)
    return (episodes.read(start, start + size) for start in range(0, len(episodes), size))


def _refuse(episodes: Episodes, rows: Columns, role: str, bad: Any, needed: str) -> None:
    for at, element in np.argwhere(bad.reshape(len(bad), -1))[:1]:
        value = rows[role][at].ravel()[element]
        raise episodes.source.bad(rows[ROW][at], role, element, value, needed)


def _choices(low: np.ndarray, high: np.ndarray, shape: Any) -> Space:
    start, count = (np.reshape(x, shape).astype(np.int64) for x in (low, high - low + 1))
    return MultiDiscrete(count, start=start) if shape else Discrete(int(count), start=int(start))


def _nested(parts: Mapping[str, Space]) -> Space:
    """From dotted keys. Those that count from 0 are a Tuple's."""
    tops: dict[str, dict[str, Space]] = {}
    for key, part in parts.items():
        top, _, rest = key.partition(".")
        tops.setdefault(top or "action", {})[rest] = part
    spaces = {top: inner[""] if "" in inner else _nested(inner) for top, inner in tops.items()}
    if spaces.keys() == set(map(str, range(len(spaces)))):
        return Tuple([spaces[str(index)] for index in range(len(spaces))])
    return Dict(spaces)


def _rebuilt(space: Space, simple: Callable[[Path], Space], path: Path = ()) -> Space:
    inner = partial(_rebuilt, simple=simple)
    if isinstance(space, Dict):
        return Dict([(key, inner(x, path=(*path, key))) for key, x in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([inner(x, path=(*path, i)) for i, x in enumerate(space.spaces)])
    return simple(path)
