"""Finding what must cross between processes, by tracing the functions that they run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.errors import UnexpectedTracerError
from jax.interpreters.partial_eval import dce_jaxpr

from canter.core.errors import SettingError
from canter.ops.pooling import Peers, among

UNPOOLED = (
    "Here actors keep their steps, and send only gradients and statistics. This method or one of "
    "its add-ons needs more than that. Leave it out, or use PPO or IMPALA."
)


def read_by(function: Callable[..., Any], first: Any, *rest: Any) -> list[int]:
    """The leaves of its first argument that a function's result depends on."""
    try:
        traced = jax.jit(function).trace(first, *rest)
    except UnexpectedTracerError:  # from a tape that was written inside a loop
        raise SettingError(UNPOOLED) from None
    jaxpr = traced.jaxpr
    if len(jaxpr.invars) - len(jaxpr.consts) > len(jax.tree.leaves((first, rest))):
        raise SettingError(UNPOOLED)  # JAX can make such a value a further input
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    used = used[len(used) - len(jax.tree.leaves((first, rest))) :]
    return [place for place in range(len(jax.tree.leaves(first))) if used[place]]


def padded(shapes: Any, places: Sequence[int], leaves: Sequence[Any]) -> Any:
    """A traced tree from some of its leaves. The rest are zeros, which nothing may read."""
    given, (blank, structure) = dict(zip(places, leaves, strict=True)), jax.tree.flatten(shapes)
    whole = [given[i] if i in given else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(blank)]
    return jax.tree.unflatten(structure, whole)


@contextmanager
def taping() -> Iterator[list[Any]]:
    """Keep the leaves of all that is pooled: gradients, and the statistics of a batch."""
    tape: list[Any] = []

    def keep(tree: Any) -> Any:
        tape.extend(jax.tree.leaves(tree))
        return tree

    with among(Peers(mean=keep)):
        yield tape


@contextmanager
def playing(tape: Sequence[Any]) -> Iterator[None]:
    """Take those from a tape. The same code then does the same, with no need of the batch."""
    leaves = iter(tape)
    with among(Peers(mean=lambda tree: jax.tree.map(lambda _: next(leaves), tree))):
        yield


def require_taped(function: Callable[..., Any], rollout: Any, *rest: Any) -> None:
    """Refuse a function that plays a tape and still reads its rollout."""
    if read_by(function, rollout, *rest):
        raise SettingError(UNPOOLED)
