"""Queries in DuckDB. A user's text reaches one only as the value of a variable."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from canter.logs.source import library

LEAST_BYTES = 2**27  # with less, DuckDB cannot hold its own buffers
SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Each thread holds a part of a file, and two keep up with the one that takes their rows.
    "threads": 2,
    "read_ahead_depth": 0,
    "enable_external_file_cache": False,
    "allocator_flush_threshold": "8MB",
    "allocator_bulk_deallocation_flush_threshold": "8MB",
}


@contextmanager
def database(variables: Mapping[str, Any], memory: float = 0) -> Iterator[Any]:
    """One that downloads no extension, and spills to a temporary folder beyond `memory` bytes."""
    with tempfile.TemporaryDirectory() as folder:
        limit = {"memory_limit": f"{max(memory, LEAST_BYTES):.0f}B"} if memory else {}
        config = SETTINGS | limit | {"temp_directory": folder}
        with closing(library("duckdb").connect(config=config)) as connection:
            connection.execute("set enable_progress_bar = false")
            for name, value in variables.items():  # a query with parameters would not stream
                if is_frame(value):
                    connection.register(name, value)
                else:
                    connection.execute(f"set variable {name} = ?", [value])
            yield connection


def is_frame(value: Any) -> bool:
    return hasattr(value, "__arrow_c_stream__")


def literal_path(path: Path) -> str:
    """A pattern that matches this local file alone."""
    return re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute()))
