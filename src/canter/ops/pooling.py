"""Where work that is split between learners, or between devices, comes together.

Alone, each function here returns its argument. A runner changes that while it traces a program.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Peers(NamedTuple):
    learners: int = 1
    mean: Callable[[Any], Any] = lambda tree: tree
    mesh: Mesh | None = None  # of the devices that one learner has


_peers = ContextVar("peers", default=Peers())  # noqa: B039


@contextmanager
def among(peers: Peers) -> Iterator[None]:
    token = _peers.set(peers)
    try:
        yield
    finally:
        _peers.reset(token)


def pooled[Tree](tree: Tree) -> Tree:
    """The mean over all learners of something that each found in its equal part of a batch."""
    return _peers.get().mean(tree)


def learners() -> int:
    return _peers.get().learners


def spread[Tree](batch: Tree) -> Tree:
    """A batch, [time, lane, ...], with its lanes shared out over the learner's devices."""
    if (mesh := _peers.get().mesh) is None:
        return batch
    lanes = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
    return jax.lax.with_sharding_constraint(batch, lanes)
