"""From a traced JAX function to nodes of a graph. What is constant is computed on the way."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from canter.core.errors import SettingError
from canter.core.jaxprs import callee, is_jax_own, name_of, reader, scan_parts, source_of
from canter.shipping.graph import Graph, Value
from canter.shipping.rules import RULES, Call, Unsupported

MOST_TURNS = 1000  # of a loop, which is written out turn by turn


class Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.half_precision = False  # whether JAX rounds, somewhere, to fewer bits than the graph

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, where any leaf may be a `Value`."""
        leaves, structure = jax.tree.flatten(args)
        free = {place: x for place, x in enumerate(leaves) if isinstance(x, Value)}

        def flat(*traced: Any) -> Any:
            given = dict(zip(free, traced, strict=True))
            every = [given.get(place, x) for place, x in enumerate(leaves)]
            return function(*jax.tree.unflatten(structure, every))

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in free.values()]
        program, results = jax.make_jaxpr(flat, return_shape=True)(*shapes)
        jaxpr, _ = dce_jaxpr(program, True, instantiate=True)
        values = self._run(jaxpr, program.consts, list(free.values()))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    def _call(self, program: Any, args: Sequence[Any]) -> list[Any]:
        return self._run(program, program.consts, args)

    def _run(self, jaxpr: Any, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
        read = reader(values)
        for equation in jaxpr.eqns:
            try:
                results = self._equation(equation, read(equation.invars))
            except Unsupported as error:
                raise SettingError(
                    f"The operation {name_of(equation)}{error} cannot be exported. It is "
                    f"used at {source_of(equation)}. Write that with other operations."
                ) from None
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, args: list[Any]) -> list[Any]:
        primitive, outs = equation.primitive, [var.aval for var in equation.outvars]

        def bind(*args: Any) -> list[Any]:
            results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
            return list(results) if primitive.multiple_results else [results]

        if (inner := callee(equation)) is not None:
            try:
                return self._call(inner, args)
            except SettingError as error:
                raise Unsupported if is_jax_own(inner) else error from None
        if not any(isinstance(x, Value) for x in args):
            return bind(*args)
        if not any(math.prod(out.shape) for out in outs):
            return [np.zeros(out.shape, out.dtype) for out in outs]
        if primitive.name in ("scan", "while", "cond"):
            return getattr(self, f"_{primitive.name}")(equation, args)
        if primitive.name not in RULES or any(np.dtype(o.dtype).kind == "c" for o in outs):
            raise Unsupported(" on complex numbers" if primitive.name in RULES else "")
        self.half_precision |= any(out.dtype in (jnp.bfloat16, jnp.float16) for out in outs)
        args = [
            x if isinstance(x, Value) else np.asarray(x, var.aval.dtype)
            for x, var in zip(args, equation.invars, strict=True)
        ]
        call = Call(self.graph, self.apply, bind, equation.params, outs[0])
        results = RULES[primitive.name](call, *args)
        results = results if primitive.multiple_results else [results]
        return [self._typed(x, out) for x, out in zip(results, outs, strict=True)]

    def _typed(self, result: Any, out: Any) -> Any:
        if not math.prod(out.shape):
            return np.zeros(out.shape, out.dtype)
        name = result.name if isinstance(result, Value) else result
        return Value(name, out.shape, out.dtype) if isinstance(name, str) else result

    def _scan(self, equation: Any, args: list[Any]) -> list[Any]:
        (fixed, carried), length = scan_parts(equation), equation.params["length"]
        if length > MOST_TURNS:
            raise Unsupported(f" of more than {MOST_TURNS} turns")
        carry, outputs = args[fixed : fixed + carried], {}
        for turn in range(length)[:: -1 if equation.params["reverse"] else 1]:
            row = partial(jax.lax.index_in_dim, index=turn, keepdims=False)
            rows = [self.apply(row, x) for x in args[fixed + carried :]]
            results = self._call(equation.params["jaxpr"], [*args[:fixed], *carry, *rows])
            carry, outputs[turn] = results[:carried], results[carried:]
        columns = zip(*(outputs[turn] for turn in range(length)), strict=True)
        return [*carry, *(self.apply(jnp.stack, list(column)) for column in columns)]

    def _while(self, equation: Any, args: list[Any]) -> list[Any]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[second:]
        for _ in range(MOST_TURNS + 1):
            (going,) = self._call(params["cond_jaxpr"], [*args[:first], *carry])
            if isinstance(going, Value):
                raise Unsupported(" with an end that depends on the observation")
            if not going:
                return carry
            carry = self._call(params["body_jaxpr"], [*args[first:second], *carry])
        raise Unsupported(f" of more than {MOST_TURNS} turns")

    def _cond(self, equation: Any, args: list[Any]) -> list[Any]:
        branches, (index, *args) = equation.params["branches"], args
        if not isinstance(index, Value):
            return self._call(branches[int(index)], args)
        cases = zip(*(self._call(branch, args) for branch in branches), strict=True)
        return [self.apply(jax.lax.select_n, index, *case) for case in cases]
