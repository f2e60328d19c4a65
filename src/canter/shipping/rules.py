"""Each of JAX's primitives as ONNX operators, or as simpler primitives."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from canter.shipping.graph import Graph, Value, ints, stored


class Unsupported(Exception):
    """Its text follows the primitive's name, and says which use of it has no rule."""


class Call(NamedTuple):
    """One use of a primitive. At least one of its arguments is a `Value`."""

    graph: Graph
    apply: Callable[..., Any]  # lowers a JAX function
    bind: Callable[..., list[Any]]  # computes the primitive on arrays
    params: Mapping[str, Any]
    out: Any  # the shape and dtype of its first result

    def shaped(self, x: Any, shape: Sequence[int] | None = None) -> str:
        shape = self.out.shape if shape is None else shape
        return self.graph.node("Reshape", x, ints(-1, *shape))


def _aligned(call: Call, *args: Any) -> list[Any]:
    """Operands that broadcast together, with no constant stored along an axis that repeats it."""
    whole = any(isinstance(x, Value) and x.shape == call.out.shape for x in args)

    def aligned(x: Any) -> Any:
        if isinstance(x, Value):
            return x if x.ndim == call.out.ndim else call.shaped(x, [1] * call.out.ndim)
        for axis in range(x.ndim if whole else 0):
            x = first if (x == (first := x.take([0], axis))).all() else x
        return x

    return [aligned(x) for x in args]


def _operator(op: str, **attributes: Any) -> Callable[..., str]:
    return lambda call, *args: call.graph.node(op, *_aligned(call, *args), **attributes)


def _logic(op: str) -> Callable[..., str]:
    return lambda call, *args: _operator(op if call.out.dtype == bool else f"Bitwise{op}")(
        call, *args
    )


def _as(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *args: call.apply(function, *args)


def _integer_pow(call: Call, x: Value) -> Any:
    def power(x: Any, n: int = call.params["y"]) -> Any:
        product = reduce(jnp.multiply, [x] * abs(n), jnp.ones_like(x) if n == 0 else 1)
        return 1 / product if n < 0 else product

    return call.apply(power, x)


def _round(call: Call, x: Value) -> Any:
    if call.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return call.graph.node("Round", x)
    return call.apply(lambda x: jnp.sign(x) * jnp.floor(abs(x) + 0.5), x)


def _atan2(y: Any, x: Any) -> Any:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -np.pi, np.pi), 0)


def _convert(call: Call, x: Value) -> str:
    dtype = call.out.dtype
    narrow = call.graph.cast(x, dtype) if dtype.kind in "iu" and stored(dtype) != dtype else x
    return call.graph.cast(narrow, stored(dtype))


def _select(call: Call, which: Any, *cases: Any) -> Any:
    if which.dtype != bool:

        def chain(which: Any, chosen: Any, *rest: Any) -> Any:
            for index, case in enumerate(rest, 1):
                chosen = jnp.where(which == index, case, chosen)
            return chosen

        return call.apply(chain, which, *cases)
    if call.out.dtype == bool:
        return call.apply(lambda which, no, yes: which & yes | ~which & no, which, *cases)
    return _operator("Where")(call, which, cases[1], cases[0])


def _reshape(call: Call, x: Value, *_: Any) -> str:
    order = call.params.get("dimensions")
    return call.shaped(x if order is None else call.apply(lambda x: x.transpose(order), x))


def _transpose(call: Call, x: Value) -> str:
    return call.graph.node("Transpose", x, perm=[0, *(a + 1 for a in call.params["permutation"])])


def _broadcast(call: Call, x: Value, *_: Any) -> str:
    sizes = dict(zip(call.params["broadcast_dimensions"], x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(call.out.ndim))
    narrow = call.shaped(x, shape)
    if shape == call.out.shape:
        return narrow
    return call.graph.node("Expand", narrow, ints(1, *call.out.shape))


def _concatenate(call: Call, *parts: Any) -> str:
    rows = [call.graph.rows(part) for part in parts if math.prod(part.shape)]
    return call.graph.node("Concat", *rows, axis=call.params["dimension"] + 1)


def _slice(call: Call, x: Value) -> str:
    starts, ends = call.params["start_indices"], call.params["limit_indices"]
    axes, strides = range(1, x.ndim + 1), call.params["strides"] or [1] * x.ndim
    return call.graph.node("Slice", x, *(ints(*part) for part in (starts, ends, axes, strides)))


def _split(call: Call, x: Value) -> Any:
    sizes, axis = call.params["sizes"], call.params["axis"]
    spans = [(int(end - size), int(end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    return call.apply(lambda x: [lax.slice_in_dim(x, *span, axis=axis) for span in spans], x)


def _pad(call: Call, x: Any, fill: Any) -> Any:
    low, high, between = np.array(call.params["padding_config"], int).reshape(-1, 3).T
    if between.any() or isinstance(fill, Value) or min(*low, *high) < 0 or x.dtype == bool:
        return _moved(call, x, fill)[0]
    return call.graph.node("Pad", x, ints(0, *low, 0, *high), fill)


def _moved(call: Call, *sources: Any, at: Callable[..., Sequence[Any]] | None = None) -> list[Any]:
    """For a primitive that only moves its `sources`' elements: run it on their positions."""
    ends = np.cumsum([math.prod(x.shape) for x in sources])
    parts = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    labels = [part.reshape(x.shape) for part, x in zip(parts, sources, strict=True)]
    flat = call.apply(lambda *sources: jnp.concatenate([x.ravel() for x in sources]), *sources)
    return [_take(call, flat, index) for index in call.bind(*(at(*labels) if at else labels))]


def _take(call: Call, flat: Any, index: Any) -> Value:
    graph = call.graph
    if not isinstance(index, Value):
        name = graph.node("Gather", flat, np.asarray(index), axis=1)
    elif not isinstance(flat, Value):
        name = graph.node("Gather", np.asarray(flat), index, axis=0)
    else:
        columns = call.shaped(index, [math.prod(index.shape)])
        name = call.shaped(graph.node("GatherElements", flat, columns, axis=1), index.shape)
    return Value(name, index.shape, flat.dtype)


def _gather(call: Call, x: Any, indices: Any) -> Any:
    numbers, sizes = call.params["dimension_numbers"], call.params["slice_sizes"]
    axes, count = list(numbers.start_index_map), math.prod(x.shape)
    labels = np.arange(count, dtype=np.int32).reshape(x.shape)
    corner = lax.gather(labels, np.zeros(indices.shape, np.int32), numbers, sizes, mode="clip")
    last = (np.array(x.shape) - sizes)[axes].astype(np.int32)
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in axes], np.int32)

    def locate(indices: Any) -> tuple[Any, Any]:
        kept = jnp.clip(indices.astype(np.int32), 0, last)
        shift, inside = (kept * strides).sum(-1), (kept == indices).all(-1)
        spread = partial(lax.expand_dims, dimensions=numbers.offset_dims)
        return corner + spread(shift), spread(inside)

    index, inside = call.apply(locate, indices)
    taken = _take(call, call.apply(jnp.ravel, x), index)
    if call.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    return call.apply(jnp.where, inside, taken, np.array(call.params["fill_value"], x.dtype))


def _dynamic_slice(call: Call, x: Any, *starts: Any) -> Any:
    axes = tuple(range(x.ndim))
    numbers, sizes = lax.GatherDimensionNumbers(axes, (), axes), call.params["slice_sizes"]
    return call.apply(
        lambda x, *at: lax.gather(x, jnp.stack(at), numbers, sizes, mode="clip"), x, *starts
    )


def _fixed(*indices: Any) -> Sequence[Any]:
    if any(isinstance(index, Value) for index in indices):
        raise Unsupported(" at places that depend on the observation")
    return indices


def _update(call: Call, x: Any, new: Any, *starts: Any) -> Any:
    return _moved(call, x, new, at=lambda x, new: (x, new, *_fixed(*starts)))[0]


def _scatter(call: Call, x: Any, indices: Any, new: Any) -> Any:
    return _moved(call, x, new, at=lambda x, new: (x, *_fixed(indices), new))[0]


def _scatter_add(call: Call, x: Any, indices: Any, new: Any) -> Any:
    numbers, mode = call.params["dimension_numbers"], call.params["mode"]
    labels = np.arange(math.prod(x.shape), dtype=np.int32).reshape(x.shape)
    window = iter(new.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(window) for axis in range(x.ndim)]

    def add(x: Any, indices: Any, new: Any) -> Any:
        reading = lax.GatherDimensionNumbers(*numbers)
        places = lax.gather(labels, indices, reading, sizes, mode=mode, fill_value=-1)
        return x + (new.ravel() @ (places.reshape(-1, 1) == labels.ravel())).reshape(x.shape)

    return call.apply(add, x, indices, new)


def _reduction(op: str) -> Callable[..., str]:
    def rule(call: Call, x: Value) -> str:
        graph, axes = call.graph, ints(*call.params["axes"]) + 1
        source = graph.cast(x, np.int32) if x.dtype == bool else x
        result = graph.node(op, source, axes, keepdims=0, noop_with_empty_axes=1)
        return graph.cast(result, bool) if x.dtype == bool else result

    return rule


def _position(op: str) -> Callable[..., str]:
    def rule(call: Call, x: Value) -> str:
        source = x if stored(x.dtype).kind == "f" else call.graph.cast(x, np.float64)
        index = call.graph.node(op, source, axis=call.params["axes"][0] + 1, keepdims=0)
        return call.graph.cast(index, stored(call.out.dtype))

    return rule


def _cumsum(call: Call, x: Value) -> str:
    axis = np.int64(call.params["axis"] + 1)
    return call.graph.node("CumSum", x, axis, reverse=int(call.params["reverse"]))


def _sort(call: Call, keys: Any, *others: Any) -> list[str]:
    if call.params["num_keys"] > 1:
        raise Unsupported(" by several keys")
    graph, axis = call.graph, call.params["dimension"] + 1
    size = ints(keys.shape[axis - 1])
    ordered, order = graph.nodes("TopK", 2, graph.rows(keys), size, axis=axis, largest=0)
    along = [graph.node("GatherElements", graph.rows(x), order, axis=axis) for x in others]
    return [ordered, *along]


def _top_k(call: Call, x: Value) -> list[str]:
    axis = call.params["axis"] % x.ndim + 1
    values, places = call.graph.nodes("TopK", 2, x, ints(call.params["k"]), axis=axis)
    return [values, call.graph.cast(places, np.int32)]


def _dot(call: Call, left: Any, right: Any) -> str:
    summed, shared = call.params["dimension_numbers"]

    def matrices(x: Any, side: int) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *shared[side])]
        groups = [shared[side], *((summed[side], free) if side else (free, summed[side]))]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = x.astype(call.out.dtype).transpose([axis for group in groups for axis in group])
        return x.reshape(sizes if sizes[0] > 1 else sizes[1:])

    left, right = call.apply(lambda a, b: (matrices(a, 0), matrices(b, 1)), left, right)
    return call.shaped(call.graph.node("MatMul", left, right))


def _convolve(call: Call, x: Any, kernel: Any) -> Any:
    params = call.params
    if isinstance(kernel, Value) or params["batch_group_count"] > 1:
        raise Unsupported(" with a kernel that depends on the observation")
    image_order, kernel_order, result_order = params["dimension_numbers"]
    low, high = np.array(params["padding"], int).T
    x = call.apply(lambda x: x.transpose(image_order), x)
    if min(*low, *high) < 0 or max(params["lhs_dilation"]) > 1:
        edges = [(0, 0, 0)] * 2 + [
            (int(a), int(b), gap - 1)
            for a, b, gap in zip(low, high, params["lhs_dilation"], strict=True)
        ]
        x = call.apply(lambda x: lax.pad(x, jnp.zeros((), x.dtype), edges), x)
        low, high = 0 * low, 0 * high
    result = call.graph.node(
        "Conv",
        call.shaped(x, x.shape[1:]),
        kernel.transpose(kernel_order),
        strides=list(params["window_strides"]),
        dilations=list(params["rhs_dilation"]),
        pads=[*low.tolist(), *high.tolist()],
        group=params["feature_group_count"],
    )
    shape = tuple(call.out.shape[axis] for axis in result_order)
    result_value = Value(call.shaped(result, shape), shape, call.out.dtype)
    return call.apply(lambda y: y.transpose(np.argsort(result_order).tolist()), result_value)


def _pool(combine: Callable[[Any, Any], Any], blank: float) -> Callable[..., Any]:
    """One axis at a time, from shifted slices."""

    def pool(x: Any, params: Mapping[str, Any]) -> Any:
        gaps = params["base_dilation"]
        edges = [(*ends, gap - 1) for ends, gap in zip(params["padding"], gaps, strict=True)]
        x = lax.pad(x, jnp.array(blank).astype(x.dtype), edges)
        names = "window_dimensions", "window_strides", "window_dilation"
        for axis, (size, stride, gap) in enumerate(zip(*map(params.get, names), strict=True)):
            reach, starts = x.shape[axis] - (size - 1) * gap, range(0, size * gap, gap)
            x = reduce(
                combine, [lax.slice_in_dim(x, at, at + reach, stride, axis) for at in starts]
            )
        return x

    return lambda call, x: call.apply(partial(pool, params=call.params), x)


ALIKE = "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul"
ALIKE += " neg pow sign sin sinh sqrt sub tan tanh"
RULES: dict[str, Callable[..., Any]] = {
    **{name: _operator(name.title()) for name in ALIKE.split()},
    **{name: _logic(name.title()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("stop_gradient", "copy", "name"), lambda call, x: x),
    **dict.fromkeys(("optimization_barrier", "device_put"), lambda call, *args: args),
    **dict.fromkeys(("rev", "tile", "stack"), lambda call, *args: _moved(call, *args)[0]),
    "add_any": _operator("Add"),
    "logistic": _operator("Sigmoid"),
    "rem": _operator("Mod", fmod=1),
    "eq": _operator("Equal"),
    "lt": _operator("Less"),
    "le": _operator("LessOrEqual"),
    "gt": _operator("Greater"),
    "ge": _operator("GreaterOrEqual"),
    "ne": _as(lambda x, y: ~(x == y)),
    "atan2": _as(_atan2),
    "cbrt": _as(lambda x: jnp.sign(x) * abs(x) ** (1 / 3)),
    "clamp": _as(lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)),
    "erfc": _as(lambda x: 1 - lax.erf(x)),
    "exp2": _as(lambda x: jnp.exp(x * math.log(2))),
    "expm1": _as(lambda x: jnp.exp(x) - 1),
    "is_finite": _as(lambda x: abs(x) < jnp.inf),
    "log1p": _as(lambda x: jnp.log(1 + x)),
    "log2": _as(lambda x: jnp.log(x) / math.log(2)),
    "one_minus_square": _as(lambda x: (1 - x) * (1 + x)),
    "rsqrt": _as(lambda x: 1 / jnp.sqrt(x)),
    "square": _as(lambda x: x * x),
    "integer_pow": _integer_pow,
    "round": _round,
    "convert_element_type": _convert,
    "select_n": _select,
    "reshape": _reshape,
    "squeeze": lambda call, x: call.shaped(x),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "slice": _slice,
    "split": _split,
    "unstack": _moved,
    "pad": _pad,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "scatter": _scatter,
    "scatter-add": _scatter_add,
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_and": _reduction("ReduceMin"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": _cumsum,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_sum": _pool(jnp.add, 0),
    "reduce_window_max": _pool(jnp.maximum, -math.inf),
    "reduce_window_min": _pool(jnp.minimum, math.inf),
}
