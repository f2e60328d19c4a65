"""One policy's scores over the values of an environment's arguments."""

import csv
import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.analysis.scores import Score
from canter.core.errors import SettingError
from canter.core.parsing import coerce, literal, split_items
from canter.core.settings import Count

MOST_POINTS = 10_000
Row = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """`scores[i]` is of the environment that was given `points[i]`."""

    points: list[dict[str, Any]]
    scores: list[Score]

    @property
    def rows(self) -> list[Row]:
        pairs = zip(self.points, self.scores, strict=True)
        return [row_of(point, score.to_json()) for point, score in pairs]

    def __str__(self) -> str:
        return as_text(self.rows)


def points_of(over: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination. Values are a list, or text: `1,2,5`, or `FIRST:LAST:COUNT`."""
    values = [_values(name, given) for name, given in over.items()]
    if not values or not 0 < math.prod(map(len, values)) <= MOST_POINTS:
        raise SettingError(f"A sweep takes 1 to {MOST_POINTS:,} points, as in g=2,10 or g=2:20:7.")
    return [dict(zip(over, point, strict=True)) for point in itertools.product(*values)]


def _values(name: str, given: Any) -> list[Any]:
    if not isinstance(given, str):
        each = given if isinstance(given, Iterable) else [given]
        return [x.item() if getattr(x, "shape", None) == () else x for x in each]
    ends = [literal(part) for part in given.split(":")]
    if len(ends) == 1 or not all(isinstance(end, int | float) for end in ends):
        return [literal(item) for item in split_items(given)]
    if len(ends) != 3:
        raise SettingError(f"Write the range of {name} as FIRST:LAST:COUNT, not {given}.")
    count = min(coerce(f"The count of {name}", ends[2], Count), MOST_POINTS + 1)
    spaced = [float(f"{x:.12g}") for x in np.linspace(ends[0], ends[1], count)]
    whole = all(isinstance(end, int) for end in ends) and all(x.is_integer() for x in spaced)
    return list(map(int, spaced)) if whole else spaced


def row_of(point: Mapping[str, Any], score: Mapping[str, Any], prefix: str = "") -> Row:
    """The columns of a `Score.to_json`. An argument with the name of one of them gains `env.`."""
    estimates = {"return": score, **score.get("measures", {})}
    if "success_rate" in score:
        estimates["success"] = {
            "mean": score["success_rate"],
            "interval": score["success_interval"],
        }
    row: Row = {}
    for name, found in estimates.items():
        names = (prefix + name + end for end in ("", "_low", "_high"))
        row |= dict(zip(names, [found["mean"], *found["interval"]], strict=True))
    row |= row_of({}, score["train"], "train_") if "train" in score else {}
    return {f"env.{name}" if name in row else name: x for name, x in point.items()} | row


def as_text(rows: Sequence[Row]) -> str:
    def cell(row: Row, name: str) -> str:
        if f"{name}_low" not in row:
            return str(row.get(name, ""))
        return "{:.5g} ({:.5g} to {:.5g})".format(
            *(row[name + end] for end in ("", "_low", "_high"))
        )

    every = {name: None for row in rows for name in row}
    ends = {name + end for name in every for end in ("_low", "_high")}
    names = [name for name in every if name not in ends]
    return aligned([names, *([cell(row, name) for name in names] for row in rows)])


def aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


def as_csv(rows: Sequence[Row]) -> bytes:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        endless = isinstance(value, float) and not math.isfinite(value)
        return f"'{value}" if risky else "" if endless else value

    names = list({name: None for row in rows for name in row})
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(map(cell, line) for line in lines)
    return text.getvalue().encode()
