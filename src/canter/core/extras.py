"""Optional packages, which load when they are first needed."""

from importlib import import_module
from typing import Any

from canter.core.errors import SettingError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingError(
            f"{module} cannot be imported ({error}). In canter's folder: pip install '.[{extra}]'"
        ) from None
