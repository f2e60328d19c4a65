"""Reading the `info` of a step. Nothing here imports JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.errors import EnvError

Notes = tuple[tuple[str, int], ...]
"""Keys of an info, each with how many numbers it holds."""


def success_in(info: Any, shape: tuple[int, ...]) -> Any:
    """The flag, or the flags, that an info holds under either of the usual names."""
    found: Any = info.get("success", info.get("is_success")) if isinstance(info, dict) else None
    return np.asarray(found) > 0 if _is_number(found) and np.shape(found) == shape else None


def numbers_in(info: Any, notes: Notes, shape: tuple[int, ...], xp: Any = np) -> Any:
    """The numbers under some keys, [*shape, number], with NaN where they are not."""
    return xp.concatenate([_number(info, key, (*shape, size), xp) for key, size in notes], axis=-1)


def width_of(notes: Notes) -> int:
    return sum(size for _, size in notes)


def lacking(notes: Notes) -> EnvError:
    wanted = " and ".join(f"{size} under {key!r}" for key, size in notes)
    return EnvError(
        f"An add-on needs finite numbers in the info of every step ({wanted}), and a step lacks "
        "them. Check the key and its size."
    )


def _number(info: Any, key: str, shape: tuple[int, ...], xp: Any) -> Any:
    head, _, rest = key.partition(".")
    if isinstance(info, Mapping) and key not in info and rest:
        return _number(info.get(head), rest, shape, xp)
    found: Any = info.get(key) if isinstance(info, Mapping) else None
    if not _is_number(found) or np.size(found) != np.prod(shape):
        return xp.full(shape, np.nan)
    # Gymnasium's vector environments flag, under `_key`, the lanes that gave it.
    given = np.asarray(info.get(f"_{key}", True))[..., None] if shape[1:] else True
    return xp.where(given, xp.asarray(found).reshape(shape).astype(float), np.nan)


def _is_number(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, int | float) or kind in "biuf"
