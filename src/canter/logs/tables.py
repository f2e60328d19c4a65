"""Tables through DuckDB: from their columns to arrays of numbers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import DataError
from canter.logs import cells
from canter.logs.columns import MASKS, PARTED, SINGLE, ignored, role_of, roles_of
from canter.logs.database import database
from canter.logs.source import Chunk, Source, library, reading

HEAD_ROWS, HEAD_BYTES = 2048, 2**22  # from which the forms of cells are learned
READERS = {"step": "moment", "terminated": "flag", "truncated": "flag"}


class Column(NamedTuple):
    name: str
    sql: str  # never holds the name
    depth: int | None = None  # of nested lists around its numbers, or None if it is text


class Table(Source):
    """A subclass gives `scan`, a query's FROM clause, and its `variables`."""

    kind: str
    scan: str
    variables: dict[str, Any]
    overflow = "null"  # the cell after a row's last, where there can be one
    commas_part_lists = False

    def prepare(self, columns: Sequence[Column], mapping: Mapping[str, Any]) -> None:
        names = [column.name for column in columns]
        self._columns, self._roles = columns, roles_of(names, mapping, self.label)
        self.notes += ignored(names, self._roles)
        self._used = {place: role for role, group in self._roles.items() for place in group.places}
        head = self._head()
        parted = {place for place, role in self._used.items() if role not in SINGLE}
        self._shapes = {place: self._shape(place, head[place]) for place in sorted(parted)}
        text = {p: head[p] for p, role in self._used.items() if role != "episode"}
        text = {
            p: x for p, x in text.items() if columns[p].depth is None and not self._shapes.get(p)
        }
        pairs = {p for p in parted & text.keys() if self._may_be_pairs(p, text[p])}
        self._mark = cells.decimal_mark(x for p in text.keys() - pairs for x in text[p])
        for place in pairs if self._mark != "," else ():
            if not (self._mark or self.commas_part_lists):
                raise DataError(
                    f"{self.label} has cells such as {text[place][0]!r} in the column "
                    f"{names[place]!r}, which may be one number or two. Write numbers with a "
                    "decimal point, or lists in brackets."
                )
            self._shapes[place] = (2,)
        for role, group in self._roles.items():  # a successor may be missing from the first rows
            like = self._roles.get(role.removeprefix("next_"), group)
            if not any(head[p] for p in group.places) and not (group.vector or like.vector):
                self._shapes[group.places[0]] = self._shapes.get(like.places[0], ())

    def chunks(self, size: float) -> Iterator[Chunk]:
        width = sum(math.prod(self._shapes.get(place, ())) for place in self._used)
        selected = ", ".join([*map(self._converted, self._used), self.overflow])
        with reading(self.label, self.kind), database(self.variables) as connection:
            connection.execute(cells.macros(self._mark))
            rows = connection.sql(f"select {selected} from {self.scan}")
            row = 0
            for batch in rows.to_arrow_reader(max(int(size / 8 / width), 1)):
                *arrays, overflow = batch.columns
                if overflow.null_count < len(overflow):
                    place = self.place(row + overflow.is_valid().index(True).as_py())
                    raise DataError(
                        f"{self.label}, {place} has more cells than the header. Put quotes "
                        "around cells that hold the separator."
                    )
                read = dict(zip(self._used, arrays, strict=True))
                yield {role: self._joined(role, read, row) for role in self._roles}
                row += len(batch)

    def place(self, row: int) -> str:
        return f"row {row + 1:,}"

    def cell(self, row: int, role: str, element: int, value: Any) -> tuple[str, str]:
        places = self._roles[role].places
        ends = np.cumsum([math.prod(self._shapes.get(place, ())) for place in places])
        column = self._columns[places[ends.searchsorted(element, "right")]]
        query = f"select {column.sql}::varchar from {self.scan} limit 1 offset {int(row)}"
        with database(self.variables) as connection:
            (text,) = connection.execute(query).fetchone()
        return repr(column.name), text or ""

    def _head(self) -> dict[int, list[Any]]:
        """The first cells of each column that are not empty."""
        head: dict[int, list[Any]] = {place: [] for place in self._used}
        selected = ", ".join(self._columns[place].sql for place in head)
        with reading(self.label, self.kind), database(self.variables) as connection:
            rows = connection.sql(f"select {selected} from {self.scan}")
            batch = next(iter(rows.to_arrow_reader(HEAD_ROWS)), None)
        if not batch:
            raise DataError(f"{self.label} has no rows. Give a log of one step or more.")
        batch = batch[: max(len(batch) * HEAD_BYTES // batch.nbytes, 1)]
        for place, array in zip(head, batch.columns, strict=True):
            if self._columns[place].depth is None:
                head[place] = [*filter(None, map(str.strip, array.drop_null().to_pylist()))]
            else:
                head[place] = array.drop_null()[:5].to_pylist()
        return head

    def _shape(self, place: int, head: list[Any]) -> tuple[int, ...]:
        """That of most of a column's first cells."""
        if self._columns[place].depth is not None:
            with reading(self.label, self.kind):
                shapes = [np.shape(cell) for cell in head]
        else:
            always = self.commas_part_lists or self._used[place] in MASKS
            bare = not self._roles[self._used[place]].vector  # whether a list needs no brackets
            lists = ((x, cells.is_list(x, bare) or (always and "," in x)) for x in head[:50])
            shapes = [cells.shape_of(x) if is_list else () for x, is_list in lists]
        return Counter(shapes or [()]).most_common(1)[0][0]

    def _may_be_pairs(self, place: int, head: list[str]) -> bool:
        alone = not self._roles[self._used[place]].vector
        return alone and bool(head) and all(map(cells.PAIR.fullmatch, head))

    def _converted(self, place: int) -> str:
        (_, sql, depth), role = self._columns[place], self._used[place]
        if role == "episode":
            return f"tidy({sql}::varchar)"
        if depth is not None and (not depth or role_of(role) in PARTED):
            return "flatten(" * (depth - 1) + sql + ")" * (depth - 1)
        reader = "flag" if role in MASKS else READERS.get(role, "number")
        return f"{'numbers' if self._shapes.get(place) else reader}({sql}::varchar)"

    def _joined(self, role: str, read: Mapping[int, Any], row: int) -> Any:
        places, vector = self._roles[role]
        if role == "episode":
            return read[places[0]]
        parts = [self._numbers(place, read[place], row) for place in places]
        return np.column_stack([x.reshape(len(x), -1) for x in parts]) if vector else parts[0]

    def _numbers(self, place: int, array: Any, row: int) -> np.ndarray:
        shape, role = self._shapes.get(place, ()), self._used[place]
        if not library("pyarrow").types.is_list(array.type):
            return _plain(array)
        there, size = np.array(array.is_valid()), math.prod(shape)
        for at in np.flatnonzero(there & (_plain(array.value_lengths()) != size))[:1]:
            before = self._roles[role].places[: self._roles[role].places.index(place)]
            element = sum(math.prod(self._shapes[p]) for p in before)
            raise self.bad(row + at, role, element, None, f"a list of {size} numbers")
        values = _plain(array.flatten()).reshape(there.sum(), *shape)
        if there.all():
            return values
        whole = np.full((len(array), *shape), np.nan, np.result_type(values, np.float32))
        whole[there] = values
        return whole


def _plain(array: Any) -> np.ndarray:
    return (array.cast("float64", safe=False) if array.null_count else array).to_numpy(False)
