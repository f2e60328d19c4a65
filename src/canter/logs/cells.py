"""Numbers and lists as people write them in cells, and SQL that reads them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

TRUE = "('true', 'yes', 't', 'y', 'wahr', 'vrai', 'verdadero')"
FALSE = "('false', 'no', 'f', 'n', 'falsch', 'faux', 'falso')"
NUMBER = re.compile(r"[-+\u2212]?[\d.,\xa0\u202f]+(e[-+]?\d+)?", re.I)
SEPARATORS = r"[\s,;\[\]()]+"
PAIR = re.compile(r"-?(0|[1-9]\d*),(0|[1-9]\d*)")  # two whole numbers, or one with a decimal comma


def grouped(thousands: str, mark: str) -> str:
    """The pattern of a number such as 1,234.5."""
    return rf"[-+]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(\{mark}\d*)?".replace(r"\,", ",")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of most cells which can be read in one way only, if there are any."""
    counts = {".": 0, ",": 0}
    for cell in filter(NUMBER.fullmatch, cells):
        marks = re.findall("[.,]", cell)
        if marks and (len(set(marks)) > 1 or not re.fullmatch(grouped(marks[0], "."), cell)):
            counts[marks[-1]] += 1
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def is_list(cell: str, bare: bool) -> bool:
    if cell.startswith(("[", "(")) or not bare:
        return cell.startswith(("[", "("))
    items = re.split(SEPARATORS, cell)
    is_number = re.fullmatch(
        rf"-?\d*,\d+(e.*)?|{grouped(',', '.')}|{grouped('.', ',')}", cell, re.I
    )
    return len(items) > 1 and all(map(NUMBER.fullmatch, items)) and not is_number


def shape_of(cell: str) -> tuple[int, ...]:
    """That of a list, which is flat unless it is JSON."""
    with suppress(ValueError, RecursionError):
        if shape := np.shape(json.loads(cell)):
            return shape
    between = r"[\s;\[\]()]+" if ";" in cell else SEPARATORS
    return (sum(map(bool, re.split(between, cell))),)


def macros(mark: str | None) -> str:
    """Functions of a cell's text: NULL if it is empty, and infinite if it cannot be read.

    With no known `mark`, 1,234 cannot.
    """
    commas, points = grouped(",", "."), grouped(".", ",")
    ungrouped = {
        ".": f"when regexp_full_match(x, '{commas}') then replace(x, ',', '')",
        ",": f"when regexp_full_match(x, '{points}') then replace(replace(x, '.', ''), ',', '.')",
        None: f"when regexp_full_match(x, '{commas}') then null",
    }[mark]
    plain = "if(contains(x, '.'), null, try_cast(replace(x, ',', '.') as double))"
    return rf"""
        create macro tidy(x) as nullif(trim(x, E' \t\r\n' || chr(160)), '');
        create macro spelled(x) as case
            when x is null then null when lower(x) = 'true' then 1 when lower(x) = 'false' then 0
            else coalesce(
                try_cast(case {ungrouped} else replace(x, ',', '.') end as double), 'inf'::double
            ) end;
        create macro number(x) as coalesce(
            {plain if mark == "," else "try_cast(x as double)"},
            spelled(translate(tidy(x), chr(8722) || chr(160) || chr(8239), '-'))
        );
        create macro flag(x) as coalesce(try_cast(x as double), case
            when lower(tidy(x)) in {TRUE} then 1 when lower(tidy(x)) in {FALSE} then 0
            else number(x) end);
        create macro items(x) as regexp_extract_all(
            if(contains(x, ';'), replace(x, ',', '.'), x), '[^\s,;"\[\]()]+'
        );
        create macro numbers(x) as list_transform(
            items(tidy(x)), lambda item: coalesce(try_cast(item as double), flag(item))
        );
        create macro moment(x) as coalesce(
            try_cast(x as double), epoch(try_cast(tidy(x) as timestamp)), number(x)
        );
    """
