"""Serve an exported policy with only onnxruntime and NumPy.

    canter export runs/pole pole.onnx
    echo '[0.0, 0.1, 0.02, -0.1]' | python serve_onnx.py pole.onnx

Each line in is one observation as JSON, and each line out is its action. An empty line starts a
new episode.
"""

import json
import os
import sys
from functools import reduce
from operator import getitem
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports to its makers

import numpy as np
import onnxruntime


class Served:
    def __init__(self, file: str) -> None:
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["canter"])
        self.random = np.random.default_rng()
        self.memory = None

    def __call__(self, obs: Any) -> dict[str, Any]:
        inputs = {}
        for port in self.about["inputs"]:
            if port["role"] == "observation":
                value = reduce(getitem, port["path"], obs)
            elif port["role"] == "noise":
                value = self.random.standard_normal(port["shape"])
            else:
                value = np.zeros(port["shape"]) if self.memory is None else self.memory
            inputs[port["name"]] = np.array([value], port["dtype"])  # a batch of one
        names = [port["name"] for port in self.about["outputs"]]
        results = self.session.run(names, inputs)
        outputs = {name: batch[0].tolist() for name, batch in zip(names, results, strict=True)}
        self.memory = outputs.pop("next_memory", None)
        return outputs


if __name__ == "__main__":
    policy = Served(sys.argv[1])
    for line in sys.stdin:
        if line.strip():
            print(json.dumps(policy(json.loads(line))), flush=True)
        else:
            policy.memory = None
