"""Keeping convolutions fast inside loops on the CPU.

XLA's fast kernels need channels last. It rearranges convolutions to suit them, but only outside
loops. Inside one, any other order, which every gradient has, runs 25 to 100 times slower. So
canter rearranges them itself, in the traced program: a user's own networks gain too.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr


def channels_last(program: Any) -> Any:
    """A jaxpr with each convolution in it rearranged, or that same object if none needs it."""
    if type(program) is tuple:
        parts = tuple(map(channels_last, program))
        return program if all(a is b for a, b in zip(parts, program, strict=True)) else parts
    if isinstance(program, Jaxpr):
        equations = [_rearranged(equation) for equation in program.eqns]
        same = all(a is b for a, b in zip(equations, program.eqns, strict=True))
        return program if same else program.replace(eqns=equations)
    return program


def _rearranged(equation: Any) -> Any:
    if equation.primitive is not lax.conv_general_dilated_p:
        params = {name: channels_last(value) for name, value in equation.params.items()}
        same = all(params[name] is value for name, value in equation.params.items())
        return equation if same else equation.replace(params=params)
    convolve = jax.jit(partial(_convolve, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(value.aval for value in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _convolve(x: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    def held(value: Array, order: Any) -> Array:
        """Without a barrier, XLA would fold a transposition back into the convolution."""
        return value if list(order) == sorted(order) else lax.optimization_barrier(value)

    (batch, channel, *space), (out, into, *window), result = dimension_numbers
    orders = (batch, *space, channel), (*window, into, out)
    operands = [held(v.transpose(o), o) for v, o in zip((x, kernel), orders, strict=True)]
    last = x.ndim - 1
    image, weights = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image, weights, image)
    y = lax.conv_general_dilated_p.bind(*operands, dimension_numbers=numbers, **params)
    back = np.argsort([result[0], *result[2:], result[1]]).tolist()
    return held(y, back).transpose(back)
