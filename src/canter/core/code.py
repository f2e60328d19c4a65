"""References to the user's code, written `module:name`.

A file may name code, but canter imports it only if the user has passed that same reference from
the same folder before, or confirms it. So a run from a stranger runs nothing by being opened.
"""

import hashlib
import importlib
import os
import sys
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from canter.core.errors import SettingError, unknown

CODE = "$code"  # the key under which a JSON file holds a reference


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "canter"


def reference(thing: Any) -> str:
    """`module:name` if that finds `thing` again, or else a description in angle brackets."""
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    with suppress(AttributeError, KeyError):
        if reduce(getattr, name.split("."), sys.modules[module]) is thing:
            return f"{module}:{name}"
    return f"<{name.rpartition('.')[2].strip('<>') or type(thing).__name__}>"


def resolve(text: str) -> Any:
    """Import `module:name`, looking in the current folder too."""
    module_name, _, name = text.partition(":")
    module = import_from_here(module_name.removesuffix(".py"))
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        remedy = f"Define it in {module_name}."
        raise unknown(f"name in module {module_name}:", name, dir(module), remedy) from None


def import_from_here(module: str) -> Any:
    if not all(part.isidentifier() for part in module.split(".")):
        raise SettingError(f"{module!r} is not a module name. Write package.module:name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SettingError(
            f"Cannot import {module}: {error}. Install it, or run from the folder that holds it."
        ) from None


def remember(data: Any) -> None:
    """Note that the user passed, from the current folder, each reference in some JSON data."""
    if isinstance(data, dict) and CODE in data:
        with suppress(OSError):  # with a read-only home, the user is asked to confirm instead
            _receipt(data[CODE]).parent.mkdir(parents=True, exist_ok=True)
            _receipt(data[CODE]).touch()
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            remember(item)


def require_trust(text: str, setting: str, trust: bool, kind: str = "the code") -> None:
    """Refuse a reference from a file, unless the user has passed it before or confirms it now."""
    if text.startswith("<"):
        raise SettingError(
            f"This run's {setting} was {text}, which cannot be imported by name. "
            f"Pass it again in Python, as {setting}=..."
        )
    if not (trust or _receipt(text).exists()):
        raise SettingError(
            f"This run's {setting} is {kind} {text!r}, which you have not used from this folder. "
            f"If you trust it, confirm with --trust (in Python, trust=True or {setting}=...)."
        )


def _receipt(text: str) -> Path:
    digest = hashlib.sha256(os.fsencode(f"{Path.cwd()}\0{text}")).hexdigest()
    return cache_folder() / "trusted" / digest
