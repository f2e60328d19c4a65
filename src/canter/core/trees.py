"""Pytrees as batches of rows, and as named arrays, which is how they are stored."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np


def rows_of(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def joined(parts: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *rows: np.concatenate(rows), *parts) if parts[1:] else parts[0]


def named(tree: Any) -> dict[str, Any]:
    """The leaves of `tree`, each under its dotted path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def filled(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """`tree`, with each leaf that `arrays` names replaced."""
    leaves = [arrays.get(name, leaf) for name, leaf in named(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def mismatch(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    """The first way in which the `found` arrays do not fit the `expected` ones."""
    for name, leaf in expected.items():
        if name not in found:
            return f"it has no {name}"
        if found[name].shape != leaf.shape:
            return f"its {name} has shape {found[name].shape}, where {leaf.shape} is needed"
    extra = [name for name in found if name not in expected]
    return f"it has {extra[0]}, for which there is no place" if extra else None
