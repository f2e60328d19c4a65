"""Each method against its Stable-Baselines3 or sb3-contrib twin. See docs/benchmarks.md."""

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from speed import HERE, job, main, ours, summarise, theirs

PLAIN_DQN = (
    "double=no dueling=no n_step=1 batch_size=32 huber_delta=1 warmup=100 learning_rate=1e-4 "
    "target_every=2500"
)
# The peers' defaults, and the steps that are timed on the host and fused.
TWINS = {
    "a2c": (
        "a2c CartPole-v1 num_envs=8 rollout=5 optimizer=rmsprop learning_rate=7e-4",
        200_000,
        2_000_000,
    ),
    "trpo": (
        "trpo CartPole-v1 num_envs=4 rollout=512 cg_steps=15 epochs=10 minibatches=16",
        200_000,
        600_000,
    ),
    "dqn": (f"dqn CartPole-v1 {PLAIN_DQN}", 50_000, 400_000),
    "her": (
        f"dqn BitFlip-v0 {PLAIN_DQN} buffer_size=100000 addons=her her.normalize=no",
        30_000,
        200_000,
    ),
    "td3": ("td3 Pendulum-v1 hidden=400,300 warmup=1", 3000, 3000),
    "ddpg": ("ddpg Pendulum-v1 hidden=400,300 warmup=1 noise=gaussian", 3000, 3000),
    "sac": ("sac Pendulum-v1 warmup=1", 3000, 3000),
}


def flags(line: str) -> str:
    return re.sub(r"(\S+=)", r"--set \1", line) + " --preset no"


def product_share(method: str, env: str, *settings: str) -> dict[str, float]:
    """The share of training's wall time that XLA's profiler finds in kernels with a product."""
    os.environ["XLA_FLAGS"] = "--xla_dump_to=programs --xla_dump_hlo_as_text"
    import jax

    import canter

    given: dict[str, Any] = dict(setting.split("=") for setting in settings)
    given = {"preset": False, "log_every": int(given["steps"]) // 2} | given
    reports = canter.iterate(method, None if env == "none" else env, **given)
    next(reports)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace("trace", profiler_options=options):
        start = time.perf_counter()
        next(reports)
        seconds = time.perf_counter() - start
    products = set()
    for file in Path("programs").glob("*after_optimizations.txt"):
        module, text = file.name.split(".")[1], file.read_text()
        bodies = dict(re.findall(r"^%(\S+) \(.*?\{$(.*?)^\}", text, re.M | re.S))
        for name, line in re.findall(r"%(\S+) = (.*)", text):
            called = re.search(r" fusion\(.*calls=%([\w.-]+)", line)
            if " dot(" in (bodies[called[1]] if called else line):
                products.add((module, name))
    trace = jax.profiler.ProfileData.from_file(str(next(Path("trace").rglob("*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    spans = [
        (e.start_ns, e.end_ns)
        for e in events
        if (dict(e.stats).get("hlo_module"), e.name) in products
    ]
    busy = reached = 0.0
    for start, end in sorted(spans):  # products that run at once count once
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return {"share": busy / 1e9 / seconds}


def against_twin(name: str) -> Callable[[Path, int], None]:
    line, host_steps, fused_steps = TWINS[name]
    on_host = line.replace("BitFlip-v0", "tasks:BitFlip") + " backend=gymnasium"
    lines = f"{on_host} steps={host_steps}", f"{line} steps={fused_steps}"

    def compare(python: Path, pairs: int) -> None:
        found = []
        for _ in range(pairs):
            results = ours(flags(lines[0])), theirs(python, f"twin {name}"), ours(flags(lines[1]))
            found.append([result["steps_per_second"] for result in results])
        host, peer, fused = map(statistics.median, zip(*found, strict=True))
        print(f"  steps/s: host {host:,.0f}, fused {fused:,.0f}, peer {peer:,.0f}")
        for side, goal, one in zip((0, 2), (2, 10), lines, strict=True):
            summarise(ratios := [rates[side] / rates[1] for rates in found])
            if statistics.median(ratios) < goal:
                print(f"    matrix products take {job(f'product_share {one}')['share']:.0%}")

    return compare


def half_cheetah(python: Path, pairs: int) -> None:
    for seed in range(1000, 1000 + pairs):
        mine = ours(f"sac HalfCheetah-v5 --steps 100000 --seed {seed}", "--episodes 20")
        peer = theirs(python, f"sbx_cheetah {seed}")
        print(f"  canter scores {mine['eval']['mean']:,.0f}, SBX {peer['mean']:,.0f}", flush=True)


ROWS = {name: against_twin(name) for name in TWINS} | {"half-cheetah": half_cheetah}

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(HERE)  # for tasks.py
    main(ROWS, __doc__)
