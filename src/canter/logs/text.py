"""Tables in text: separated values with or without a header, and JSON Lines."""

import csv
import gzip
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any

from canter.core.errors import DataError
from canter.logs.columns import Missing, roles_of
from canter.logs.database import database, literal_path
from canter.logs.source import reading
from canter.logs.tables import Column, Table

SEPARATORS = ",;\t|"
MOST_TITLES = 50  # rows above the header
LONGEST_LINE = 2**24
EASYRL = "obs", "action", "reward", "terminated", "next_obs"
NUMBERS = r"[\s\[(]*[-+.\d][-+\d.,e\s]*[\s\])]*"


class Separated(Table):
    kind = "UTF-8 text with separated values"

    def __init__(self, label: str, path: Path, mapping: Mapping[str, Any]) -> None:
        self.label, self._path, self.notes = label, path, []
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        with reading(label, self.kind):
            self._separator, self._above, names = self._header(mapping)
        cells = [f"c{place}" for place in range(len(names) + 1)]
        self.overflow = f"tidy({cells[-1]})"
        self.variables = {"path": literal_path(path), "separator": self._separator}
        self.scan = rf"""(
            from read_csv(
                getvariable('path'), delim = getvariable('separator'), quote = '"', escape = '"',
                columns = {dict.fromkeys(cells, "varchar")}, header = false, auto_detect = false,
                null_padding = true, strict_mode = false, parallel = false,
                hive_partitioning = false, max_line_size = {LONGEST_LINE},
                buffer_size = {LONGEST_LINE}
            )
            where case when c0 >= '!' then true
                else regexp_matches(concat({", ".join(cells)}), '[^ \t]') end
            offset {self._above}
        )"""
        self.prepare([*map(Column, names, cells, strict=False)], mapping)

    def place(self, row: int) -> str:
        line, _ = next(islice(self._records(self._separator), self._above + row, None), (row, []))
        return f"row {line:,}"

    def _records(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not empty, numbered as a spreadsheet shows them."""
        with _opened(self._path) as file:
            rows = enumerate(csv.reader(file, delimiter=separator), 1)
            yield from ((line, row) for line, row in rows if "".join(row).strip(" \t"))

    def _header(self, mapping: Mapping[str, Any]) -> tuple[str, int, list[str]]:
        """The separator, the count of rows before the first step, and the columns' names."""
        tables = [self._records(separator) for separator in SEPARATORS]
        complaints: list[tuple[int, Missing]] = []
        for above in range(MOST_TITLES):
            for separator, records in zip(SEPARATORS, tables, strict=True):
                line, names = next(records, (0, []))
                headed = any(words > 2 for words, _ in complaints)
                if separator == "\t" and not (mapping or headed) and _is_easyrl(names):
                    self.commas_part_lists = True
                    self.notes.append("It has no header, so it is read as EasyRL's lines.")
                    return separator, above, list(EASYRL)
                try:
                    roles_of(names, mapping, self.label)
                except Missing as error:
                    words = sum(bool(re.search("[^\\W\\de]", name)) for name in names)
                    complaints += [(words, error)] * bool(names)
                else:
                    self.notes += [f"Its header is in row {line}."] * (above > 0)
                    return separator, above + 1, names
        if not complaints:
            raise DataError(f"{self.label} is empty. Give a log of one step or more.")
        raise max(complaints, key=lambda complaint: complaint[0])[1]


class JsonLines(Table):
    """Each value is read as the text of a cell, so that a bad one is found by row and column."""

    kind = "JSON Lines"

    def __init__(self, label: str, path: Path, mapping: Mapping[str, Any]) -> None:
        self.label, self.notes, self._path = label, [], path
        objects = (
            "read_json_objects(getvariable('path'), format = 'auto', hive_partitioning = false)"
        )
        self.variables = {"path": literal_path(path)}
        with reading(label, self.kind), database(self.variables) as connection:
            connection.execute(f"from {objects} limit 1000")
            found = (_paths(json.loads(text)) for (text,) in iter(connection.fetchone, None))
            paths = {path: None for each in found for path in each if path}
        if not paths:
            raise DataError(f"{label} holds no objects. Give one for each step, a line each.")
        keys = [path for path in paths if not any(path == other[:-1] for other in paths)]
        escaped = ([key.replace("~", "~0").replace("/", "~1") for key in path] for path in keys)
        self.variables["keys"] = ["/" + "/".join(path) for path in escaped]
        cells = "json_extract_string(json, getvariable('keys')::varchar[])"
        self.scan = f"(select {cells} as cells from {objects})"
        self.prepare([Column("/".join(k), f"cells[{i}]") for i, k in enumerate(keys, 1)], mapping)

    def place(self, row: int) -> str:
        with _opened(self._path) as file:
            if file.read(1) == "[":
                return super().place(row)
            file.seek(0)
            lines = (number for number, line in enumerate(file, 1) if line.strip())
            return f"row {next(islice(lines, row, None), row + 1):,}"


def _opened(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


def _is_easyrl(row: list[str]) -> bool:
    """A row with a bad cell is one too, or it would be passed over as a title."""
    numbers = sum(bool(re.fullmatch(NUMBERS, cell, re.I)) for cell in row)
    return len(row) >= len(EASYRL) and numbers > 1 and not "".join(row[len(EASYRL) :]).strip()


def _paths(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    yield path
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _paths(item, (*path, key))
