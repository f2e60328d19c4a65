"""Speed on images, against peers and on a GPU. See docs/benchmarks.md.

Each pair runs one side and then the other, each in a fresh process.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from speed import job, main, ours, rates, summarise, theirs

EQUAL = "--preset no --encoder nature --hidden [] --learning-rate 2.5e-4 --entropy-weight 0.01"
EQUAL += " --eval-every 0 --checkpoint-every 1e9"
PROCGEN = f"ppo CoinrunEasy-v0 {EQUAL} --num-envs 64 --rollout 32 --epochs 3 --minibatches 8"
PONG = f"ppo ALE/Pong-v5 --backend envpool {EQUAL} --rollout 128 --epochs 4 --minibatches 4"
BATCHES = {"nature": 256, "impala": 64}


def vector_frames(num_envs: str) -> dict[str, float]:
    import gymnasium
    import numpy as np

    import canter  # noqa: F401

    envs = gymnasium.make_vec("canter/CoinRun-v0", int(num_envs))
    actions = np.random.default_rng(0).integers(7, size=(200_000 // int(num_envs), int(num_envs)))
    envs.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        envs.step(action)
    return {"steps_per_second": actions.size / (time.perf_counter() - start)}


def device_frames() -> dict[str, float]:
    """Random play in one program, with resets. Every pixel is summed, so every frame is drawn."""
    import jax
    import jax.numpy as jnp

    from canter.envs.batched import reset_where
    from canter.envs.coinrun.games import CoinRun

    env, steps = CoinRun(), 200
    lanes = 128 if jax.default_backend() == "cpu" else 16_384

    def step(states: Any, key: Any) -> Any:
        keys = jax.random.split(key, lanes)
        states, out = jax.vmap(env.step)(states, jax.random.randint(key, lanes, 0, 7), keys)
        ended = out.terminated | (states.time >= 1000)
        fresh = lambda at: jax.vmap(env.reset)(keys[at])  # noqa: E731
        states, obs = reset_where(env, ended, fresh, (states, out.obs))
        return states, obs.sum(dtype=jnp.uint32)

    def play(key: Any) -> Any:
        states, _ = jax.vmap(env.reset)(jax.random.split(key, lanes))
        return jax.lax.scan(step, states, jax.random.split(key, steps))[1]

    return {"steps_per_second": lanes * steps / timed(play, jax.random.key(0))}


def convolutions(encoder: str) -> dict[str, float]:
    """Samples a second, forward and backward: as separate calls, and inside one loop."""
    import jax
    import numpy as np

    from canter.core.images import Image
    from canter.nets.towers import Design, Tower

    tower = Tower(Design(encoder), Image((64, 64, 3), "hwc"), jax.random.key(0))
    frames = np.random.default_rng(0).integers(256, size=(8, BATCHES[encoder], 64, 64, 3))
    frames = jax.device_put(frames.astype(np.uint8))

    def descend(tower: Tower, batch: Any) -> Any:
        slope = jax.grad(lambda tower: (tower(batch, None) ** 2).mean())(tower)
        return jax.tree.map(lambda weight, slope: weight - 1e-4 * slope, tower, slope), None

    inside = timed(partial(jax.lax.scan, descend), tower, frames) / len(frames)
    outside = timed(descend, tower, frames[0], calls=len(frames))
    return {"steps_per_second": BATCHES[encoder] / inside, "outside": BATCHES[encoder] / outside}


def timed(function: Callable[..., Any], *args: Any, calls: int = 1) -> float:
    """Seconds for one call, compiled as training is, after a round to warm up."""
    import jax

    from canter.core.device import Program, configure

    configure()
    compiled = Program(function, jax.devices()[0], *args).compile().result()
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(compiled(*args))
    return (time.perf_counter() - start) / calls


def against(mine: str, peer: str) -> Callable[[Path, int], None]:
    def compare(python: Path, pairs: int) -> None:
        found = []
        for _ in range(pairs):
            found.append((one := job(mine), other := theirs(python, peer)["steps_per_second"]))
            figures = ", ".join(f"{x:,.0f} {n}" for n, x in one.items() if n != "process_seconds")
            print(f"  canter {figures}; {peer} {other:,.0f}", flush=True)
        summarise([one["steps_per_second"] / other for one, other in found])
        if "outside" in found[0][0]:
            print("  inside a loop against outside:")
            summarise([one["steps_per_second"] / one["outside"] for one, _ in found])

    return compare


def procgen_score(python: Path, pairs: int) -> None:
    """Stable-Baselines3's time for 500,000 steps, against canter's for a run that scores as well.

    canter's budget doubles until both of its scores are as good. Its time includes compiling.
    """
    ratios = []
    for seed in range(100, 100 + pairs):
        peer, steps = theirs(python, f"sb3_procgen {seed}"), 125_000
        print(f"  sb3 {peer['seconds']:.0f} s: {peer['train']:.2f}, {peer['test']:.2f} unseen")
        while True:
            line = f"ppo CoinrunEasy-v0 --seed {seed} --steps {steps} --eval-every 0"
            mine = ours(line, "--episodes 512")
            scores = mine["eval"]["train"]["mean"], mine["eval"]["mean"]
            print(f"  canter {steps:,} steps, {mine['seconds']:.0f} s: %.2f, %.2f unseen" % scores)
            if (scores[0] >= peer["train"] and scores[1] >= peer["test"]) or steps > 4e6:
                break
            steps *= 2
        ratios.append(peer["seconds"] / mine["seconds"])
    summarise(ratios)


def gpu_frames(_: Path, runs: int) -> None:
    for _run in range(runs):
        print(f"  {job('device_frames')['steps_per_second']:,.0f} frames/s", flush=True)


def gpu_preset(env: str, _: Path, runs: int) -> None:
    for seed in range(100, 100 + runs):
        run = ours(f"ppo {env} --device gpu --seed {seed}", "--episodes 4000 --num-envs 250")
        print(
            f"  {run['process_seconds']:.0f} s ({run['compile_seconds']:.0f} s compiling), "
            f"{run['steps_per_second']:,.0f} steps/s; {run['eval']['mean']:.2f} on unseen levels, "
            f"{run['eval']['train']['mean']:.2f} on those of training",
            flush=True,
        )


ROWS = {
    "frames-64": against("vector_frames 64", "envpool_frames 64"),
    "frames-256": against("vector_frames 256", "envpool_frames 256"),
    **{
        f"conv-{name}": against(f"convolutions {name}", f"torch_convolutions {name} {batch}")
        for name, batch in BATCHES.items()
    },
    "procgen": rates(f"{PROCGEN} --set env.num_levels=200 --steps 24576", "sb3_pixels coinrun"),
    "pong": rates(f"{PONG} --steps 8192", "sb3_pixels pong"),
    "procgen-score": procgen_score,
    "gpu-frames": gpu_frames,
    "gpu-coinrun": partial(gpu_preset, "CoinRun-v0"),
    "gpu-procgen": partial(gpu_preset, "CoinrunEasy-v0"),
}

if __name__ == "__main__":
    main(ROWS, __doc__)
