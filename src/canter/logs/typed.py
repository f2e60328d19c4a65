"""Tables whose columns have types: Parquet files and data frames."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.logs.database import database, literal_path
from canter.logs.source import MANIFEST, library, reading, spec_in
from canter.logs.tables import Column, Table

NUMERIC = {"boolean", "float", "double", "tinyint", "smallint", "integer", "bigint"}
NUMERIC |= {"utinyint", "usmallint", "uinteger", "ubigint"}


class Parquet(Table):
    """One file, or the parts of one table."""

    kind, scan = "Parquet", "read_parquet(getvariable('paths'), hive_partitioning = false)"

    def __init__(self, label: str, paths: Sequence[Path], mapping: Mapping[str, Any]) -> None:
        self.label, self.notes, self.variables = label, [], {"paths": [*map(literal_path, paths)]}
        query = "select value from parquet_kv_metadata(getvariable('paths')) where key = ?::blob"
        with reading(label, self.kind), database(self.variables) as connection:
            stored = connection.execute(query, [MANIFEST]).fetchone()
            columns = _columns(connection, self.scan)
        self.spec = stored and spec_in(stored[0], label)
        self.prepare(columns, mapping)


class Frame(Table):
    """One of pandas, Polars or Arrow."""

    kind, scan = "a table", "frame"

    def __init__(self, frame: Any, mapping: Mapping[str, Any]) -> None:
        self.label, self.notes = "the table", []
        with reading(self.label, self.kind):
            self.variables = {"frame": library("pyarrow").table(frame)}
            with database(self.variables) as connection:
                columns = _columns(connection, self.scan)
        self.prepare(columns, mapping)


def _columns(connection: Any, scan: str) -> list[Column]:
    about = enumerate(connection.execute(f"from {scan} limit 0").description, 1)
    return [leaf for i, (name, kind, *_) in about for leaf in _leaves(name, f"#{i}", kind)]


def _leaves(name: str, sql: str, kind: Any) -> Iterator[Column]:
    if kind.id == "struct":
        for index, (key, part) in enumerate(kind.children, 1):
            yield from _leaves(f"{name}/{key}", f"struct_extract_at({sql}, {index})", part)
        return
    depth = 0
    while kind.id == "list":
        depth, kind = depth + 1, kind.children[0][1]
    yield Column(name, sql, depth) if kind.id in NUMERIC else Column(name, f"{sql}::varchar")
