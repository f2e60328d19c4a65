"""Tuned settings: one TOML file for each method, with a table for each environment."""

import tomllib
from importlib.resources import files
from typing import Any


def presets(method: str) -> dict[str, dict[str, Any]]:
    """A method's presets, by environment id."""
    file = files(__name__) / f"{method}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
