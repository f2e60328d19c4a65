"""Costly work on the few rows of a batch that need it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def fill_where(needed: Array, make: Callable[[Array], Any], rows: Any, chunk: int) -> Any:
    """`rows`, with those that are `needed` replaced by `make(their indices)`.

    Shapes must be fixed, so `make` is given `chunk` indices at a time, as often as it takes.
    """
    size, ranks = len(needed), jnp.cumsum(needed, dtype=jnp.int32)
    method = "compare_all" if size * chunk <= 2**16 else "scan_unrolled"

    def fill(turn: Array, rows: Any) -> Any:
        index = jnp.searchsorted(ranks, turn * chunk + 1 + jnp.arange(chunk), method=method)
        made = make(jnp.minimum(index, size - 1))
        return jax.tree.map(
            lambda old, new: old.at[index].set(new.astype(old.dtype), mode="drop"), rows, made
        )

    return jax.lax.fori_loop(0, (ranks[-1] + chunk - 1) // chunk, fill, rows)


def when(needed: Array, change: Callable[[Any], Any], value: Any) -> Any:
    """`change(value)` if it is `needed`. Unlike a cond, it skips the work under `vmap` too."""
    return jax.lax.fori_loop(0, needed.astype(jnp.int32), lambda _, value: change(value), value)
