"""An ONNX graph under construction.

A policy is traced on one observation. Whatever depends on that observation is a `Value`, whose
tensor has a free batch axis in front. Anything else is a constant, and is an ordinary array.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from canter.core.extras import require
from canter.version import __version__

OPSET, IR_VERSION = 18, 8


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]  # of one row
    dtype: Any  # JAX's; the tensor's is `stored(dtype)`

    @property
    def ndim(self) -> int:
        return len(self.shape)


def stored(dtype: Any) -> np.dtype:
    """Runtimes lack most operators for narrow and unsigned types, so those are widened."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64 if dtype == np.float64 else np.float32)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return dtype


def ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


class Graph:
    def __init__(self) -> None:
        self._onnx = require("onnx", "export")
        self._nodes: list[Any] = []
        self._constants: dict[str, np.ndarray] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, shape: Sequence[int], dtype: Any) -> Value:
        self._inputs.append(self._port(name, shape, dtype))
        wide = name if stored(dtype) == dtype else self.cast(name, stored(dtype))
        return Value(wide, tuple(shape), np.dtype(dtype))

    def output(self, name: str, x: Any) -> None:
        cast = self._onnx.helper.make_node("Cast", [self.rows(x)], [name], to=self._code(x.dtype))
        self._nodes.append(cast)
        self._outputs.append(self._port(name, x.shape, x.dtype))

    def nodes(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """An operator with `count` outputs. Inputs are tensors' names, values or plain arrays."""
        outputs = [f"/{len(self._nodes)}/{op}/{place}" for place in range(count)]
        names = [x if isinstance(x, str) else self._name(x) for x in inputs]
        self._nodes.append(self._onnx.helper.make_node(op, names, outputs, **attributes))
        return outputs

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(op, 1, *inputs, **attributes)[0]

    def cast(self, x: Any, dtype: Any) -> str:
        return self.node("Cast", x, to=self._code(dtype))

    def rows(self, x: Any) -> str:
        """A tensor with a row for each of the batch, even of a constant."""
        if isinstance(x, Value):
            return x.name
        batch = self.node("Shape", self._inputs[0].name, end=1)
        shape = self.node("Concat", batch, ints(*np.shape(x)), axis=0)
        return self.node("Expand", np.asarray(x)[None], shape)

    def model(self, metadata: Mapping[str, str]) -> bytes:
        onnx, needed, nodes = self._onnx, {port.name for port in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = [
            onnx.numpy_helper.from_array(x, name)
            for name, x in self._constants.items()
            if name in needed
        ]
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes[::-1], "policy", self._inputs, self._outputs, constants),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="canter",
            producer_version=__version__,
        )
        onnx.helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()

    def _name(self, x: Any) -> str:
        if isinstance(x, Value):
            return x.name
        x = np.asarray(x, stored(x.dtype), order="C")
        name = f"/{x.dtype}{list(x.shape)}/{hashlib.sha256(x.tobytes()).hexdigest()[:16]}"
        self._constants[name] = x
        return name

    def _code(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _port(self, name: str, shape: Sequence[int], dtype: Any) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._code(dtype), ["batch", *shape])
