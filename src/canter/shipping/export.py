"""Writing a policy as ONNX, once the file is seen to act as the policy does."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from canter.core.actions import HUGE
from canter.core.errors import CanterError, SettingError
from canter.core.policy import Policy
from canter.core.spaces import choices, simple_spaces
from canter.io.files import write_output
from canter.shipping.graph import Graph, Value
from canter.shipping.interface import MEMORY, NOISE, Interface
from canter.shipping.lowering import Lowering
from canter.shipping.onnx_policy import METADATA, require_runtime, session_of

BATCHES = (slice(0, 1), slice(1, 8), slice(8, 32))  # of the rows that an export is checked on
TOLERANCE = 1e-5
JITTERS = 8


def export(policy: Policy, path: Path, stochastic: bool, env: str | None) -> dict[str, Any]:
    """Returns the file's description, and the largest difference that the check found."""
    if path.suffix.lower() != ".onnx":
        raise SettingError(f"{path} must end in .onnx, the one format that export writes.")
    require_runtime()
    model = policy.pure.model
    interface = Interface(policy.spec, model.memory_size, model.critic_fields, stochastic)
    lowering = Lowering(Graph())
    with jax.default_device("cpu"):
        outputs = _lower(lowering, interface, policy)
        about = {
            "inputs": [port._asdict() for port in interface.inputs],
            "outputs": [
                {"name": name, "shape": x.shape, "dtype": str(x.dtype)}
                for name, x in outputs.items()
            ],
            "stochastic": stochastic,
            "env": env,
            **policy.spec.to_json(),
        }
        data = lowering.graph.model({METADATA: json.dumps(about)})
        difference = _check(data, interface, policy, 1e-2 if lowering.half_precision else 1e-6)
    write_output(path, data)
    return about | {"out": str(path), "bytes": len(data), "largest_difference": difference}


def _lower(lowering: Lowering, interface: Interface, policy: Policy) -> dict[str, Any]:
    """Observations and actions may have 64 bits. The networks between them run as in training."""
    graph = lowering.graph
    inputs = {port.name: graph.input(*port[:3]) for port in interface.inputs}
    with jax.enable_x64(True):
        rows = lowering.apply(partial(jax.tree.map, lambda x: x[None]), inputs)
        obs = lowering.apply(lambda rows: interface.encode(rows, 1), rows)
    action, others = lowering.apply(
        interface.act, policy.pure, obs, rows.get(MEMORY), rows.get(NOISE)
    )
    with jax.enable_x64(True):
        ready = lowering.apply(lambda action: interface.decode(action, jnp), action)
        outputs: dict[str, Value] = {
            name: lowering.apply(lambda x: x[0], x) for name, x in (ready | others).items()
        }
    for name, x in outputs.items():
        graph.output(name, x)
    return outputs


def _check(data: bytes, interface: Interface, policy: Policy, rounding: float) -> float:
    """Near a tie, rounding alone changes an action. So the policy also runs with jittered
    weights, and the file may differ from it by as much as it then differs from itself.
    """
    random, rows = np.random.default_rng(0), BATCHES[-1].stop
    inputs, act = _examples(interface, rows, random), jax.jit(interface.act)

    def reference(jitter: float) -> dict[str, np.ndarray]:
        def shaken(x: Any) -> Any:
            x = np.asarray(x)
            factor = 1 + jitter * random.uniform(-1, 1, x.shape)
            return (x * factor).astype(x.dtype) if x.dtype.kind == "f" else x

        obs, pure = interface.encode(inputs, rows), jax.tree.map(shaken, policy.pure)
        action, others = jax.device_get(act(pure, obs, inputs.get(MEMORY), inputs.get(NOISE)))
        return {name: x.astype(float) for name, x in (interface.decode(action) | others).items()}

    expected, nearby = reference(0), [reference(rounding) for _ in range(JITTERS)]
    session, largest = session_of(data, "The exported graph"), 0.0
    for part in BATCHES:
        results = session.run(list(expected), {name: x[part] for name, x in inputs.items()})
        for (name, exact), found in zip(expected.items(), results, strict=True):
            exact = exact[part]
            spread = np.max([abs(other[name][part] - exact) for other in nearby], axis=0)
            defined = np.isfinite(exact)  # a user's network may be undefined on made-up input
            gap = np.where(defined, abs(found - exact), 0)
            if not (gap <= TOLERANCE * (1 + abs(exact)) + 4 * spread)[defined].all():
                raise CanterError(
                    f"Under onnxruntime, the output {name} differs from the policy's by "
                    f"{gap.max():.3g}, so nothing was written. A network must treat each row of "
                    "a batch alone, and not rely on integers that overflow."
                )
            largest = max(largest, float(gap.max(initial=0)))
    return largest


def _examples(interface: Interface, rows: int, random: np.random.Generator) -> Mapping[str, Any]:
    """Inputs from small to large enough to saturate, with masks that leave an option."""
    spec, spaces = interface.spec, dict(simple_spaces(interface.spec.obs.space))
    inputs = {}
    for port in interface.inputs:
        if port.role == "observation":
            values = _sample(spaces[port.path], rows, random)
        else:
            values = random.standard_normal((rows, *port.shape))
            values = (
                np.tanh(values) * (np.arange(rows) % 2)[:, None] if port.role == MEMORY else values
            )
        inputs[port.name] = values.astype(port.dtype)
    if spec.obs.masks:
        stuck = spec.stuck(interface.encode(inputs, rows))
        for field in spec.obs.masks:
            inputs[interface.observations[field].name][stuck] = 1
    return inputs


def _sample(space: Space, rows: int, random: np.random.Generator) -> np.ndarray:
    shape = (rows, *(space.shape or ()))
    if options := choices(space):  # type: ignore[arg-type]
        return options[1] + random.integers(options[0], size=shape).astype(options[1].dtype)
    assert isinstance(space, Box)
    low, high = space.low.astype(float), space.high.astype(float)
    bounded = (low > -HUGE) & (high < HUGE)
    scales = 10.0 ** random.integers(-2, 3, (rows, *[1] * len(space.shape)))
    inside = random.uniform(np.where(bounded, low, 0), np.where(bounded, high, 1), shape)
    values = np.where(bounded, inside, np.clip(scales * random.standard_normal(shape), low, high))
    return values if space.dtype.kind == "f" else values.round()
