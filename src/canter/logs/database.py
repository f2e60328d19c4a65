"""Queries in DuckDB. A user's text reaches one only as the value of a variable."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from canter.logs.source import library

LEAST_BYTES = 2**26  # for each thread; with less, DuckDB cannot hold its own buffers


@contextmanager
def database(variables: Mapping[str, Any], memory: float = 0) -> Iterator[Any]:
    """One that downloads no extension, and spills to a temporary folder beyond `memory` bytes."""
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
            "temp_directory": folder,
        }
        if memory:
            memory = max(memory, LEAST_BYTES)
            threads = min(int(memory // LEAST_BYTES), os.cpu_count() or 1)
            config |= {"memory_limit": f"{memory:.0f}B", "threads": threads}
        with closing(library("duckdb").connect(config=config)) as connection:
            connection.execute("set enable_progress_bar = false")
            for name, value in variables.items():  # a query with parameters would not stream
                connection.execute(f"set variable {name} = ?", [value])
            yield connection


def literal_path(path: Path) -> str:
    """A pattern that matches this local file alone."""
    return re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute()))
