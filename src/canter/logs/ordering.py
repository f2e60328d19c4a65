"""A source's rows, checked, and in the order of their episodes and steps.

Episodes go by the length of their names and then by the names, which puts numbers in order.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.core.errors import DataError
from canter.logs.columns import MASKS, role_of
from canter.logs.database import database
from canter.logs.source import Source, library, reading
from canter.replay.store import Columns, Store

ROW, NEW = "$row", "$new"  # its number in the file; whether its episode is not the last row's
KNOWN = "$known"  # whether the file gives its successor
CHUNKS_IN_MEMORY = 32


class Unordered(Exception):
    """The file's own order will not do."""


def in_file_order(source: Source, memory: float) -> Iterator[Columns]:
    return _marked(_checked(source, memory))


def in_sorted_order(source: Source, memory: float) -> Iterator[Columns]:
    return _marked(_sorted(source, memory))


def _checked(source: Source, memory: float) -> Iterator[tuple[Any, Columns]]:
    """The names of the episodes, if there are any, and the other columns."""
    row = 0
    for chunk in source.chunks(memory / CHUNKS_IN_MEMORY):
        names = chunk.pop("episode", None)
        if names is not None:
            names = library("pyarrow").array(names) if isinstance(names, np.ndarray) else names
            if names.null_count:
                at = row + names.is_null().index(True).as_py()
                raise source.bad(at, "episode", 0, "", "a name or a number")
            names = names.cast("string")
        columns = {role: _valid(source, role, values, row) for role, values in chunk.items()}
        count = len(next(iter(columns.values())))
        yield (
            names,
            columns | _successors(source, columns, row) | {ROW: np.arange(row, row + count)},
        )
        row += count


def _valid(source: Source, role: str, given: np.ndarray, row: int) -> np.ndarray:
    """A column in the type that it is kept in. Only a successor can be missing, as a whole."""
    values, flags = given, role in ("terminated", "truncated", *MASKS)
    if role == "reward" or (role_of(role).endswith("obs") and values.dtype.kind == "f"):
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
    elif role in ("step", "action_prob"):
        values = values.astype(float, copy=False)
    if flags:
        good, needed = (values == 0) | (values == 1), "true or false"
    elif role == "action_prob":
        good, needed = np.isfinite(values) & (values > 0), "a probability above 0"
    else:
        good, needed = np.isfinite(values), "a finite number"
    if not good.all():
        good = good.reshape(len(good), -1)
        if role_of(role) == "next_obs":
            good |= np.isnan(values).reshape(good.shape).all(1, keepdims=True)
        for at, element in np.argwhere(~good)[:1]:
            raise source.bad(row + at, role, element, given[at].ravel()[element], needed)
    if role_of(role) == "next_obs" and values.dtype.kind == "f":
        return values
    return values.astype(bool) if flags else values


def _successors(source: Source, columns: Columns, row: int) -> Columns:
    """In the form of the observations, and which rows have them. Masks need not be given."""
    given = {name[5:]: x for name, x in columns.items() if role_of(name) == "next_obs"}
    observed = {role: x for role, x in columns.items() if role_of(role) == "obs"}
    known, typed = np.full(len(next(iter(observed.values()))), bool(given)), {}
    for role in {*given, *(observed.keys() - MASKS.keys() if given else ())}:
        now, after = observed.get(role, known[:0]), given.get(role, known[:0])
        if now.size != after.size:
            raise DataError(
                f"In {source.label}, {role} has {now.size // len(known)} numbers and next_{role} "
                f"has {after.size // len(known)}. Make them alike, or say --column next_obs=none."
            )
        flat = after.reshape(len(after), -1)
        known &= ~(missing := np.isnan(flat[:, :1]))[:, 0]
        with np.errstate(invalid="ignore"):
            cast = flat.astype(now.dtype, copy=False)
        for at, element in np.argwhere((cast != flat) & ~missing)[:1] if cast is not flat else ():
            needed = f"a {now.dtype}, as in {role}"
            raise source.bad(row + at, f"next_{role}", element, flat[at, element], needed)
        typed[f"next_{role}"] = cast.reshape(now.shape)
    return dict(sorted(typed.items())) | {KNOWN: known}


def _marked(chunks: Iterator[tuple[Any, Columns]]) -> Iterator[Columns]:
    arrow, compute = library("pyarrow"), library("pyarrow.compute")
    name, step = arrow.array([""]), -np.inf  # of the row before
    for names, columns in chunks:
        new = np.zeros(len(columns[ROW]), bool)
        if names is not None:
            before = arrow.concat_arrays([name, names[:-1]])
            new, name = np.array(compute.not_equal(before, names)), names[-1:]
            old, now = before.filter(new), names.filter(new)
            growth = np.array(compute.utf8_length(now)) - np.array(compute.utf8_length(old))
            if ((growth < 0) | ((growth == 0) & np.array(compute.less(now, old)))).any():
                raise Unordered
        if "step" in columns:
            if (~new & (np.diff(columns["step"], prepend=step) < 0)).any():
                raise Unordered
            step = columns["step"][-1]
        yield columns | {NEW: new}


def _sorted(source: Source, memory: float) -> Iterator[tuple[Any, Columns]]:
    """DuckDB sorts the keys, beyond memory if need be, while the rows wait on disk."""
    arrow, store = library("pyarrow"), Store()
    with reading(source.label, "a table to sort"), database({}, 0.6 * memory) as connection:
        connection.execute("create temp table keys (name text, step double, row bigint)")
        for names, columns in _checked(source, memory):
            store.append(columns)
            keys = [names, columns.get("step", columns[ROW]), columns[ROW]]
            connection.from_arrow(arrow.table(keys, names=[*"abc"])).insert_into("keys")
        ordered = connection.sql(
            "select name, row from keys order by length(name), name, step, row"
        )
        size = max(int(2 * memory / CHUNKS_IN_MEMORY / store.layout.itemsize), 1)
        for names, rows in ordered.to_arrow_reader(size):
            yield names, store.take(rows.to_numpy())
