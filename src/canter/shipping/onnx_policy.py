"""Running an exported file."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import SettingError, StorageError
from canter.core.extras import require
from canter.core.observations import Observation
from canter.core.spaces import assemble
from canter.core.spec import Spec
from canter.io.files import Damaged
from canter.shipping.interface import MEMORY, NOISE, Interface

METADATA = "canter"  # the key of a file's description


def require_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports to its makers by default
    runtime = require("onnxruntime", "export")
    runtime.disable_telemetry_events()  # in case the user has imported it already
    return runtime


def session_of(data: bytes, name: object) -> Any:
    runtime = require_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    try:
        return runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        cause = " ".join(str(error).split())
        raise StorageError(f"{name} does not load in onnxruntime: {cause}") from None


class OnnxPolicy:
    """Acts on encoded batches, as `Policy.act` does."""

    def __init__(self, path: Path) -> None:
        try:
            self._session = session_of(path.expanduser().read_bytes(), path)
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
        try:
            about = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA])
            self.spec, self.env = Spec.from_json(about), about["env"]
            self._sizes = {port["name"]: port["shape"] for port in about["inputs"]}
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(path, f"its description lacks {error}") from None
        self.memory_size, self.stochastic = self._sizes.get(MEMORY, [0])[0], NOISE in self._sizes
        self._interface = Interface(self.spec, self.memory_size, (), self.stochastic)

    def act(
        self, obs: Observation, memory: np.ndarray, random: np.random.Generator | None
    ) -> tuple[Any, np.ndarray]:
        inputs = {MEMORY: memory}
        for field, port in self._interface.observations.items():
            start = np.array(self.spec.obs.starts.get(field, 0), port.dtype)
            inputs[port.name] = obs[field].astype(port.dtype) + start
        if self.stochastic:
            if random is None:
                raise SettingError(
                    "This file samples its actions. For greedy ones, export it again."
                )
            inputs[NOISE] = random.standard_normal((len(memory), *self._sizes[NOISE]), np.float32)
        names = [output.name for output in self._session.get_outputs()]
        results = self._session.run(names, {name: inputs[name] for name in self._sizes})
        outputs = dict(zip(names, results, strict=True))
        by_path = {port.path: outputs[port.name] for port in self._interface.actions}
        action = assemble(self.spec.actions.space, by_path.__getitem__)
        return action, outputs.get("next_memory", memory)
