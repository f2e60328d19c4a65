"""What a reader of one kind of file provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canter.core.errors import CanterError, DataError
from canter.core.extras import require
from canter.core.spec import Spec
from canter.io.files import Damaged, parse_manifest, stamped

MANIFEST = "canter"  # where a recording keeps its spaces
Chunk = dict[str, Any]


class Source(ABC):
    """Its chunks are in the file's order, and hold an array [row, ...] for each role.

    An empty cell is NaN, and one that is no number is infinite.
    """

    label: str
    notes: list[str]
    spec: Spec | None = None  # if the file has its spaces

    @abstractmethod
    def chunks(self, size: float) -> Iterator[Chunk]:
        """Of about `size` bytes."""

    @abstractmethod
    def place(self, row: int) -> str:
        """How a person finds the row with this number among those of the chunks."""

    def cell(self, row: int, role: str, element: int, value: Any) -> tuple[str, str]:
        """The column of one flat `element` of a role, and what the file has there."""
        return repr(role), str(value)

    def bad(self, row: Any, role: str, element: Any, value: Any, needed: str) -> DataError:
        column, text = self.cell(row := int(row), role, int(element), value)
        found = f"holds {text[:60]!r}" if text.strip() else "is empty"
        return DataError(
            f"In {self.label}, {self.place(row)}, column {column} {found}, where {needed} is "
            "needed. Correct that cell."
        )


def library(module: str) -> Any:
    return require(module, "offline")


@contextmanager
def reading(label: str, kind: str) -> Iterator[None]:
    """Libraries raise errors of every type on a file that is cut off, or is not what it seems."""
    try:
        yield
    except CanterError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise DataError(f"{label} cannot be read as {kind} ({cause}). Save it again.") from None


def manifest_of(spec: Spec) -> str:
    return json.dumps(stamped({"spec": spec.to_json()}))


def spec_in(manifest: str | bytes, label: str) -> Spec:
    try:
        return Spec.from_json(parse_manifest(Path(label), manifest)["spec"])
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(Path(label), error) from None
