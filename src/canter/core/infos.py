"""Reading the `info` of a step. Nothing here imports JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def success_in(info: Any, shape: tuple[int, ...]) -> Any:
    """The flag, or the flags, that an info holds under either of the usual names."""
    found: Any = info.get("success", info.get("is_success")) if isinstance(info, dict) else None
    return np.asarray(found) > 0 if _is_number(found) and np.shape(found) == shape else None


def numbers_in(info: Any, keys: Sequence[str], shape: tuple[int, ...], xp: Any = np) -> Any:
    """The numbers under some keys, [*shape, key], with NaN where there is none."""
    return xp.stack([_number(info, key, shape, xp) for key in keys], axis=-1)


def _number(info: Any, key: str, shape: tuple[int, ...], xp: Any) -> Any:
    head, _, rest = key.partition(".")
    if isinstance(info, Mapping) and key not in info and rest:
        return _number(info.get(head), rest, shape, xp)
    found: Any = info.get(key) if isinstance(info, Mapping) else None
    if not _is_number(found) or np.size(found) != np.prod(shape):
        return xp.full(shape, np.nan)
    # Gymnasium's vector environments flag, under `_key`, the lanes that gave it.
    given = info.get(f"_{key}", True) if shape else True
    return xp.where(given, xp.asarray(found).reshape(shape).astype(float), np.nan)


def _is_number(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, int | float) or kind in "biuf"
