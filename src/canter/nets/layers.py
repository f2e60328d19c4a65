"""Dense and recurrent layers. They take any number of leading axes, so none needs a `vmap`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu", "mish", "sigmoid"]
Memory = Literal[None, "gru", "lstm"]


class Dense(eqx.Module):
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return self.shown(lambda: x, x @ self.weight + self.bias)

    def shown(self, inputs: Callable[[], Array], outputs: Array) -> Array:
        """`outputs`. A layer that measures its own curvature looks at both."""
        return outputs


class LayerNorm(eqx.Module):
    scale: Array
    shift: Array

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.scale + self.shift


def dense_layers(
    shapes: Sequence[tuple[int, int]], gains: Sequence[float], key: Array
) -> list[Dense]:
    """Uniform weights with the scale of an orthogonal matrix times each gain, and zero biases.

    They share one draw, since each call to a sampler is compiled apart.
    """
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    noise = jax.random.uniform(key, (ends[-1],), jnp.float32, -1, 1)
    return [
        Dense(
            part.reshape(shape) * gain * math.sqrt(3 / max(shape)), jnp.zeros(shape[1], part.dtype)
        )
        for part, shape, gain in zip(jnp.split(noise, ends[:-1]), shapes, gains, strict=True)
    ]


class MLP(eqx.Module):
    """Hidden layers, then a linear output whose first weights are scaled by `gain`."""

    layers: list[Dense]
    norms: list[LayerNorm]  # one for each hidden layer, or none
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation,
        gain: float,
        key: Array,
        layer_norm: bool = False,
    ) -> None:
        gains = [math.sqrt(2)] * (len(sizes) - 2) + [gain]
        self.layers = dense_layers(list(itertools.pairwise(sizes)), gains, key)
        self.norms = [LayerNorm(x.bias + 1, x.bias) for x in self.layers[:-1] if layer_norm]
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        for index, layer in enumerate(self.layers[:-1]):
            x = self.norms[index](layer(x)) if self.norms else layer(x)
            x = getattr(jax.nn, self.activation)(x)
        return self.layers[-1](x)

    def with_layers(self, layers: list[Dense]) -> MLP:
        return eqx.tree_at(lambda mlp: mlp.layers, self, layers)

    def times(self, factor: Array) -> MLP:
        """The same, with outputs that are `factor` times as large."""
        last = jax.tree.map(lambda weights: weights * factor, self.layers[-1])
        return self.with_layers([*self.layers[:-1], last])


class Recurrent(eqx.Module):
    """An embedding, then a GRU or an LSTM. The output is the cell's, beside the embedding.

    The cell's work on its input is apart from `step`, so that a sequence does it in one product.
    """

    embed: Dense
    from_input: Dense
    from_state: Dense
    kind: Memory = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, kind: Memory, inputs: int, width: int, key: Array) -> None:
        gates = 4 if kind == "lstm" else 3
        shapes = [(inputs, width), (width, gates * width), (width, gates * width)]
        gains = [math.sqrt(2), math.sqrt(gates), math.sqrt(gates)]
        self.embed, self.from_input, self.from_state = dense_layers(shapes, gains, key)
        self.kind, self.width = kind, width

    @property
    def memory_size(self) -> int:
        return 2 * self.width if self.kind == "lstm" else self.width

    def __call__(self, x: Array, memory: Array) -> tuple[Array, Array]:
        x = jnp.tanh(self.embed(x))
        memory = self._step(self.from_input(x), memory)
        return self._output(x, memory), memory

    def unroll(self, x: Array, memory: Array, first: Array) -> tuple[Array, Array]:
        """Outputs and memories after each step of [time, ...]. Memory clears where `first`."""

        def step(memory: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            memory = self._step(inputs[0], jnp.where(inputs[1][..., None], 0.0, memory))
            return memory, memory

        x = jnp.tanh(self.embed(x))
        _, memories = jax.lax.scan(step, memory, (self.from_input(x), first))
        return self._output(x, memories), memories

    def _output(self, x: Array, memory: Array) -> Array:
        return jnp.concatenate([memory[..., : self.width], x], axis=-1)

    def _step(self, driven: Array, memory: Array) -> Array:
        hidden = memory[..., : self.width]
        if self.kind == "lstm":
            admit, forget, new, show = jnp.split(driven + self.from_state(hidden), 4, axis=-1)
            kept = jax.nn.sigmoid(forget + 1) * memory[..., self.width :]
            cell = kept + jax.nn.sigmoid(admit) * jnp.tanh(new)
            return jnp.concatenate([jax.nn.sigmoid(show) * jnp.tanh(cell), cell], axis=-1)
        x, h = jnp.split(driven, 3, axis=-1), jnp.split(self.from_state(hidden), 3, axis=-1)
        reset, keep = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
        return keep * hidden + (1 - keep) * jnp.tanh(x[2] + reset * h[2])


class Stack(eqx.Module):
    """Recurrent layers, each on the output of the one before. Their memories lie side by side."""

    cells: list[Recurrent]

    def __init__(self, kind: Memory, inputs: int, width: int, count: int, key: Array) -> None:
        sizes, keys = [inputs, *[2 * width] * (count - 1)], jax.random.split(key, count)
        self.cells = [Recurrent(kind, n, width, key) for n, key in zip(sizes, keys, strict=True)]

    @property
    def width(self) -> int:
        return self.cells[-1].width

    @property
    def memory_size(self) -> int:
        return sum(cell.memory_size for cell in self.cells)

    def __call__(self, x: Array, memory: Array) -> tuple[Array, Array]:
        return self._through(Recurrent.__call__, x, memory)

    def unroll(self, x: Array, memory: Array, first: Array) -> tuple[Array, Array]:
        return self._through(partial(Recurrent.unroll, first=first), x, memory)

    def _through(self, run: Callable[..., Any], x: Array, memory: Array) -> tuple[Array, Array]:
        memories = jnp.split(memory, len(self.cells), axis=-1)
        for place, cell in enumerate(self.cells):
            x, memories[place] = run(cell, x, memories[place])
        return x, jnp.concatenate(memories, axis=-1)
