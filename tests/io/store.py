"""Store tiny runs and data sets in the current format: python -m tests.io.store runs logs"""

import json
import sys
from pathlib import Path

import canter
from canter.io.files import FORMAT

RUNS = {
    "ppo": ("CartPole-v1", {"memory": "lstm", "rollout": 8, "minibatches": 1}),
    "dqn": (
        "CartPole-v1",
        {"backend": "gymnasium", "frame_stack": 2, "buffer_size": 32, "warmup": 8},
    ),
    "sac": ("Pendulum-v1", {"memory": "gru", "buffer_size": 32, "warmup": 8, "batch_size": 16}),
}
SHARED = {"steps": 64, "num_envs": 2, "hidden": (4,), "memory_size": 2, "preset": False}


def runs():
    for method, (env, settings) in RUNS.items():
        out = Path(__file__).parent / "stored" / str(FORMAT) / method
        saving = {"log_every": 64, "checkpoint_every": 64, "keep_checkpoints": 1}
        addons = ["normalize_obs", "normalize_reward"]
        policy = canter.train(
            method, env, out=out, addons=addons, **SHARED, **saving, **settings
        ).policy
        obs = [policy.observation_space.sample().clip(-1, 1).tolist() for _ in range(4)]
        results = {"actions": policy.step(obs)[0].tolist(), "values": policy.value(obs).tolist()}
        (out / "expected.json").write_text(json.dumps({"obs": obs, **results}) + "\n")
        (out / ".lock").unlink(missing_ok=True)


def logs():
    folder = Path(__file__).parent.parent / "logs/stored" / str(FORMAT)
    for name in ("log.parquet", "log.npz", "log-v0"):
        log = canter.record("Pendulum-v1", folder / name, steps=5, time_limit=3)
    steps = {name: x.tolist() for name, x in canter.read_log(log).steps().items()}
    (folder / "steps.json").write_text(json.dumps(steps) + "\n")


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        {"runs": runs, "logs": logs}[kind]()
