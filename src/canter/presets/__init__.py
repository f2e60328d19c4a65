"""Tuned settings: one TOML file for each method.

A table is named after an environment or a family of them, or "any", then perhaps a variant, as
in "CoinRun-v0 paper". `like` names a table whose settings it starts from.
"""

import tomllib
from importlib.resources import files
from typing import Any

from canter.core.device import choose_device
from canter.core.errors import unknown
from canter.envs.protocols import family_of


def presets(method: str) -> dict[str, dict[str, Any]]:
    """A method's presets, by name."""
    file = files(__name__) / f"{method}.toml"
    tables = tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    for name, table in tables.items():
        tables[name] = tables.get(table.pop("like", None), {}) | table
    return tables


def preset_for(method: str, env: str, variant: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The named variant for an environment, or else the one that suits the `given` settings."""
    variants = {}
    for subject in ("any", family_of(env), env.rpartition(":")[2].strip().removeprefix("canter/")):
        for name, table in presets(method).items():
            if name.split()[0] == subject:
                variants[name.partition(" ")[2] or "cpu"] = table
    if variant is None:
        view, device = str(given.get("env_kwargs.view")).lower(), str(given.get("device", "auto"))
        if view not in variants and "gpu" in variants:
            view = "cpu" if choose_device(device, lambda: True).platform == "cpu" else "gpu"
        return variants.get(view, variants.get("cpu", {}))
    if variant not in variants:
        raise unknown(f"preset of {method} for {env}:", variant, [*variants, "no"])
    return variants[variant]
