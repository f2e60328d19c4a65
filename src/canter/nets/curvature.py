"""The Fisher matrix of a model, in Kronecker factors (Martens and Grosse 2015).

A dense or convolutional layer's block is the covariance of its inputs times that of its outputs'
gradients. Every other weight, as in a user's own network, gets a diagonal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.nets.layers import Dense
from canter.ops.gradient import trained


class Factors(NamedTuple):
    inputs: Any  # with a last row and column for the bias
    outputs: Any


class Tapped(Dense):
    """The "gradient" of its factors is their sums over all the rows that the layer was used on."""

    factors: Factors

    def shown(self, inputs: Callable[[], Array], outputs: Array) -> Array:
        return _tap(self.factors, inputs(), outputs)


@jax.custom_vjp
def _tap(factors: Factors, inputs: Array, outputs: Array) -> Array:
    return outputs


def _tap_backward(inputs: Array, slope: Array) -> tuple[Factors, None, Array]:
    x, g = (rows.reshape(-1, rows.shape[-1]).astype(jnp.float32) for rows in (inputs, slope))
    x = jnp.pad(x, [(0, 0), (0, 1)], constant_values=1)
    return Factors(x.T @ x, g.T @ g), None, slope


_tap.defvjp(lambda factors, inputs, outputs: (outputs, inputs), _tap_backward)


def no_curvature(model: Any) -> list[Any]:
    """Zeros for each block: `Factors` for a layer, or else a diagonal."""

    def zeros(part: Any) -> Any:
        if not isinstance(part, Dense):
            return jnp.zeros_like(part)
        rows, columns = part.weight.shape
        return Factors(jnp.zeros((rows + 1, rows + 1)), jnp.zeros((columns, columns)))

    return [zeros(part) for part in _blocks(model)[0]]


def measure(model: Any, log_likelihoods: Callable[[Any], Array], samples: int) -> list[Any]:
    """Each block's curvature, from the summed log-likelihood of the model's own `samples`."""
    parts, structure = _blocks(model)
    tapped = [
        Tapped(part.weight, part.bias, zeros) if isinstance(part, Dense) else part
        for part, zeros in zip(parts, no_curvature(model), strict=True)
    ]

    def total(tapped: list[Any]) -> Array:
        return log_likelihoods(eqx.combine(structure.unflatten(tapped), model, is_leaf=_is_layer))

    def block(slope: Any) -> Any:
        if not isinstance(slope, Dense):  # samples' gradients have zero mean, so squares add up
            return slope**2 / samples
        inputs, outputs = slope.factors  # type: ignore[attr-defined]
        return Factors(inputs / jnp.maximum(inputs[-1, -1], 1), outputs / samples)

    return [block(slope) for slope in jax.grad(total)(tapped)]


def decompose(curvature: list[Any]) -> list[Any]:
    """Each factor's eigenvalues and eigenvectors, which is the costly part of inverting it."""
    return [
        Factors(*(tuple(jnp.linalg.eigh(x)) for x in block))
        if isinstance(block, Factors)
        else block
        for block in curvature
    ]


def solve(decomposed: list[Any], gradient: Any, damping: float) -> Any:
    """The natural gradient: `gradient`, divided by the curvature plus `damping`."""

    def block(curvature: Any, slope: Any) -> Any:
        if not isinstance(slope, Dense):
            return slope / (curvature + damping)
        (rows, left), (columns, right) = curvature
        turned = left.T @ jnp.vstack([slope.weight, slope.bias]) @ right
        step = left @ (turned / (jnp.abs(jnp.outer(rows, columns)) + damping)) @ right.T
        return Dense(step[:-1], step[-1])

    slopes, structure = _blocks(gradient)
    return structure.unflatten([block(*pair) for pair in zip(decomposed, slopes, strict=True)])


def _is_layer(part: Any) -> bool:
    return isinstance(part, Dense)


def _blocks(model: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(trained(model), is_leaf=_is_layer)
