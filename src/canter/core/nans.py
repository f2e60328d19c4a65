"""Finding the operation that a NaN or an infinity comes from.

A program is run again with every intermediate value kept, and the bad output is followed back.
So a NaN that a `where` throws away, or the infinity that masks an action, is never blamed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from canter.core.errors import Diverged
from canter.core.jaxprs import callee, is_jax_own, name_of, reader, scan_parts, source_of


def watching(compiled: Any, program: Any, ignored: Sequence[int]) -> Callable[..., Any]:
    """`compiled`, raising where the first of its outputs that is not finite came from."""

    def call(*args: Any) -> Any:
        results = compiled(*args)
        for place, value in enumerate(jax.tree.leaves(results)):
            if place not in ignored and _badness(value):
                _follow(program, jax.tree.leaves(args), place)
        return results

    return call


def _badness(value: Any) -> int:
    """2 for a NaN, 1 for an infinity."""
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating) or np.isfinite(value).all():
        return 0
    return 2 if np.isnan(value).any() else 1


def _follow(jaxpr: Any, args: Sequence[Any], output: int) -> int | None:
    """Raise at the source of an output. Or else return the argument that it came in by, if any."""
    makers = {var: (eqn, place) for eqn in jaxpr.eqns for place, var in enumerate(eqn.outvars)}
    used = {x: None for eqn in jaxpr.eqns for x in eqn.invars if not isinstance(x, Literal)}
    every = jaxpr.replace(outvars=list(used), debug_info=jaxpr.debug_info.with_unknown_names())
    read = reader(dict(zip(used, _function(ClosedJaxpr(every, jaxpr.consts))(*args), strict=True)))
    var = jaxpr.outvars[output]
    while not isinstance(var, Literal) and var in makers:
        equation, place = makers[var]
        culprit = _through(equation, read(equation.invars), place)
        if culprit is None:
            return None
        var = equation.invars[culprit]
    return next((place for place, arg in enumerate(jaxpr.invars) if arg is var), None)


def _through(equation: Any, args: list[Any], place: int) -> int | None:
    name, params = equation.primitive.name, equation.params
    if (inner := callee(equation)) is not None:
        try:
            return _follow(inner, args, place)
        except Found as found:
            raise Found(equation, found.args[1]) if is_jax_own(inner) else found from None
    if name == "cond":
        culprit = _follow(params["branches"][int(args[0])], args[1:], place)
        return None if culprit is None else culprit + 1
    if name in ("scan", "while"):
        return _through_loop(equation, args, place)
    badness = [_badness(value) for value in args]
    if name == "select_n":
        badness = [0, *(_badness(jnp.where(args[0] == i, x, 0)) for i, x in enumerate(args[1:]))]
    if name == "optimization_barrier":
        return place
    worst = int(np.argmax(badness or [0]))
    if any(badness) and not isinstance(equation.invars[worst], Literal):
        return worst
    raise Found(equation, [_extent(value) for value in args])


def _through_loop(equation: Any, args: list[Any], place: int) -> int | None:
    """Step a loop until the output goes bad, then follow that back through the turns."""
    params, carry = equation.params, list[Any]()
    if equation.primitive.name == "scan":
        body, skipped, (fixed, carried) = params["jaxpr"], 0, scan_parts(equation)
        turns: Any = range(params["length"])[:: -1 if params["reverse"] else 1]
    else:
        body, skipped, fixed = params["body_jaxpr"], params["cond_nconsts"], params["body_nconsts"]
        carried, going = len(args) - skipped - fixed, _function(params["cond_jaxpr"])
        turns = iter(lambda: bool(np.any(going(*args[:skipped], *carry)[0])), False)
    step, own = _function(body), args[skipped:]
    carry, history = own[fixed : fixed + carried], []
    if place < carried and _badness(carry[place]):
        return skipped + fixed + place
    for turn in turns:
        history.append([*own[:fixed], *carry, *(x[turn] for x in own[fixed + carried :])])
        results = step(*history[-1])
        if _badness(results[place]):
            break
        carry = results[:carried]
    else:
        return None
    while history:
        culprit = _follow(body, history.pop(), place)
        if culprit is None or not fixed <= culprit < fixed + carried or not history:
            return None if culprit is None else skipped + culprit
        place = culprit - fixed
    return None


def _function(program: Any) -> Callable[..., list[Any]]:
    return jax.jit(jaxpr_as_fun(program))


def _extent(value: Any) -> str:
    if not jnp.issubdtype(jnp.result_type(value), jnp.number) or not np.size(value):
        return "no numbers"
    low, high = float(np.min(value)), float(np.max(value))
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


class Found(Diverged):
    def __str__(self) -> str:
        equation, extents = self.args
        learning = ", in taking a gradient" * ("jvp(" in str(equation.source_info.name_stack))
        return (
            f"The first NaN or infinity comes from {name_of(equation)}, at "
            f"{source_of(equation)}{learning}. Its inputs hold {'; '.join(extents)}."
        )
