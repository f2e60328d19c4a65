"""Store one tiny run of each method in the current format: python -m tests.io.store"""

import json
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

if __name__ == "__main__":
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
