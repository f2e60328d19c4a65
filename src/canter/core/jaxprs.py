"""Reading JAX's traced programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}


def callee(equation: Any) -> Any:
    """The program that an equation calls once, with its own arguments, or else None."""
    if equation.primitive.name not in CALLS:
        return None
    params = equation.params
    return params.get("jaxpr") or params.get("call_jaxpr") or next(jaxprs_in_params(params))


def reader(values: dict[Any, Any]) -> Callable[[Sequence[Any]], list[Any]]:
    return lambda atoms: [x.val if isinstance(x, Literal) else values[x] for x in atoms]


def scan_parts(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many are carried. The rest are scanned."""
    body = equation.params["jaxpr"]

    def whole(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.outvars)
    return whole(equation.invars, body.invars) - carried, carried


def fingerprint(jaxpr: Any) -> tuple[Any, ...]:
    """Equal only for programs that compute the same. Inner ones must be the very same objects."""
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    places = {var: place for place, var in enumerate(made)}

    def content(value: Any) -> bytes:
        is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()

    def uses(atoms: Sequence[Any]) -> list[Any]:
        return [(x.aval, content(x.val) if isinstance(x, Literal) else places[x]) for x in atoms]

    steps = [(eqn.primitive, eqn.params, uses(eqn.invars)) for eqn in jaxpr.eqns]
    return uses(jaxpr.invars), steps, uses(jaxpr.outvars), list(map(content, jaxpr.consts))


def is_jax_own(program: Any) -> bool:
    """JAX's own functions do not know which of a user's lines called them."""
    return f"{jax.__path__[0]}/" in program.debug_info.func_src_info


def name_of(equation: Any) -> str:
    return equation.params.get("name", equation.primitive.name)


def source_of(equation: Any) -> str:
    """The file, line and function that an equation was traced from."""
    return source_info_util.summarize(equation.source_info) or "an unknown line"
